"""Putting a checkpoint's weights into a model."""

import math
from typing import Any

import numpy as np
import paddle

from knover.checkpoint.base import Checkpoint
from knover.checkpoint.matching import finite_weight, match_weights
from knover.common.errors import UserError
from knover.models.base import DialogueModel
from knover.models.narrow_weights import fill_own_part, fill_weight, named_weights
from knover.runtime.dist_tensors import is_sharded, own_region


def load_weights(model: DialogueModel, checkpoint: Checkpoint, is_new_stage: bool) -> list[str]:
    """Fill what this rank holds of the model. Return the names of its weights that must be initialised instead."""
    weights = named_weights(model)
    # With the weights that other ranks hold, so that all ranks judge a checkpoint alike.
    shapes = {name: tuple(weight.shape) for name, weight in weights.items()} | model.weights_elsewhere
    fresh = match_weights(shapes, checkpoint, is_new_stage)
    # One at a time, and the largest first, so that their float32 copies come and go while the model is still small.
    for name in sorted(weights.keys() - fresh, key=lambda name: (-math.prod(weights[name].shape), name)):
        _load_weight(weights[name], checkpoint, name)
    return [name for name in fresh if name in weights]


def _load_weight(weight: Any, checkpoint: Checkpoint, name: str) -> None:
    is_a_shard = isinstance(weight, paddle.Tensor) and is_sharded(weight)
    values = finite_weight(checkpoint, name, own_region(weight) if is_a_shard else None)
    is_float16 = isinstance(weight, paddle.Tensor) and weight.dtype == paddle.float16
    if is_float16 and max(values.max(), -values.min()) > np.finfo(np.float16).max:
        raise UserError(
            f"In {checkpoint}, {checkpoint.stored_name(name)} is too large for float16. Set weight_dtype=bfloat16."
        )
    if is_a_shard:
        fill_own_part(weight, values)
    else:
        fill_weight(weight, values)
