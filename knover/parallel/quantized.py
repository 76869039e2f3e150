"""Quantised matrices that are divided between ranks. Paddle's own sharding takes ordinary parameters only."""

from typing import Any

import numpy as np
import paddle.distributed as dist
from paddle import Tensor
from paddle.autograd import PyLayer

from knover.models.narrow_products import QuantizedMatrix
from knover.runtime.dist_tensors import REPLICATED, all_gather_rows, all_reduce_sum, from_local, rank_in, to_local
from knover.runtime.quantization import quantize
from knover.runtime.tensors import Floats, tensor


class ShardedQuantizedMatrix(QuantizedMatrix):
    """Each rank keeps some of the blocks. All are gathered for the length of one product, in both passes."""

    def __init__(self, whole: QuantizedMatrix, mesh: Any) -> None:
        super().__init__(whole.shape, whole.scheme)
        self._mesh = mesh

    def set_value(self, matrix: Floats) -> None:
        num_ranks = len(self._mesh.process_ids)
        shards = []
        for array in quantize(matrix, self.scheme):
            padded = np.pad(array, [(0, -len(array) % num_ranks), (0, 0)])
            shards.append(tensor(np.split(padded, num_ranks)[rank_in(self._mesh)]))
        self.codes, self.scales = shards

    def gathered(self) -> QuantizedMatrix:
        whole = QuantizedMatrix(self.shape, self.scheme)
        whole.codes = all_gather_rows(self.codes, self._mesh)
        whole.scales = all_gather_rows(self.scales, self._mesh)
        return whole


class TensorParallelQuantizedMatrix(QuantizedMatrix):
    """This rank's rows (`axis` 0) or columns (`axis` 1) of a matrix. It multiplies distributed tensors."""

    def __init__(self, whole: QuantizedMatrix, mesh: Any, axis: int) -> None:
        super().__init__(whole.shape, whole.scheme)
        self._mesh, self._axis = mesh, axis
        local_shape = list(whole.shape)
        local_shape[axis] //= len(mesh.process_ids)
        vars(self)["_local"] = QuantizedMatrix(local_shape, whole.scheme)  # not a sublayer: it is no weight of its own

    def set_value(self, matrix: Floats) -> None:
        self._local.set_value(np.split(matrix, len(self._mesh.process_ids), self._axis)[rank_in(self._mesh)])

    def multiply(self, hidden: Tensor) -> Tensor:
        sum_forward: Any = _SumInForward.apply
        sum_backward: Any = _SumInBackward.apply
        if self._axis == 0:
            partial_product = self._local.multiply(to_local(hidden, dist.Shard(1)))  # [tokens, outputs]
            return from_local(sum_forward(partial_product, self._mesh), self._mesh, REPLICATED)
        columns = self._local.multiply(sum_backward(to_local(hidden, REPLICATED), self._mesh))  # [tokens, own outputs]
        return from_local(columns, self._mesh, dist.Shard(1))


class _SumInForward(PyLayer):
    @staticmethod
    def forward(ctx: Any, local: Tensor, mesh: Any) -> Tensor:
        return all_reduce_sum(local.clone(), mesh)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _SumInBackward(PyLayer):
    @staticmethod
    def forward(ctx: Any, local: Tensor, mesh: Any) -> Tensor:
        ctx.mesh = mesh
        return local.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return all_reduce_sum(grad.clone(), ctx.mesh)
