"""The first steps in building a model, which are the same for both back ends."""

import logging
import math
from typing import TypeVar

from knover.checkpoint.added_tokens import GrownCheckpoint
from knover.checkpoint.base import Checkpoint
from knover.common.errors import some_of
from knover.common.registry import MODELS
from knover.models.outlines import ModelOutline
from knover.planning.model_plan import ModelPlan

logger = logging.getLogger(__name__)

Model = TypeVar("Model", bound=ModelOutline)


def declare(model_class: type[Model], plan: ModelPlan) -> Model:
    """`model_class` is the plan's model, or its outline."""
    options = plan.options
    spec = MODELS[options.model.model]
    model = model_class(plan.architecture, options.of(spec.options) if spec.options else None, plan.tokenizer.mask_id)
    logger.info(f"Model: {spec.name}, {sum(map(math.prod, model.weight_shapes().values())):,} parameters.")
    return model


def with_added_tokens(checkpoint: Checkpoint, plan: ModelPlan) -> Checkpoint:
    """The checkpoint, with rows for any tokens that this job adds."""
    tokenizer = plan.tokenizer
    if tokenizer.first_added_id is None:
        return checkpoint
    logger.info(f"Added tokens: {some_of(tokenizer.pieces_of(range(tokenizer.first_added_id, tokenizer.size)))}.")
    return GrownCheckpoint(checkpoint, plan.architecture.vocab_size)
