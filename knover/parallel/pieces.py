"""Between a weight that Paddle has split over a mesh of one axis, and the plain piece of it that this rank holds."""

from typing import Any

import numpy as np
import paddle.distributed as dist
from paddle import Tensor
from paddle.distributed.auto_parallel.api import dtensor_from_local, dtensor_to_local

from knover.runtime.tensors import Floats

WHOLE: Any = dist.Replicate()
ADDENDS: Any = dist.Partial(dist.ReduceType.kRedSum)


def on_mesh(piece: Tensor, mesh: Any, placement: Any) -> Tensor:
    joined: Tensor = dtensor_from_local(piece, mesh, [placement])
    return joined


def off_mesh(joined: Any, placement: Any) -> Tensor:
    """This rank's piece under `placement`, with whatever communication that takes. Gradients flow back."""
    mesh = joined.process_mesh
    piece: Tensor = dtensor_to_local(dist.reshard(joined, mesh, [placement]), mesh, [placement])
    return piece


def piece_of(weight: Any) -> Tensor:
    """It shares the weight's memory."""
    piece: Tensor = weight._local_value() if weight.is_dist() else weight
    return piece


def summed(addend: Tensor, mesh: Any) -> Tensor:
    return addend if len(mesh.process_ids) == 1 else off_mesh(on_mesh(addend, mesh, ADDENDS), WHOLE)


def is_split(weight: Any) -> bool:
    return bool(weight.is_dist() and weight.placements[0].is_shard())


def whole_array(weight: Any, piece: Tensor) -> Floats:
    """`piece` is laid out as `weight` is. Every rank must call this."""
    if is_split(weight):
        piece = off_mesh(on_mesh(piece.detach(), weight.process_mesh, weight.placements[0]), WHOLE)
    return np.ascontiguousarray(piece.numpy())


def own_array(weight: Any, whole: Floats) -> Floats:
    """The inverse of whole_array."""
    if not is_split(weight):
        return whole
    ranks = weight.process_mesh.process_ids
    return np.ascontiguousarray(
        np.split(whole, len(ranks), weight.placements[0].get_dim())[ranks.index(dist.get_rank())]
    )
