"""From a plan to a task with its model loaded. Paddle is imported only for a model that runs on it."""

import logging
import pkgutil
from typing import Any

from knover.backends.base import Backend
from knover.backends.support import NotImplementedInOnnx
from knover.checkpoint.adapter import plain_weights
from knover.checkpoint.base import Checkpoint
from knover.commands.declaring import declare, with_added_tokens
from knover.commands.documents import add_documents
from knover.common.errors import UserError
from knover.common.registry import MODELS, TASKS
from knover.config.jobs import TRAIN
from knover.config.options import Options
from knover.data.builders.base import RecordBuilder
from knover.data.builders.choice import make_builder
from knover.decoding.reranker import Reranker
from knover.models.outlines import ModelOutline
from knover.planning.backend_plan import choose_backend
from knover.planning.model_plan import ModelPlan
from knover.planning.plan import Plan
from knover.runtime import device
from knover.runtime.precision import Precision, start_precision
from knover.runtime.ranks import Ranks
from knover.tasks.base import Task
from knover.tasks.generation.task import DialogGeneration

logger = logging.getLogger(__name__)


def build_task(plan: Plan, beside: Task[Any, Any] | None = None) -> Task[Any, Any]:
    """`beside` is a task that this job already has. The new one shares its ranks and its precision."""
    options = plan.options
    precision = beside.precision if beside else start_precision(options.precision)
    ranks = beside.ranks if beside else Ranks(plan.degrees)
    if ranks.degrees.ranks > 1:
        logger.info(f"Rank {ranks.index} of {ranks.degrees.ranks}: {ranks.degrees}.")
    is_new_stage = options.job.does(TRAIN) and not plan.start.resumes
    model, backend = _build(options, plan.model, precision, ranks, is_new_stage, gives_losses=not beside)
    if backend.is_paddle:
        device.keep_freed_memory()
    if TASKS[options.model.task].imports_paddle:
        device.need_paddle()
    reference = None
    if plan.reference:
        logger.info(f"The reference is a second, frozen model: {plan.reference.checkpoint}.")
        frozen = _build(options, plan.reference, precision, ranks, gives_losses=True)
        reference = TASKS.load(options.model.task)(*frozen, plan.tokenizer, options, precision, ranks)

    def build_reranker(own: ModelPlan | None) -> Reranker | None:
        if not own:
            return None
        builder = make_builder(own.tokenizer, own.options.records)
        return Reranker(*_build(options, own, precision, ranks), builder, plan.tokenizer, options.ranking.is_cn)

    reranker = build_reranker(plan.reranker)
    ranks.barrier()
    task: Task[Any, Any] = TASKS.load(options.model.task)(
        model, backend, plan.tokenizer, options, precision, ranks, reranker
    )
    task.reference = reference
    task.checkpoint = plan.start.checkpoint
    if beside:
        task.encoder, task.retriever = beside.encoder, beside.retriever
    else:
        encoder_task = build_task(plan.encoder, beside=task) if plan.encoder else None
        add_documents(task, plan, build_reranker(plan.documents.reranker), encoder_task)
    return task


def build_generator(plan: Plan, beside: Task[Any, Any] | None = None) -> DialogGeneration:
    """For the jobs whose check has made sure that the model writes replies."""
    task = build_task(plan, beside)
    assert isinstance(task, DialogGeneration)
    return task


def _build(
    job: Options,
    plan: ModelPlan,
    precision: Precision,
    ranks: Ranks,
    is_new_stage: bool = False,
    gives_losses: bool = False,
) -> tuple[Any, Backend]:
    """The model, or on ONNX Runtime its outline, and the back end that runs it."""
    choice = choose_backend(job, plan, ranks.degrees)
    if plan.checkpoint and (choice.needs_onnx or (choice.prefers_onnx and not device.is_gpu())):
        from knover.backends.onnx_loading import load_onnx  # a job on Paddle need not pay for the import

        model, checkpoint = _outline(plan)
        assert checkpoint
        try:
            backend = load_onnx(model, checkpoint, choice.quantization)
            if precision.cpu_bfloat16:
                logger.info(f"bf16 does not apply to {checkpoint}, which runs on ONNX Runtime and not on Paddle.")
            return model, backend
        except NotImplementedInOnnx as error:
            if choice.needs_onnx:
                raise
            logger.warning(f"ONNX Runtime cannot run {error.what}, so Paddle is used.")
        except OSError as error:
            problem = (
                f"The model cannot be converted for ONNX Runtime: {error}. Set KNOVER_CACHE to a folder with room."
            )
            if choice.needs_onnx:
                raise UserError(problem) from None
            logger.warning(problem)
    device.need_paddle()
    from knover.commands.paddle_models import load_on_paddle

    return load_on_paddle(job, plan, precision, ranks, is_new_stage, gives_losses)


def _outline(plan: ModelPlan) -> tuple[ModelOutline, Checkpoint | None]:
    """The model's outline, and the weights to convert, with any adapters merged."""
    options, spec = plan.options, MODELS[plan.options.model.model]
    if not spec.outline:
        device.need_paddle()
        from knover.commands.paddle_models import declare_model

        return declare_model(plan)
    model = declare(pkgutil.resolve_name(spec.outline), plan)
    assert plan.checkpoint
    return model, spec.weights_from(with_added_tokens(plain_weights(plan.checkpoint), plan), options)


def report_cuts(task: Task[Any, Any], own_builder: RecordBuilder | None = None) -> None:
    """For the records that were made outside a data set, which reports its own."""
    if own_builder:
        own_builder.report("The generator", "contexts")
    if task.reranker:
        task.reranker.builder.report("The reranker", "pairs")
