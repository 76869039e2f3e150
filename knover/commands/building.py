"""From a plan to a task with its model loaded. Importing this loads Paddle."""

import logging
import math
from collections.abc import Iterable
from typing import Any

import paddle

from knover.backends.base import Backend
from knover.backends.paddle_backend import PaddleBackend
from knover.backends.support import NotImplementedInOnnx
from knover.checkpoint.adapter import AdapterCheckpoint, frozen_weights
from knover.checkpoint.added_tokens import GrownCheckpoint
from knover.checkpoint.base import Checkpoint
from knover.checkpoint.loading import load_weights
from knover.commands.documents import add_documents
from knover.common.errors import UserError, some_of
from knover.common.registry import MODELS, TASKS
from knover.config.degrees import why_unsplittable
from knover.config.jobs import TRAIN
from knover.config.lora_targets import weights_to_save
from knover.config.options import Options
from knover.data.builders.base import RecordBuilder
from knover.data.builders.choice import make_builder
from knover.decoding.reranker import Reranker
from knover.models.base import DialogueModel
from knover.models.initialization import initialize
from knover.models.lora import add_adapters
from knover.models.narrow_weights import named_weights, narrow_weights
from knover.models.token_adapters import add_token_adapters
from knover.parallel.tensor_parallel import split_layers
from knover.parallel.weight_sharding import shard_layers
from knover.planning.backend_plan import choose_backend
from knover.planning.model_plan import ModelPlan
from knover.planning.plan import Plan
from knover.runtime.device import keep_freed_memory
from knover.runtime.precision import Precision, start_precision
from knover.runtime.ranks import Ranks
from knover.tasks.base import Task
from knover.tasks.generation.task import DialogGeneration
from knover.tasks.spec import ModelSpec

logger = logging.getLogger(__name__)


def build_task(plan: Plan, beside: Task[Any, Any] | None = None) -> Task[Any, Any]:
    """`beside` is a task that this job already has. The new one shares its ranks and its precision."""
    options = plan.options
    precision = beside.precision if beside else start_precision(options.precision)
    ranks = beside.ranks if beside else Ranks(plan.degrees)
    if ranks.degrees.ranks > 1:
        degrees = ranks.degrees
        logger.info(
            f"Rank {ranks.index} of {degrees.ranks}: dp_degree={degrees.dp}, sharding_degree={degrees.sharding}, "
            f"mp_degree={degrees.mp}."
        )
    is_new_stage = options.job.does(TRAIN) and not plan.start.resumes
    model, backend = _build(options, plan.model, precision, ranks, is_new_stage)
    if isinstance(backend, PaddleBackend):
        keep_freed_memory()
    reference = None
    if plan.reference:
        logger.info(f"The reference is a second, frozen model: {plan.reference.checkpoint}.")
        reference = TASKS.load(options.model.task)(
            *_build(options, plan.reference, precision, ranks), plan.tokenizer, options, precision, ranks
        )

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


def declare_model(plan: ModelPlan) -> tuple[Any, Checkpoint | None]:
    """A model whose weights take no memory until they are filled, and the checkpoint to fill them from."""
    options, checkpoint = plan.options, plan.checkpoint
    spec: ModelSpec = MODELS[options.model.model]
    heads: Any = options.of(spec.options) if spec.options else None
    with paddle.LazyGuard():
        model = MODELS.load(spec.name)(plan.architecture, heads, plan.tokenizer.mask_id)
        logger.info(f"Model: {options.model.model}, {_count(model.parameters()):,} parameters.")
        if _trains_adapters(options):
            add_adapters(model, options.lora)
        elif isinstance(checkpoint, AdapterCheckpoint) and options.weights.quantization:
            add_adapters(model, checkpoint.lora_options)  # rounding a merged matrix would lose most of its adapter
        elif isinstance(checkpoint, AdapterCheckpoint):
            checkpoint = checkpoint.merged()
        if checkpoint:
            checkpoint = spec.weights_from(_make_room_for_tokens(model, plan, checkpoint), options)
    model.eval()
    return model, checkpoint


def _make_room_for_tokens(model: DialogueModel, plan: ModelPlan, checkpoint: Checkpoint) -> Checkpoint:
    """For the tokens that this job adds, and those that the checkpoint's adapters were trained with."""
    first_added_id, vocab_size = plan.tokenizer.first_added_id, model.config.vocab_size
    if first_added_id is not None:
        logger.info(f"Added tokens: {some_of(plan.tokenizer.pieces_of(range(first_added_id, plan.tokenizer.size)))}.")
        checkpoint = GrownCheckpoint(checkpoint, vocab_size)
        if _trains_adapters(plan.options):
            names = dict(model.named_parameters()).keys()
            frozen = names - weights_to_save(plan.options.lora.lora_modules_to_save, model.config, names)
            add_token_adapters(model, dict.fromkeys(frozen, vocab_size - first_added_id))
    elif isinstance(checkpoint, AdapterCheckpoint) and not checkpoint.merges:
        add_token_adapters(model, checkpoint.token_deltas)
    return checkpoint


def _build(
    job: Options, plan: ModelPlan, precision: Precision, ranks: Ranks, is_new_stage: bool = False
) -> tuple[Any, Backend]:
    model, checkpoint = declare_model(plan)
    choice = choose_backend(job, plan, ranks.degrees)
    if checkpoint and (choice.needs_onnx or (choice.prefers_onnx and paddle.get_device() == "cpu")):
        from knover.backends.onnx_loading import load_onnx  # a job on Paddle need not pay for the import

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
    _freeze(model, plan.options, checkpoint)
    narrow_weights(model, plan.options.weights.weight_format(precision.dtype))
    if ranks.degrees.mp > 1 and not why_unsplittable(plan.architecture, ranks.degrees.mp):  # a reranker may stay whole
        split_layers(model, ranks)
    if ranks.degrees.shards_weights:
        shard_layers(model, ranks)
    fresh = load_weights(model, checkpoint, is_new_stage) if checkpoint else list(named_weights(model))
    initialize(model, set(fresh), job.run.random_seed)
    if not job.job.does(TRAIN):
        logger.info("Back end: Paddle.")
    return model, PaddleBackend(model, precision)


def _trains_adapters(options: Options) -> bool:
    return options.job.does(TRAIN) and options.lora.lora_rank > 0


def _freeze(model: DialogueModel, options: Options, checkpoint: Checkpoint | None) -> None:
    """Under LoRA, the weights that the base lacks are trained beside the adapters, and so is a task's own head."""
    if not options.job.does(TRAIN):
        for parameter in model.parameters():
            parameter.stop_gradient = True
    elif _trains_adapters(options) and checkpoint:
        frozen = frozen_weights(checkpoint, options.lora, model.config)
        heads = MODELS[options.model.model].trained_beside_lora
        for name, parameter in model.named_parameters():
            parameter.stop_gradient = name in frozen and not name.startswith(heads)
        logger.info(f"LoRA: {_count(model.trainable().values()):,} parameters are trained.")


def _count(parameters: Iterable[paddle.Tensor]) -> int:
    return sum(math.prod(parameter.shape) for parameter in parameters)


def report_cuts(task: Task[Any, Any], own_builder: RecordBuilder | None = None) -> None:
    """For the records that were made outside a data set, which reports its own."""
    if own_builder:
        own_builder.report("The generator", "contexts")
    if task.reranker:
        task.reranker.builder.report("The reranker", "pairs")
