"""Cutting a finished model down to one stage of a pipeline."""

import logging
import math
from typing import Any

import paddle
from paddle import Tensor

from knover.config.stages import Stage
from knover.data.batch import Sequences
from knover.models.base import DialogueModel
from knover.models.heads import VocabularyHead
from knover.models.narrow_weights import named_weights

logger = logging.getLogger(__name__)


def is_tied(model: DialogueModel) -> bool:
    """Whether a head uses the token table."""
    return model.config.weight_sharing and any(isinstance(layer, VocabularyHead) for layer in model.sublayers())


def keep_own_stage(model: DialogueModel, stage: Stage) -> None:
    """Call it before the weights are loaded. The other stages' modules stay, empty, so every name stays the same."""
    modules, tied = dict(model.named_sublayers(include_self=True)), is_tied(model)
    for name, weight in named_weights(model).items():
        if not stage.holds(name, tied):
            model.weights_elsewhere[name] = tuple(weight.shape)
            owner, _, attribute = name.rpartition(".")
            setattr(modules[owner], attribute, None)
    if not stage.is_first:
        transformer: Any = model.transformer
        transformer.embeddings.forward = _placeholder
        for module in (transformer.mapping, transformer.before_layers):
            if module is not None:
                module.forward = _unchanged
    num_parameters = sum(math.prod(weight.shape) for weight in named_weights(model).values())
    logger.info(f"Stage {stage.index}: layers {stage.depths[0]} to {stage.depths[-1]}, {num_parameters:,} parameters.")


def _placeholder(sequences: Sequences) -> Tensor:
    """[tokens, 1]. A later stage needs only the number of tokens, since it receives their hidden states."""
    return paddle.zeros([len(sequences.token_ids), 1])


def _unchanged(hidden: Tensor) -> Tensor:
    return hidden
