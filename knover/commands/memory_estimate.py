"""The dry run's estimate of a job's peak memory. No weights are read. Importing this loads Paddle."""

import math
import sys
from typing import Any, NamedTuple

from knover.checkpoint.adapter import is_adapter_weight
from knover.commands.paddle_models import declare_model
from knover.common.registry import MODELS, TASKS
from knover.config.degrees import Degrees
from knover.config.jobs import FILE_JOBS, SCORED_JOBS, TRAIN
from knover.config.lora_targets import weights_to_save
from knover.config.options import Options
from knover.config.stages import TOKEN_TABLE, Stage, plan_stages
from knover.data.batching import spread
from knover.data.dataset import Example
from knover.data.stream import Position, pool_sizes
from knover.decoding.cache_budget import replies_per_prompt, tokens_that_fit
from knover.models.base import DialogueModel
from knover.models.narrow_weights import named_weights, narrow_weights
from knover.models.unified_transformer import UnifiedTransformer
from knover.parallel import memory
from knover.parallel.pipeline_weights import is_tied
from knover.planning.backend_plan import choose_backend
from knover.planning.model_plan import ModelPlan
from knover.planning.plan import Plan
from knover.runtime import device
from knover.runtime.device import is_gpu
from knover.runtime.precision import Precision
from knover.runtime.quantization import is_quantizable
from knover.runtime.ranks import Ranks
from knover.serving.options import ServerOptions
from knover.tasks.table import task_spec

ROWS_SAMPLED = 2000
_CUDA_CONTEXT_BYTES = 600 * 2**20
_ONNX_RUNTIME_BYTES = 60 * 2**20
_ONNX_BYTES = {"none": 4, "int8": 1 + 2 / 64, "int4": 0.5 + 2 / 32}
"""For each weight, with its share of a block's scale."""
_CHAT_TOKENS = 512
_INT_BYTES, _EXAMPLE_BYTES = 32, 500


class Workload(NamedTuple):
    """The job's largest batch."""

    tokens: int
    labels: int
    examples: int
    pool_bytes: float = 0
    """The host memory of the rows that training sorts or shuffles together."""


class Estimate(NamedTuple):
    num_parameters: int
    num_trained: int
    workload: Workload
    parts: dict[str, float]
    """In bytes: what the model's work holds at its peak. In a pipeline, on the stage that needs the most."""


def process_bytes() -> float:
    """What a rank holds before it has a model: on a CPU, measured on this very process."""
    if is_gpu():
        return _CUDA_CONTEXT_BYTES
    return device.peak_memory_mb() * 2**20


def estimate(plan: Plan, model_plan: ModelPlan, precision: Precision, workload: Workload | None = None) -> Estimate:
    """For the job's own model, or another that it runs. Without a `workload`, the job's data gives one."""
    options, degrees = plan.options, plan.degrees
    model = declare_model(model_plan)[0]
    is_training = model_plan.options.job.does(TRAIN)
    _freeze_by_name(model, model_plan.options, is_training)
    sizes = {name: math.prod(weight.shape) for name, weight in model.named_parameters()}
    num_trained = sum(sizes[name] for name in model.trainable())
    workload = workload or _largest_batch(plan, model)

    choice = choose_backend(options, model_plan, degrees)
    if choice.needs_onnx or (choice.prefers_onnx and not is_gpu()):
        parts = {"weights": _onnx_weight_bytes(model, choice.quantization), "ONNX Runtime": _ONNX_RUNTIME_BYTES}
        parts |= _inference_parts(model, model_plan.options, degrees, workload, memory.FLOAT32)
        return Estimate(sum(sizes.values()), 0, workload, parts)

    narrow_weights(model, model_plan.options.weights.weight_format(precision.dtype))
    compute_bytes = memory.FLOAT32 if precision.dtype == "float32" else 2
    stages = plan_stages(model.config, degrees.pp, options.parallel.layers_per_stage) if degrees.pp > 1 else [None]
    by_stage = [_paddle_parts(model, plan, model_plan, workload, compute_bytes, stage) for stage in stages]
    return Estimate(sum(sizes.values()), num_trained, workload, max(by_stage, key=lambda parts: sum(parts.values())))


def _paddle_parts(
    model: DialogueModel, plan: Plan, model_plan: ModelPlan, workload: Workload, compute_bytes: int, stage: Stage | None
) -> dict[str, float]:
    options, degrees = plan.options, plan.degrees
    is_training, is_on_gpu = model_plan.options.job.does(TRAIN), is_gpu()
    held = memory.weight_memory(model, degrees, options.step, stage)
    parts = {"weights": held.weights}
    if is_training:
        parts |= {"gradients": held.grads, "optimizer": held.optimizer}
        parts["activations"] = memory.training_activations(
            model, degrees, options.step, workload.tokens, compute_bytes, is_on_gpu, stage
        )
        if stage is None or stage.is_last:
            parts["logits"] = memory.logits_memory(model.config, workload.labels, is_training=True)
    else:
        parts |= _inference_parts(model, model_plan.options, degrees, workload, compute_bytes)
    if is_on_gpu:  # the rest is in the host's memory
        return parts
    parts["more while loading"] = max(memory.loading_peak(model, degrees, stage) - sum(parts.values()), 0)
    if is_training:
        parts["pool of rows"] = workload.pool_bytes
        if options.saving.async_save:  # otherwise a checkpoint is written straight from the tensors
            parts["copy for saving"] = held.grads + (0 if options.saving.weights_only else held.optimizer)
    return parts


def _freeze_by_name(model: DialogueModel, options: Options, is_training: bool) -> None:
    """The job asks its checkpoint which weights the base has. Here that would download them."""
    parameters = dict(model.named_parameters())
    if is_training and not options.lora.lora_rank:
        return
    saved = weights_to_save(options.lora.lora_modules_to_save, model.config, parameters)
    heads = MODELS[options.model.model].trained_beside_lora
    for name, parameter in parameters.items():
        is_trained = is_adapter_weight(name) or name in saved or name.startswith(heads)
        parameter.stop_gradient = not (is_training and is_trained)


def _largest_batch(plan: Plan, model: DialogueModel) -> Workload:
    """Among the first rows of the data, batched as the job would. A chat has no data, so a length is assumed."""
    options = plan.options
    if not options.job.does(FILE_JOBS):
        return Workload(min(_CHAT_TOKENS, options.records.total_budget), labels=1, examples=1)
    is_training = options.job.does(TRAIN)
    sort_pool, shuffle_pool = (min(size, ROWS_SAMPLED) for size in pool_sizes(options.batches))
    options = options.replace(sort_pool_size=sort_pool, shuffle_pool_size=shuffle_pool, neg_pool_size=ROWS_SAMPLED)
    task: Any = TASKS.load(options.model.task)(model, None, plan.tokenizer, options, Precision(), Ranks(Degrees()))

    largest, share_read = Workload(0, 0, 0), 1.0
    sample: list[Example] = []
    for placed in task.stream(plan.data, shuffled=is_training).epoch(Position()):
        if options.job.does(SCORED_JOBS):
            batch = task.make_batch(placed.examples, is_training)
            tokens, labels = len(batch.sequences.token_ids), batch.counts.get("labels", 0)
            tokens += batch.counts.get("later_tokens", 0)  # of a second pass, such as that of PlatoKAG's generator
        else:
            tokens, labels = sum(len(example.record) for example in placed.examples), len(placed.examples)
        largest = max(largest, Workload(tokens, labels, len(placed.examples)))
        sample += placed.examples
        if len(sample) >= ROWS_SAMPLED:
            share_read = placed.share_of_epoch
            break
    if is_training and share_read:
        pool_rows = min(max(pool_sizes(plan.options.batches)), len(sample) / share_read)
        # The process's own figure has the sample in it already.
        largest = largest._replace(pool_bytes=max(pool_rows - len(sample), 0) * _bytes_per_example(sample))
    if is_training and isinstance(model, UnifiedTransformer):
        largest = largest._replace(tokens=model.passes_per_row * largest.tokens)
    return largest


def _bytes_per_example(sample: list[Example]) -> float:
    """A record is lists of Python ints, and a tokenizer may or may not share those between records."""
    records = [example.record for example in spread(sample, 200)]
    lists = [ids for record in records for ids in (record.token_ids, record.type_ids, record.pos_ids)]
    num_ints = len({id(number) for ids in lists for number in ids})
    return (sum(map(sys.getsizeof, lists)) + _INT_BYTES * num_ints) / max(len(records), 1) + _EXAMPLE_BYTES


def _inference_parts(
    model: DialogueModel, options: Options, degrees: Degrees, workload: Workload, compute_bytes: int
) -> dict[str, float]:
    config = model.config
    parts = {
        "activations": memory.inference_activations(config, degrees, workload.tokens, compute_bytes),
        "logits": memory.logits_memory(config, workload.labels, is_training=False),
    }
    if task_spec(options).decodes(options):
        decoding = options.decoding
        tokens = workload.tokens + workload.examples * replies_per_prompt(decoding) * decoding.max_dec_len
        if isinstance(model, UnifiedTransformer):
            tokens *= model.num_latents
        bytes_per_token = memory.cache_memory(config, degrees, 1, compute_bytes)
        budget = tokens_that_fit(decoding, bytes_per_token, config.vocab_size, is_gpu())
        # A context that is over the budget is decoded alone. The prompts' own pass has a cache too.
        longest = workload.tokens // max(workload.examples, 1)
        parts["cache"] = bytes_per_token * (min(tokens, max(budget, longest)) + min(workload.tokens, budget))
        if ServerOptions in options.job.options and config.context_attention == "causal":
            server = options.of(ServerOptions)
            if num_blocks := server.blocks_for(budget):
                parts["prefix cache"] = bytes_per_token * server.block_size * num_blocks
    return parts


def _onnx_weight_bytes(model: DialogueModel, quantization: str) -> float:
    total = 0.0
    for name, weight in named_weights(model).items():
        is_output_table = name.startswith(TOKEN_TABLE) and is_tied(model)
        if is_quantizable(name, weight.shape):
            bytes_each = _ONNX_BYTES[quantization]
        elif is_output_table and quantization != "none":
            bytes_each = _ONNX_BYTES["int8"]
        else:
            bytes_each = memory.FLOAT32
        total += math.prod(weight.shape) * bytes_each
    return total
