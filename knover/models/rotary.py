"""Rotary positions, as a wrapper around any attention."""

import copy
import math

import numpy as np
import paddle
from paddle import Tensor

from knover.config.model_config import ModelConfig
from knover.data.batch import Ints
from knover.models.attention import Attention
from knover.runtime.tensors import Floats, tensor


def frequencies(config: ModelConfig) -> Floats:
    """Radians for each position. Llama 3 slows the low ones, and blends those between low and high."""
    plain = config.rope_theta ** -(np.arange(0, config.key_size, 2) / config.key_size)
    turns = config.rope_original_positions * plain / (2 * math.pi)
    kept = np.interp(turns, [config.rope_low_freq_factor, config.rope_high_freq_factor], [0, 1])
    scaled: Floats = (plain * (kept + (1 - kept) / config.rope_factor)).astype(np.float32)
    return scaled


class _Rotation:
    """Turns each pair of one coordinate from a head's first half and one from its second."""

    def __init__(self, angles: Floats, heads: int) -> None:
        cos, sin = np.cos(angles), np.sin(angles)
        self._cos = tensor(np.tile(cos, 2 * heads))
        self._sin = tensor(np.tile(np.hstack([-sin, sin]), heads))
        self._other_half = tensor(np.arange(len(angles) * heads * 2) ^ 1)

    def __call__(self, rows: Tensor) -> Tensor:
        wide = rows.astype("float32")
        swapped = paddle.gather(wide.reshape([len(self._other_half), -1]), self._other_half).reshape(rows.shape)
        return (wide * self._cos + swapped * self._sin).astype(rows.dtype)


class RotaryAttention:
    def __init__(self, attention: Attention, positions: Ints, config: ModelConfig) -> None:
        self._angles = positions.astype(np.float32)[:, None] * frequencies(config)
        self._attention = attention
        self._heads = config.num_attention_heads
        self._rotate_queries = _Rotation(self._angles, self._heads)
        self._rotate_keys = _Rotation(self._angles, config.num_key_value_heads)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self._attention(layer, self._rotate_queries(query), self._rotate_keys(key), value)

    def only(self, rows: Ints) -> "RotaryAttention":
        narrowed = copy.copy(self)
        narrowed._attention = self._attention.only(rows)
        narrowed._rotate_queries = _Rotation(self._angles[rows], self._heads)
        return narrowed
