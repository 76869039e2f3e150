"""From a plan to a task with its model loaded. Importing this loads Paddle."""

import logging
import math
from collections.abc import Iterable
from typing import Any

import paddle

from knover.checkpoint.adapter import AdapterCheckpoint
from knover.checkpoint.base import Checkpoint
from knover.checkpoint.loading import load_weights
from knover.common.registry import MODELS, TASKS
from knover.data.builders.base import RecordBuilder
from knover.data.builders.choice import make_builder
from knover.decoding.reranker import Reranker
from knover.jobs.model_plan import ModelPlan
from knover.jobs.plan import Plan
from knover.models.base import DialogueModel
from knover.models.initialization import initialize
from knover.models.lora import add_adapters
from knover.runtime.precision import start_precision
from knover.tasks.base import Task

logger = logging.getLogger(__name__)


def build_model(plan: ModelPlan, is_new_stage: bool = False) -> Any:
    options = plan.options
    checkpoint, trains_adapters = plan.checkpoint, options.job == "train" and options.lora.lora_rank > 0
    with paddle.LazyGuard():  # a weight takes memory only from the moment that it is filled
        model = MODELS.load(options.model.model)(plan.architecture, options.heads, plan.tokenizer.mask_id)
        logger.info(f"Model: {options.model.model}, {_count(model.parameters()):,} parameters.")
        if trains_adapters:
            add_adapters(model, options.lora)
    if isinstance(checkpoint, AdapterCheckpoint) and not trains_adapters:
        checkpoint = checkpoint.merged()
    fresh = load_weights(model, checkpoint, is_new_stage) if checkpoint else list(model.trainable())
    initialize(model, set(fresh), options.run.random_seed)
    if trains_adapters and checkpoint:
        _freeze(model, checkpoint.base if isinstance(checkpoint, AdapterCheckpoint) else checkpoint)
    model.eval()
    return model


def _freeze(model: DialogueModel, base: Checkpoint) -> None:
    """What the base lacks is trained beside the adapters, and so is a reranker's head."""
    for name, parameter in model.named_parameters():
        parameter.stop_gradient = name in base.shapes and not name.startswith("nsp_head.")
    logger.info(f"LoRA: {_count(model.trainable().values()):,} parameters are trained.")


def _count(parameters: Iterable[paddle.Tensor]) -> int:
    return sum(math.prod(parameter.shape) for parameter in parameters)


def build_task(plan: Plan) -> Task[Any]:
    options = plan.options
    precision = start_precision(options.precision)
    model = build_model(plan.model, is_new_stage=options.job == "train" and not plan.start.resumes)
    reranker = None
    if plan.reranker:
        builder = make_builder(plan.reranker.tokenizer, plan.reranker.options.records)
        reranker = Reranker(build_model(plan.reranker), builder, plan.tokenizer, options.ranking.is_cn)
    task: Task[Any] = TASKS.load(options.model.task)(model, plan.tokenizer, options, precision, reranker)
    return task


def report_cuts(task: Task[Any], own_builder: RecordBuilder | None = None) -> None:
    """For the records that were made outside a data set, which reports its own."""
    if own_builder:
        own_builder.report("The generator", "contexts")
    if task.reranker:
        task.reranker.builder.report("The reranker", "pairs")
