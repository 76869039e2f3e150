"""Whether a checkpoint's weights are those that a model has."""

import logging

import numpy as np

from knover.checkpoint.adapter import is_adapter_weight
from knover.checkpoint.base import SELECTOR, Array, Checkpoint
from knover.common.errors import UserError, some_of
from knover.common.regions import Region
from knover.models.weight_shapes import Shapes

logger = logging.getLogger(__name__)

# Parts of their own, though their names begin like others. A hub encoder may have a pooler and no classifier.
_SEPARATE_PARTS = (
    *("transformer.embeddings.role", "nsp_head.classifier"),
    *("selector.transformer.embeddings.role", "selector.pooler"),
)


def finite_weight(checkpoint: Checkpoint, name: str, region: Region | None = None) -> Array:
    values = checkpoint.weight_part(name, region) if region else checkpoint.weight(name)
    if not np.isfinite(values).all():
        raise UserError(f"In {checkpoint}, {checkpoint.stored_name(name)} is not finite. Use an earlier checkpoint.")
    return values


def match_weights(shapes: Shapes, checkpoint: Checkpoint, is_new_stage: bool) -> list[str]:
    """Check the checkpoint's names, shapes and checksums against a model's shapes. Return the weights that start fresh.

    Only a new training stage may have any, and only whole parts: a head, or the adapters.
    """
    fresh = check_shapes(shapes, checkpoint, is_new_stage)
    checkpoint.verify(for_resuming=False)
    unused = [checkpoint.stored_name(name) for name in checkpoint.shapes if name not in shapes]
    logger.info(f"Loaded {checkpoint}." + (f" Not needed here: {some_of(unused, limit=12)}." if unused else ""))
    if heads := [checkpoint.stored_name(name) for name in fresh if not is_adapter_weight(name)]:
        logger.info(f"New in this stage, and starting fresh: {some_of(heads, limit=20)}.")
    return fresh


def check_shapes(shapes: Shapes, checkpoint: Checkpoint, is_new_stage: bool) -> list[str]:
    """The part of `match_weights` that reads no weight."""
    own_parts, stored_parts = set(map(_part, shapes)), set(map(_part, checkpoint.shapes))
    absent = [name for name in shapes if name not in checkpoint.shapes]
    fresh = [name for name in absent if is_new_stage and _part(name) not in stored_parts]
    if is_new_stage and _has_other_labels(shapes, checkpoint):
        logger.info(f"{checkpoint} has a classifier for another number of labels.")
        fresh += [name for name in shapes if _part(name) == "cls_head"]
    unused = [name for name in checkpoint.shapes if name not in shapes]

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
        f"{checkpoint.stored_name(name)} is {list(checkpoint.shapes[name])}, not {list(shape)}"
        for name, shape in shapes.items()
        if name not in absent and name not in fresh and list(checkpoint.shapes[name]) != list(shape)
    ]:
        problems.append(
            f"In {checkpoint}, {some_of(misshapen, 3)}. Use the config_path or the lora_rank that it was trained with."
        )
    if problems:
        raise UserError(*problems)
    return fresh


def _has_other_labels(shapes: Shapes, checkpoint: Checkpoint) -> bool:
    name = "cls_head.weight"  # [hidden_size, labels]
    return name in shapes and name in checkpoint.shapes and shapes[name][1] != checkpoint.shapes[name][1]


def _part(name: str) -> str:
    """The part of the model that a weight belongs to. A part is loaded, or left out, as a whole."""
    if is_adapter_weight(name):
        return f"{SELECTOR}adapters" if name.startswith(SELECTOR) else "adapters"
    return next((part for part in _SEPARATE_PARTS if name.startswith(part)), name.partition(".")[0])
