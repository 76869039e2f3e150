"""Products with frozen matrices that are held in 16, 8 or 4 bits.

A matrix is widened to the compute type one slice at a time, for the length of one product. The backward pass widens it
again, so autograd never keeps a wide copy.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any, Protocol

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.autograd import PyLayer

from knover.runtime import kernels, quantization
from knover.runtime.dist_tensors import all_gather_rows, local_value
from knover.runtime.quantization import BLOCK_SIZE, Blocks
from knover.runtime.tensors import Floats, tensor

# On a CPU, a slice is small enough for the allocator to reuse its memory. A GPU prefers fewer, larger kernels.
WEIGHTS_PER_SLICE = {"cpu": 2**22, "gpu": 2**24}


class NarrowMatrix(Protocol):
    shape: list[int]
    """[inputs, outputs]"""
    is_transposed: bool
    """Whether `widen` gives [outputs, inputs], and not [inputs, outputs]."""

    def widen(self, start: int, stop: int, dtype: Any) -> Tensor:
        """The weights of the outputs from `start`, a multiple of 64, up to `stop`."""

    def gathered(self) -> "NarrowMatrix":
        """The whole matrix, where ranks keep shards of it. Otherwise the matrix itself."""


class HalfMatrix:
    """A bfloat16 or float16 tensor as a NarrowMatrix."""

    def __init__(self, weight: Tensor, is_transposed: bool) -> None:
        self._weight = weight
        self.is_transposed = is_transposed
        self.shape = list(reversed(weight.shape)) if is_transposed else list(weight.shape)

    def widen(self, start: int, stop: int, dtype: Any) -> Tensor:
        if self.is_transposed:
            return self._weight[start:stop].astype(dtype)
        return self._weight[:, start:stop].astype(dtype)

    def gathered(self) -> "HalfMatrix":
        weight: Any = self._weight
        if not weight.is_dist():
            return self
        return HalfMatrix(all_gather_rows(local_value(weight), weight.process_mesh), self.is_transposed)


class QuantizedMatrix(nn.Layer):
    """Replaces a layer's frozen weight. It takes no memory until `set_value`."""

    is_transposed = True
    stop_gradient = True

    def __init__(self, shape: list[int], scheme: str) -> None:
        super().__init__()
        self.shape = shape
        self.scheme = scheme

    def set_value(self, matrix: Floats) -> None:
        blocks = quantization.quantize(matrix, self.scheme)
        self.codes = tensor(blocks.codes)
        self.scales = tensor(blocks.scales)

    def multiply(self, hidden: Tensor) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs]"""
        return _sliced_product(hidden, self)

    def gathered(self) -> "QuantizedMatrix":
        return self

    def widen(self, start: int, stop: int, dtype: Any) -> Tensor:
        inputs = self.shape[0]
        blocks = slice(start * inputs // BLOCK_SIZE, quantization.count_blocks(stop * inputs))
        if self.codes.place.is_cpu_place():
            values = self.dequantize_on_host(blocks)
        else:
            values = self.dequantize_on_device(blocks)
        without_padding = values.flatten()[: (stop - start) * inputs]
        return without_padding.reshape([stop - start, inputs]).astype(dtype)

    def dequantize_on_host(self, blocks: slice) -> Tensor:
        """[blocks, 64]. NumPy is several times faster at this than Paddle's CPU kernels."""
        codes: Any = np.from_dlpack(self.codes.cpu())
        scales: Any = np.from_dlpack(self.scales.cpu())
        return paddle.from_dlpack(quantization.dequantize(Blocks(codes[blocks], scales[blocks]), self.scheme))

    def dequantize_on_device(self, blocks: slice) -> Tensor:
        """[blocks, 64]"""
        codes = self.codes[blocks]
        if self.scheme == "int8":
            values = codes.astype("float32")
        else:
            values = paddle.gather(_nf4_pairs(), codes.flatten().astype("int32")).reshape([-1, BLOCK_SIZE])
        return values * self.scales[blocks]


def linear(hidden: Tensor, weight: Tensor | QuantizedMatrix, bias: Tensor | None) -> Tensor:
    """`hidden @ weight + bias`, however the weight is held."""
    if isinstance(weight, QuantizedMatrix):
        product = weight.multiply(hidden)
    elif weight.is_dist() and not hidden.is_dist():  # shard_weights leaves a narrow weight for the product to gather
        product = _sliced_product(hidden, HalfMatrix(weight, is_transposed=False))
    elif _needs_no_widening(weight):
        return kernels.linear(hidden, weight, bias)
    elif weight.is_dist():  # under mp_degree, slices would not line up with the ranks' parts
        return kernels.linear(hidden, weight.astype(_compute_dtype()), bias)
    else:
        product = _sliced_product(hidden, HalfMatrix(weight, is_transposed=False))
    if bias is None:
        return product
    return kernels.add_bias(product, bias.astype(product.dtype))


def project_onto_table(hidden: Tensor, table: Tensor) -> Tensor:
    """`hidden @ table.T`, for an output layer that is tied to the token embeddings, [vocab_size, emb_size]."""
    if _needs_no_widening(table):
        return kernels.linear_transposed(hidden, table)
    return _sliced_product(hidden, HalfMatrix(table, is_transposed=True))


@cache
def _nf4_pairs() -> Tensor:
    return tensor(quantization.NF4_PAIRS)


def _compute_dtype() -> Any:
    if paddle.amp.is_autocast_enabled():
        return getattr(paddle, paddle.amp.get_autocast_dtype())
    return paddle.float32


def _needs_no_widening(weight: Tensor) -> bool:
    return weight.dtype == paddle.float32 or weight.dtype == _compute_dtype()


def _sliced_product(hidden: Tensor, matrix: NarrowMatrix) -> Tensor:
    apply: Any = _SlicedProduct.apply
    product: Tensor = apply(hidden.astype(_compute_dtype()), matrix)
    return product


class _SlicedProduct(PyLayer):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, matrix: NarrowMatrix) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs]"""
        ctx.matrix = matrix
        matrix = matrix.gathered()
        parts = [
            paddle.matmul(hidden, matrix.widen(start, stop, hidden.dtype), transpose_y=matrix.is_transposed)
            for start, stop in _slices(matrix, hidden)
        ]
        return parts[0] if len(parts) == 1 else paddle.concat(parts, axis=-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        """[tokens, outputs] -> [tokens, inputs]"""
        matrix: NarrowMatrix = ctx.matrix.gathered()
        slices = list(_slices(matrix, grad))
        grad_parts = paddle.split(grad, [stop - start for start, stop in slices], axis=-1)
        hidden_grad = paddle.zeros([len(grad), matrix.shape[0]], "float32")  # a half-precision sum would drift
        for (start, stop), grad_part in zip(slices, grad_parts, strict=True):
            weight = matrix.widen(start, stop, grad.dtype)
            hidden_grad.add_(paddle.matmul(grad_part, weight, transpose_y=not matrix.is_transposed).astype("float32"))
        return hidden_grad.astype(grad.dtype)


def _slices(matrix: NarrowMatrix, operand: Tensor) -> Iterator[tuple[int, int]]:
    """The start and stop of each run of outputs that is widened together."""
    inputs, outputs = matrix.shape
    weights_per_slice = WEIGHTS_PER_SLICE["cpu" if operand.place.is_cpu_place() else "gpu"]
    step = BLOCK_SIZE * math.ceil(weights_per_slice / inputs / BLOCK_SIZE)
    for start in range(0, outputs, step):
        yield start, min(start + step, outputs)
