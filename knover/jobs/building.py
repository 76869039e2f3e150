"""From a plan to a task with its model loaded. Importing this loads Paddle."""

import logging
from typing import Any

import numpy as np

from knover.checkpoint.loading import load_weights
from knover.common.registry import MODELS, TASKS
from knover.data.record import RecordBuilder
from knover.decoding.reranker import Reranker
from knover.jobs.model_plan import ModelPlan
from knover.jobs.plan import Plan
from knover.models.initialization import initialize
from knover.runtime.precision import start_precision
from knover.tasks.base import Task

logger = logging.getLogger(__name__)


def build_model(plan: ModelPlan, is_new_stage: bool = False) -> Any:
    options = plan.options
    model = MODELS.load(options.model.model)(plan.architecture, options.heads, plan.tokenizer.mask_id)
    parameters = dict(model.named_parameters())
    size = sum(int(np.prod(parameter.shape)) for parameter in parameters.values())
    logger.info(f"Model: {options.model.model}, {size:,} parameters.")
    fresh = load_weights(model, plan.checkpoint, is_new_stage) if plan.checkpoint else list(parameters)
    initialize(model, set(fresh), options.run.random_seed)
    model.eval()
    return model


def build_task(plan: Plan) -> Task[Any]:
    options = plan.options
    precision = start_precision(options.precision)
    model = build_model(plan.model, is_new_stage=options.job == "train" and not plan.start.resumes)
    reranker = None
    if plan.reranker:
        builder = RecordBuilder(plan.reranker.tokenizer, plan.reranker.options.records)
        reranker = Reranker(build_model(plan.reranker), builder, plan.tokenizer, options.ranking.is_cn)
    task: Task[Any] = TASKS.load(options.model.task)(model, plan.tokenizer, options, precision, reranker)
    return task


def report_cuts(task: Task[Any], own_builder: RecordBuilder | None = None) -> None:
    """For the records that were made outside a data set, which reports its own."""
    for what, builder in (("contexts", own_builder), ("reranker's inputs", task.reranker and task.reranker.builder)):
        if builder and builder.tally:
            logger.info(f"Of the {what}, {builder.describe_cuts()}.")
