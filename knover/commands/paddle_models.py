"""Building a model on Paddle and filling in its weights. Importing this loads Paddle."""

import logging
import math
from collections.abc import Iterable
from typing import Any

import paddle

from knover.backends.paddle_backend import PaddleBackend
from knover.checkpoint.adapter import AdapterCheckpoint, frozen_weights
from knover.checkpoint.base import Checkpoint
from knover.checkpoint.loading import load_weights
from knover.commands.declaring import declare, with_added_tokens
from knover.common.registry import MODELS
from knover.config.degrees import why_unsplittable
from knover.config.jobs import TRAIN
from knover.config.lora_targets import weights_to_save
from knover.config.options import Options
from knover.config.stages import plan_stages
from knover.models.base import DialogueModel
from knover.models.initialization import initialize
from knover.models.lora import add_adapters
from knover.models.narrow_weights import named_weights, narrow_weights
from knover.models.token_adapters import add_token_adapters
from knover.parallel.context_parallel import split_context
from knover.parallel.expert_parallel import split_experts
from knover.parallel.pipeline_weights import keep_own_stage
from knover.parallel.tensor_parallel import split_layers
from knover.parallel.weight_sharding import shard_layers
from knover.planning.model_plan import ModelPlan
from knover.runtime.precision import Precision
from knover.runtime.ranks import Ranks
from knover.tasks.spec import ModelSpec

logger = logging.getLogger(__name__)


def load_on_paddle(
    job: Options, plan: ModelPlan, precision: Precision, ranks: Ranks, is_new_stage: bool, gives_losses: bool
) -> tuple[DialogueModel, PaddleBackend]:
    """Only a model that `gives_losses` runs on all ranks at once, as pp_degree, cp_degree and ep_degree need."""
    model, checkpoint = declare_model(plan)
    _freeze(model, plan.options, checkpoint)
    narrow_weights(model, plan.options.weights.weight_format(precision.dtype))
    if gives_losses and ranks.degrees.cp > 1:
        split_context(model, ranks)
    if gives_losses and ranks.degrees.ep > 1:
        split_experts(model, ranks)
    if ranks.degrees.mp > 1 and not why_unsplittable(plan.architecture, ranks.degrees.mp):  # a reranker may stay whole
        split_layers(model, ranks)
    if ranks.degrees.shards_weights:
        shard_layers(model, ranks)
    if gives_losses and ranks.degrees.pp > 1:
        stages = plan_stages(plan.architecture, ranks.degrees.pp, job.parallel.layers_per_stage)
        keep_own_stage(model, stages[ranks.pp_index])
    fresh = load_weights(model, checkpoint, is_new_stage) if checkpoint else list(named_weights(model))
    initialize(model, set(fresh), job.run.random_seed)
    if not job.job.does(TRAIN):
        logger.info("Back end: Paddle.")
    return model, PaddleBackend(model, precision)


def declare_model(plan: ModelPlan) -> tuple[Any, Checkpoint | None]:
    """A model whose weights take no memory until they are filled, and the checkpoint to fill them from."""
    options, checkpoint = plan.options, plan.checkpoint
    spec: ModelSpec = MODELS[options.model.model]
    with paddle.LazyGuard():
        model = declare(MODELS.load(spec.name), plan)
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
        checkpoint = with_added_tokens(checkpoint, plan)
        if _trains_adapters(plan.options):
            names = dict(model.named_parameters()).keys()
            frozen = names - weights_to_save(plan.options.lora.lora_modules_to_save, model.config, names)
            add_token_adapters(model, dict.fromkeys(frozen, vocab_size - first_added_id))
    elif isinstance(checkpoint, AdapterCheckpoint) and not checkpoint.merges:
        add_token_adapters(model, checkpoint.token_deltas)
    return checkpoint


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
