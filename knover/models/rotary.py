"""Rotary positions (RoPE), and the scalings that extend a model's context."""

from __future__ import annotations

import copy
import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from knover.config.model_config import ModelConfig, parse_factors
from knover.data.batch import Ints
from knover.runtime.tensors import Floats, take, tensor

if TYPE_CHECKING:
    from paddle import Tensor


class Rotary:
    """The rotation of some tokens. It is computed once for a batch, and shared by the layers."""

    def __init__(self, config: ModelConfig, is_local: bool, positions: Ints, sequence_lengths: Ints) -> None:
        """Both arrays have an entry for each token."""
        if depends_on_length(config):
            lengths, length_index = np.unique(sequence_lengths, return_inverse=True)
            token_frequencies = np.stack([frequencies(config, is_local, length) for length in lengths])[length_index]
        else:
            token_frequencies = frequencies(config, is_local)
        angles = positions.astype(np.float32)[:, None] * token_frequencies  # [tokens, pairs]
        factor = attention_factor(config, is_local)
        self._cos = tensor(np.cos(angles)[:, None] * factor)
        self._sin = tensor(np.sin(angles)[:, None] * factor)
        self._interleaved = config.rope_interleaved

    def __call__(self, states: Tensor) -> Tensor:
        """[tokens, heads, size]"""
        from knover.runtime import kernels  # the rest of this module also serves ONNX Runtime, without Paddle

        return kernels.rotate(states, self._cos, self._sin, self._interleaved)

    def at(self, tokens: Ints) -> Rotary:
        """The rotation of some of these tokens."""
        part = copy.copy(self)
        part._cos, part._sin = take(self._cos, tokens), take(self._sin, tokens)
        return part


def has_local_rope(config: ModelConfig, depth: int) -> bool:
    """Whether a layer uses rope_local_theta."""
    return config.rope_local_theta > 0 and config.window(depth) > 0


def depends_on_length(config: ModelConfig) -> bool:
    """Whether all the tokens of a sequence are rotated differently once it is longer than rope_original_positions."""
    return config.position_type == "rotary" and config.rope_type in ("dynamic", "longrope")


def attention_factor(config: ModelConfig, is_local: bool) -> np.float32:
    return np.float32(1 if is_local else config.rope_attention_factor)


def frequencies(config: ModelConfig, is_local: bool = False, sequence_length: int = 0) -> Floats:
    """[pairs]: for each pair of coordinates, the radians by which it turns from one position to the next."""
    theta = config.rope_local_theta if is_local else config.rope_theta
    unscaled = theta ** -(np.arange(0, config.rotary_size, 2) / config.rotary_size)
    if is_local:
        scaled = unscaled
    elif config.rope_type == "linear":
        scaled = unscaled / config.rope_factor
    elif config.rope_type == "dynamic":
        excess = max(sequence_length / config.rope_original_positions - 1, 0)
        scaled = unscaled * (1 + config.rope_factor * excess) ** dynamic_exponents(config)
    elif config.rope_type == "longrope":
        is_long = sequence_length > config.rope_original_positions
        scaled = unscaled / parse_factors(config.rope_long_factors if is_long else config.rope_short_factors)
    else:
        # Both keep the high frequencies, divide the low ones by the factor, and blend those in between.
        kept = _yarn_share_kept(config) if config.rope_type == "yarn" else _llama3_share_kept(config, unscaled)
        scaled = unscaled * (kept + (1 - kept) / config.rope_factor)
    result: Floats = scaled.astype(np.float32)
    return result


def dynamic_exponents(config: ModelConfig) -> NDArray[np.float64]:
    """Dynamic NTK scaling raises the base so that the first pair keeps its frequency and the last takes all the cut."""
    return np.linspace(0, -1, config.rotary_size // 2)


def _llama3_share_kept(config: ModelConfig, unscaled: NDArray[np.float64]) -> NDArray[np.float64]:
    turns = config.rope_original_positions * unscaled / (2 * math.pi)
    return np.interp(turns, [config.rope_low_freq_factor, config.rope_high_freq_factor], [0, 1])


def _yarn_share_kept(config: ModelConfig) -> NDArray[np.float64]:
    def pair_with(turns: float) -> float:
        """The index of the pair that makes this many turns in the original context."""
        positions_per_radian = config.rope_original_positions / (turns * 2 * math.pi)
        return config.rotary_size / 2 * math.log(positions_per_radian, config.rope_theta)

    first, last = pair_with(config.rope_beta_fast), pair_with(config.rope_beta_slow)
    if config.rope_truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, config.rotary_size - 1)
    ramp = (np.arange(config.rotary_size // 2) - first) / ((last - first) or 0.001)
    kept: NDArray[np.float64] = 1 - np.clip(ramp, 0, 1)
    return kept
