"""An estimate of the memory that a rank needs, in float32."""

import math
from typing import NamedTuple

from knover.config.degrees import Degrees
from knover.models.base import DialogueModel

_BYTES = 4


class Memory(NamedTuple):
    """In bytes."""

    weights: float
    gradients: float = 0
    optimizer: float = 0
    activations: float = 0


def weight_memory(model: DialogueModel, degrees: Degrees, uses_muon: bool = False) -> Memory:
    """Of a model that is declared and not yet divided. Its frozen weights have no gradient and no moments."""
    weights = gradients = moments = 0.0
    for name, weight in model.named_parameters():
        is_divided = weight.ndim == 2 and name.startswith("transformer.layers.")
        size = _BYTES * math.prod(weight.shape) / (degrees.mp if is_divided else 1)
        held = size / (degrees.sharding if is_divided and degrees.shards_weights else 1)
        weights += held
        if not weight.stop_gradient:
            gradients += held
            count = 1 if uses_muon and is_divided else 2
            moments += count * size / (degrees.sharding if weight.ndim == 2 else 1)
    return Memory(weights, gradients, moments)


def activation_memory(model: DialogueModel, degrees: Degrees, tokens: int, length: int, recomputes: bool) -> float:
    """What the backward pass keeps of a batch of `tokens`, in sequences of `length`, with labels on a quarter."""
    config = model.config
    shared = 6 * config.hidden_size
    inner = config.inner_hidden_size
    if config.num_experts:
        inner = config.num_experts_per_token * config.expert_hidden_size
        inner += config.num_shared_experts * config.shared_expert_hidden_size
        shared += 3 * config.num_experts_per_token * config.hidden_size
    divided = 4 * config.hidden_size + (2 + 2 * config.gated_mlp) * inner
    layer = shared + (divided + 2 * config.num_attention_heads * length) / degrees.mp
    layers = layer + config.num_hidden_layers * config.hidden_size if recomputes else layer * config.num_hidden_layers
    return _BYTES * tokens * (layers + 3 * config.vocab_size / 4)


def cache_memory(model: DialogueModel, degrees: Degrees, tokens: int) -> float:
    """Without a backward pass: the keys and values of `tokens`, and one layer's work."""
    config = model.config
    cached = config.num_hidden_layers * config.num_key_value_heads * (config.key_size + config.value_size)
    return _BYTES * tokens * ((cached + 2 * config.inner_hidden_size) / degrees.mp + 4 * config.hidden_size)
