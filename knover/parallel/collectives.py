"""Collective operations that gradients flow back through. Each rank's loss is one addend of the whole loss."""

from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.autograd import PyLayer
from paddle.distributed.auto_parallel.api import dtensor_to_local

from knover.data.batch import Ints
from knover.runtime.dist_tensors import PARTIAL_SUM, REPLICATED, from_local


def all_gather(own_rows: Tensor, mesh: Any) -> Tensor:
    """The ranks' tensors, all of one shape, one below the other. A row's gradient is the sum over the ranks."""
    # The backward pass all-reduces the gradient and then shards it, since gloo has no reduce-scatter.
    return with_summed_gradient(dist.reshard(from_local(own_rows, mesh, dist.Shard(0)), mesh, [REPLICATED]))


def with_summed_gradient(replicated: Any) -> Tensor:
    """This rank's copy of a replicated tensor. The backward pass adds up the gradients of all the copies."""
    mesh = replicated.process_mesh
    local: Tensor = dtensor_to_local(dist.reshard(replicated, mesh, [REPLICATED]), mesh, [PARTIAL_SUM])
    return local


def all_to_all(rows: Tensor, counts: Ints, group: Any) -> Tensor:
    """Send `counts[i, j]` rows, at least one, from the group's rank i to its rank j.

    `rows` is [rows, width], in the order of their receivers. The result is in the order of the senders.
    """
    apply: Any = _AllToAll.apply
    received: Tensor = apply(rows, counts, group)
    return received


class _AllToAll(PyLayer):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: Ints, group: Any) -> Tensor:
        ctx.counts, ctx.group = counts, group
        return _exchange(rows, counts, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _exchange(grad, ctx.counts.T, ctx.group)


def _exchange(rows: Tensor, counts: Ints, group: Any) -> Tensor:
    if rows.place.is_cpu_place():
        return _exchange_by_scattering(rows, counts, group)
    sent, wanted = counts[group.rank].tolist(), counts[:, group.rank].tolist()
    received = paddle.empty([sum(wanted), rows.shape[1]], rows.dtype)
    dist.alltoall_single(received, rows.contiguous(), in_split_sizes=sent, out_split_sizes=wanted, group=group)
    return received


def _exchange_by_scattering(rows: Tensor, counts: Ints, group: Any) -> Tensor:
    """gloo has no all-to-all, so each rank scatters in turn. A scatter's blocks must all have one size."""
    received = []
    for sender, sizes in enumerate(counts.tolist()):
        blocks = None
        if sender == group.rank:
            blocks = [_padded(block, max(sizes)) for block in paddle.split(rows, sizes)]
        block = paddle.empty([max(sizes), rows.shape[1]], rows.dtype)
        dist.scatter(block, blocks, src=group.ranks[sender], group=group)
        received.append(block[: sizes[group.rank]])
    return paddle.concat(received)


def _padded(rows: Tensor, count: int) -> Tensor:
    if len(rows) == count:
        return rows.contiguous()
    return paddle.concat([rows, paddle.zeros([count - len(rows), rows.shape[1]], rows.dtype)])
