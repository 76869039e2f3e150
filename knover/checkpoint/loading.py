"""Putting a checkpoint's weights into a model."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle

from knover.checkpoint.adapter import is_adapter_weight
from knover.checkpoint.base import SELECTOR, Array, Checkpoint
from knover.common.errors import UserError, some_of
from knover.models.base import DialogueModel
from knover.models.narrow_weights import fill_weight, named_weights

logger = logging.getLogger(__name__)

# Parts of their own, though their names begin like others. A hub encoder may have a pooler and no classifier.
_SEPARATE_PARTS = (
    *("transformer.embeddings.role", "nsp_head.classifier"),
    *("selector.transformer.embeddings.role", "selector.pooler"),
)


def load_weights(model: DialogueModel, checkpoint: Checkpoint, is_new_stage: bool) -> list[str]:
    """Fill the model from the checkpoint. Return the names of the weights that must be initialised instead."""
    fresh = match_weights(model, checkpoint, is_new_stage)
    weights = named_weights(model)
    # One at a time, and the largest first, so that their float32 copies come and go while the model is still small.
    for name in sorted(weights.keys() - fresh, key=lambda name: (-math.prod(weights[name].shape), name)):
        _load_weight(weights[name], checkpoint, name)
    return fresh


def _load_weight(weight: Any, checkpoint: Checkpoint, name: str) -> None:
    values = finite_weight(checkpoint, name)
    is_float16 = isinstance(weight, paddle.Tensor) and weight.dtype == paddle.float16
    if is_float16 and max(values.max(), -values.min()) > np.finfo(np.float16).max:
        raise UserError(
            f"In {checkpoint}, {checkpoint.stored_name(name)} is too large for float16. Set weight_dtype=bfloat16."
        )
    fill_weight(weight, values)


def finite_weight(checkpoint: Checkpoint, name: str) -> Array:
    values = checkpoint.weight(name)
    if not np.isfinite(values).all():
        raise UserError(f"In {checkpoint}, {checkpoint.stored_name(name)} is not finite. Use an earlier checkpoint.")
    return values


def match_weights(model: DialogueModel, checkpoint: Checkpoint, is_new_stage: bool) -> list[str]:
    """Check the checkpoint's names, shapes and checksums against the model. Return the weights that must start fresh.

    Only a new training stage may have any, and only whole parts: a head, or the adapters.
    """
    fresh = check_shapes(model, checkpoint, is_new_stage)
    checkpoint.verify(for_resuming=False)
    parameters = named_weights(model)
    unused = [checkpoint.stored_name(name) for name in checkpoint.shapes if name not in parameters]
    logger.info(f"Loaded {checkpoint}." + (f" Not needed here: {some_of(unused, limit=12)}." if unused else ""))
    if heads := [checkpoint.stored_name(name) for name in fresh if not is_adapter_weight(name)]:
        logger.info(f"New in this stage, and starting fresh: {some_of(heads, limit=20)}.")
    return fresh


def check_shapes(model: DialogueModel, checkpoint: Checkpoint, is_new_stage: bool) -> list[str]:
    """The part of `match_weights` that reads no weight."""
    parameters = named_weights(model)
    own_parts, stored_parts = set(map(_part, parameters)), set(map(_part, checkpoint.shapes))
    absent = [name for name in parameters if name not in checkpoint.shapes]
    fresh = [name for name in absent if is_new_stage and _part(name) not in stored_parts]
    if is_new_stage and _has_other_labels(parameters, checkpoint):
        logger.info(f"{checkpoint} has a classifier for another number of labels.")
        fresh += [name for name in parameters if _part(name) == "cls_head"]
    unused = [name for name in checkpoint.shapes if name not in parameters]

    def listed(names: list[str]) -> str:
        return some_of(map(checkpoint.stored_name, names), limit=12)

    problems = []
    if missing := [name for name in absent if name not in fresh]:
        problems.append(f"{checkpoint} lacks {listed(missing)}. Check model and config_path against these weights.")
    if misplaced := [name for name in unused if _part(name) in own_parts]:
        problems.append(
            f"{checkpoint} has {listed(misplaced)}, which this architecture has no place for. "
            "Use the config_path and weight_sharing, or the LoRA options, that it was trained with."
        )
    if misshapen := [
        f"{checkpoint.stored_name(name)} is {list(checkpoint.shapes[name])}, not {list(parameter.shape)}"
        for name, parameter in parameters.items()
        if name not in absent and name not in fresh and list(checkpoint.shapes[name]) != list(parameter.shape)
    ]:
        problems.append(
            f"In {checkpoint}, {some_of(misshapen, 3)}. Use the config_path or the lora_rank that it was trained with."
        )
    if problems:
        raise UserError(*problems)
    return fresh


def _has_other_labels(parameters: Mapping[str, Any], checkpoint: Checkpoint) -> bool:
    name = "cls_head.weight"  # [hidden_size, labels]
    return name in parameters and name in checkpoint.shapes and parameters[name].shape[1] != checkpoint.shapes[name][1]


def _part(name: str) -> str:
    """The part of the model that a weight belongs to. A part is loaded, or left out, as a whole."""
    if is_adapter_weight(name):
        return f"{SELECTOR}adapters" if name.startswith(SELECTOR) else "adapters"
    return next((part for part in _SEPARATE_PARTS if name.startswith(part)), name.partition(".")[0])
