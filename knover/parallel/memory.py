"""Estimates of the memory that a rank needs, in bytes, for a model that is declared and not yet loaded or split.

tools/benchmark/memory_estimate.py compares them with real jobs.
"""

import math
from typing import Any, NamedTuple

import paddle

from knover.config.degrees import Degrees
from knover.config.model_config import ModelConfig
from knover.config.stages import Stage
from knover.config.training_options import StepOptions
from knover.models.base import DialogueModel
from knover.models.cross_entropy import labels_per_chunk
from knover.models.lora import LoraLinear
from knover.models.narrow_products import QuantizedMatrix
from knover.models.narrow_weights import named_weights
from knover.parallel.expert_parallel import is_expert_weight
from knover.parallel.pipeline_weights import is_tied
from knover.runtime.quantization import quantized_bytes

FLOAT32 = 4


class WeightMemory(NamedTuple):
    weights: float
    grads: float
    optimizer: float
    """With the moving average, if there is one."""


def weight_memory(
    model: DialogueModel, degrees: Degrees, options: StepOptions, stage: Stage | None = None
) -> WeightMemory:
    weights = grads = optimizer = 0.0
    for name, weight in _weights_of(model, stage).items():
        held = _held_bytes(name, weight, degrees)
        weights += held
        if weight.stop_gradient:
            continue
        grads += held
        moment = FLOAT32 * math.prod(weight.shape)
        if len(weight.shape) == 2:
            moment //= _experts_part(name, degrees) or degrees.sharding
        if _is_layer_matrix(name, weight):
            moment //= degrees.mp
        uses_muon = options.optimizer == "Muon" and _is_layer_matrix(name, weight)
        optimizer += moment if uses_muon else 2 * moment
        if options.average_decay:
            optimizer += held
    return WeightMemory(weights, grads, optimizer)


def loading_peak(model: DialogueModel, degrees: Degrees, stage: Stage | None = None) -> float:
    """Weights load one at a time, the largest first. Each passes through float32 on the host."""
    weights = sorted(_weights_of(model, stage).items(), key=lambda item: -math.prod(item[1].shape))
    loaded = peak = 0.0
    for name, weight in weights:
        held = _held_bytes(name, weight, degrees)
        # The float32 array, and beside it first the file's values and then the rounded ones and the weight itself.
        float32_bytes = FLOAT32 * math.prod(weight.shape)
        peak = max(peak, loaded + float32_bytes + max(float32_bytes, held))
        loaded += held
    return peak


def training_activations(
    model: DialogueModel,
    degrees: Degrees,
    options: StepOptions,
    tokens: int,
    compute_bytes: int = FLOAT32,
    is_on_gpu: bool = False,
    stage: Stage | None = None,
) -> float:
    """What the forward passes keep for the backward pass, and that pass's own working memory."""
    config = model.config
    layer = _layer_activations(model, degrees, compute_bytes, is_on_gpu)
    depths = stage.depths if stage else range(config.num_hidden_layers)
    stays = [not (is_on_gpu and options.offloads(depth)) for depth in depths]
    num_recomputed = min(options.recompute_layers or len(depths), len(depths)) if options.use_recompute else 0
    recomputed, kept = stays[:num_recomputed], stays[num_recomputed:]
    segment = max(min(options.checkpointing_every_n_layers, num_recomputed), 1)
    segment_inputs = sum(all(recomputed[start : start + segment]) for start in range(0, num_recomputed, segment))
    # While a recomputed segment or an offloaded layer runs, its activations are there too.
    layers_at_once = max(sum(kept) + (not all(kept)), segment)
    inputs = segment_inputs * FLOAT32 * config.hidden_size
    running = inputs + layer * (layers_at_once + 0.5)
    waiting = (_batches_in_flight(degrees, options, stage, is_on_gpu) - 1) * (inputs + layer * sum(kept))
    return tokens / degrees.cp * (running + waiting)


def _batches_in_flight(degrees: Degrees, options: StepOptions, stage: Stage | None, is_on_gpu: bool) -> int:
    """On GPUs, 1F1B keeps a micro-batch for each stage still to pass. On CPUs all forward passes come first."""
    if stage is None or degrees.pp == 1:
        return 1
    if is_on_gpu:
        return min(options.gradient_accumulation_steps, degrees.pp - stage.index)
    return options.gradient_accumulation_steps


def inference_activations(config: ModelConfig, degrees: Degrees, tokens: int, compute_bytes: int = FLOAT32) -> float:
    """Without a backward pass, only one layer's tensors exist at a time."""
    mlp = (2 + config.gated_mlp) * _mlp_width(config) * compute_bytes / degrees.mp
    return tokens * (4 * FLOAT32 * config.hidden_size + mlp)


def logits_memory(config: ModelConfig, labels: int, is_training: bool) -> float:
    """One chunk's logits and softmax, and in training their gradients."""
    copies = 4 if is_training else 2
    return copies * FLOAT32 * config.vocab_size * min(labels, labels_per_chunk(config.vocab_size))


def cache_memory(config: ModelConfig, degrees: Degrees, tokens: int, compute_bytes: int = FLOAT32) -> float:
    """The keys and values of `tokens`."""
    parts = 1 if config.multi_latent_attention else degrees.mp  # every rank needs the whole latent vector
    return compute_bytes * tokens * config.num_hidden_layers * config.cached_values / parts


def _layer_activations(model: DialogueModel, degrees: Degrees, compute_bytes: int, is_on_gpu: bool) -> float:
    """The bytes that one layer keeps for each token. Attention's scores are not kept."""
    config = model.config
    # Each of the two norms keeps its result before and after scaling. The residual stream is always float32.
    norms = 2 * (2 + 2 * ("n" in config.postprocess_cmd and "n" in config.preprocess_cmd)) * config.hidden_size
    query_width = config.num_attention_heads * config.key_size
    key_width = config.num_key_value_heads * config.key_size
    attention = 2 * query_width + 2 * key_width  # queries, keys, values and the output
    if is_on_gpu:
        attention += query_width  # the output with its padding
    if config.multi_latent_attention:
        attention = 2 * query_width + 3 * config.num_attention_heads * config.value_size
        norms += (1 + config.qk_norm) * (config.q_lora_rank + config.kv_lora_rank)
    elif config.qk_norm:
        attention += query_width + key_width
    mlp = 2 * _mlp_width(config)
    if config.gated_mlp:  # a CPU has one kernel for the activation and its product with the gate
        mlp += (2 if is_on_gpu else 1) * _mlp_width(config)
    routed = 3 * config.num_experts_per_token * config.hidden_size if config.num_experts else 0
    # With lora_dropout, each adapter keeps its own copy of its input.
    last_layer: Any = model.transformer.layers[-1]
    adapters = [layer for layer in last_layer.sublayers() if isinstance(layer, LoraLinear) and layer.dropout]
    dropped = sum(adapter.lora_a.shape[0] for adapter in adapters)
    if config.num_experts:
        dropped = dropped * config.num_experts_per_token // config.num_experts
    return FLOAT32 * norms + compute_bytes * (routed + dropped + (attention + mlp) / degrees.mp)


def _mlp_width(config: ModelConfig) -> int:
    """The inner width that one token passes through."""
    if not config.num_experts:
        return config.inner_hidden_size
    shared = config.num_shared_experts * config.shared_expert_hidden_size
    return config.num_experts_per_token * config.expert_hidden_size + shared


def _held_bytes(name: str, weight: Any, degrees: Degrees) -> float:
    """This rank's part of a weight, in the format that it was declared in."""
    size = math.prod(weight.shape)
    if isinstance(weight, QuantizedMatrix):
        whole = quantized_bytes(size, weight.scheme)
    else:
        whole = size * (FLOAT32 if weight.dtype == paddle.float32 else 2)
    if not _is_layer_matrix(name, weight):
        return whole
    shards = degrees.sharding if degrees.shards_weights else 1
    return whole / degrees.mp / (_experts_part(name, degrees) or shards)


def _experts_part(name: str, degrees: Degrees) -> int:
    """Into how many parts expert parallelism divides this weight, on average over a layer's experts. 0: it does not."""
    return degrees.ep if degrees.ep > 1 and is_expert_weight(name) else 0


def _weights_of(model: DialogueModel, stage: Stage | None) -> dict[str, Any]:
    weights, tied = named_weights(model), is_tied(model)
    return {name: weight for name, weight in weights.items() if stage is None or stage.holds(name, tied)}


def _is_layer_matrix(name: str, weight: Any) -> bool:
    return len(weight.shape) == 2 and name.startswith("transformer.layers.")
