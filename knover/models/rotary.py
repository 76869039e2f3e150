"""Rotary positions, as a wrapper around any attention."""

import copy
import math

import numpy as np
import paddle
from paddle import Tensor

from knover.config.architecture import Architecture
from knover.data.batch import Ints
from knover.models.attention import Attention
from knover.runtime.tensors import Floats, tensor


def frequencies(shape: Architecture) -> Floats:
    """Radians for each position. Llama 3 slows the low ones, and blends those between low and high."""
    plain = shape.rope_theta ** -(np.arange(0, shape.key_size, 2) / shape.key_size)
    turns = shape.rope_original_positions * plain / (2 * math.pi)
    kept = np.interp(turns, [shape.rope_low_freq_factor, shape.rope_high_freq_factor], [0, 1])
    scaled: Floats = (plain * (kept + (1 - kept) / shape.rope_factor)).astype(np.float32)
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
    def __init__(self, attention: Attention, positions: Ints, shape: Architecture) -> None:
        self._angles = positions.astype(np.float32)[:, None] * frequencies(shape)
        self._attention = attention
        self._heads = shape.num_attention_heads
        self._rotate_queries = _Rotation(self._angles, self._heads)
        self._rotate_keys = _Rotation(self._angles, shape.num_key_value_heads)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self._attention(layer, self._rotate_queries(query), self._rotate_keys(key), value)

    def only(self, rows: Ints) -> "RotaryAttention":
        narrowed = copy.copy(self)
        narrowed._attention = self._attention.only(rows)
        narrowed._rotate_queries = _Rotation(self._angles[rows], self._heads)
        return narrowed
