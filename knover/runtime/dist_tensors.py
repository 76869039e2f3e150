"""Conversions between distributed tensors, on a mesh of one axis, and the local tensor that this rank holds."""

from typing import Any

import numpy as np
import paddle.distributed as dist
from paddle import Tensor
from paddle.distributed.auto_parallel.api import dtensor_from_local, dtensor_to_local

from knover.common.regions import Region, slices, whole_region
from knover.runtime.tensors import Floats, alias

REPLICATED: Any = dist.Replicate()
"""Every rank holds the whole tensor."""
PARTIAL_SUM: Any = dist.Partial(dist.ReduceType.kRedSum)
"""The tensor is the sum of what the ranks hold."""


def from_local(local: Tensor, mesh: Any, placement: Any) -> Tensor:
    """The distributed tensor of which `local` is this rank's part. Nothing is communicated."""
    if not local.stop_gradient:  # Paddle takes over its argument's place in the graph, which would break a later use
        local = alias(local)
    distributed: Tensor = dtensor_from_local(local, mesh, [placement])
    return distributed


def to_local(distributed: Any, placement: Any) -> Tensor:
    """Reshard to `placement`, and return this rank's part. Gradients flow back through it."""
    mesh = distributed.process_mesh
    local: Tensor = dtensor_to_local(dist.reshard(distributed, mesh, [placement]), mesh, [placement])
    return local


def local_value(weight: Any) -> Tensor:
    """This rank's part of a weight, which is all of it if it is not distributed. It shares the weight's memory."""
    local: Tensor = weight._local_value() if weight.is_dist() else weight
    return local


def all_reduce_sum(local: Tensor, mesh: Any) -> Tensor:
    if len(mesh.process_ids) == 1:
        return local
    return to_local(from_local(local, mesh, PARTIAL_SUM), REPLICATED)


def all_gather_rows(local: Tensor, mesh: Any) -> Tensor:
    """The ranks' matrices, one below the other, with no gradient. They travel as bytes: gloo cannot gather float16."""
    as_bytes = from_local(local.view("uint8"), mesh, dist.Shard(0))
    return to_local(as_bytes, REPLICATED).view(local.dtype)


def is_sharded(weight: Any) -> bool:
    return bool(weight.is_dist() and weight.placements[0].is_shard())


def own_region(weight: Any) -> Region:
    """Where this rank's part of a weight lies in the whole."""
    region = list(whole_region(weight.shape))
    if is_sharded(weight):
        mesh, axis = weight.process_mesh, weight.placements[0].get_dim()
        size = weight.shape[axis] // len(mesh.process_ids)
        region[axis] = range(rank_in(mesh) * size, (rank_in(mesh) + 1) * size)
    return tuple(region)


def shard_array(weight: Any, whole: Floats) -> Floats:
    """This rank's shard of an array that is shaped like `weight`."""
    if not is_sharded(weight):
        return whole
    return np.ascontiguousarray(whole[slices(own_region(weight))])


def rank_in(mesh: Any) -> int:
    """This process's place on a mesh, from 0."""
    return int(mesh.process_ids.index(dist.get_rank()))
