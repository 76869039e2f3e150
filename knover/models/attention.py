"""Self-attention. The kernels that do its arithmetic are in knover/runtime/attention.py."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from knover.config.model_config import ModelConfig
from knover.data.batch import Ints
from knover.models.layers import Linear, Module, Norm
from knover.models.layout import Layout, index_within_group
from knover.models.rotary import Rotary
from knover.runtime import kernels
from knover.runtime.attention import Kernel, Mask, PlainKernel, Settings
from knover.runtime.attention_cpu import CpuKernel
from knover.runtime.attention_fused import FusedKernel, can_fuse, passes_check
from knover.runtime.tensors import tensor

_Scalar = TypeVar("_Scalar", bound=np.generic)

Attention = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""From a layer's depth, queries, keys and values to its output. All four are [tokens, heads, size]."""

KeyValues = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
"""From a layer's depth and new keys and values to all that its queries may see, as [slots, positions, heads, size].

Without a cache that is padding. A cache stores them, and returns those of earlier passes too.
"""


class Rotations(NamedTuple):
    query: Rotary
    key: Rotary


class SelfAttention(Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        self._key_size, self._value_size = config.key_size, config.value_size
        self.query = Linear(config.hidden_size, heads * config.key_size, config.qkv_bias)
        self.key = Linear(config.hidden_size, kv_heads * config.key_size, config.qkv_bias)
        self.value = Linear(config.hidden_size, kv_heads * config.value_size, config.qkv_bias)
        self.output = Linear(heads * config.value_size, config.hidden_size, config.attention_output_bias)
        self.query_norm = Norm(config.key_size, config.epsilon, config.norm_type) if config.qk_norm else None
        self.key_norm = Norm(config.key_size, config.epsilon, config.norm_type) if config.qk_norm else None

    def forward(
        self, hidden: Tensor, attention: Attention, depth: int, rotations: Rotations | None, wanted: Tensor | None
    ) -> Tensor:
        """`hidden` is [tokens, hidden_size]. With `wanted`, only those tokens have queries, and so outputs."""
        query = self.query(hidden if wanted is None else paddle.gather(hidden, wanted))
        key, value = self.key(hidden), self.value(hidden)
        num_queries, num_keys = len(query), len(key)

        if self.query_norm is not None and self.key_norm is not None:
            query = self.query_norm(query.reshape([-1, self._key_size]))  # [tokens * heads, key_size]
            key = self.key_norm(key.reshape([-1, self._key_size]))

        # The number of heads is left open, because tensor parallelism gives each rank only some.
        query = query.reshape([num_queries, -1, self._key_size])  # [tokens, heads, key_size]
        key = key.reshape([num_keys, -1, self._key_size])  # [tokens, kv_heads, key_size]
        value = value.reshape([num_keys, -1, self._value_size])  # [tokens, kv_heads, value_size]
        if rotations is not None:
            query, key = rotations.query(query), rotations.key(key)

        output = attention(depth, query, key, value)  # [tokens, heads, value_size]
        return self.output(output.reshape([num_queries, -1]))


class MaskedAttention:
    """The Attention of one batch, for all the layers that have the same window: pad, run the kernel, and unpad."""

    def __init__(self, queries: Layout, key_values: KeyValues, window: int, settings: Settings) -> None:
        self._key_values = key_values
        offsets = index_within_group(queries.slots)
        self._padding = Padding(queries.slots, offsets, queries.num_slots)
        mask = Mask(
            starts=self._padding.pad_array(queries.key_starts),
            ends=self._padding.pad_array(queries.key_ends),
            own_keys=self._padding.pad_array(queries.cache_positions),
            visible=None if queries.visible is None else self._padding.pad_array(queries.visible),
        )
        self._kernel = choose_kernel(mask.with_window(window), settings)

    def __call__(self, depth: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key, value = self._key_values(depth, key, value)
        return self._padding.unpad(self._kernel(self._padding.pad(query), key, value))


def choose_kernel(mask: Mask, settings: Settings) -> Kernel:
    if kernels.uses_cpu_kernels():
        return CpuKernel(mask, settings)
    dtype = kernels.autocast_dtype()
    if dtype and can_fuse(mask, settings) and passes_check(dtype, settings.heads, settings.kv_heads, settings.key_size):
        return FusedKernel(mask, settings, dtype)
    return PlainKernel(mask, settings)


def without_cache(layout: Layout) -> KeyValues:
    padding = Padding(layout.slots, layout.cache_positions, layout.num_slots)
    return lambda _depth, key, value: (padding.pad(key), padding.pad(value))


class Padding:
    """Moves tokens between [tokens, ...] and [slots, length, ...], where token i is at (slots[i], offsets[i])."""

    def __init__(self, slots: Ints, offsets: Ints, num_slots: int) -> None:
        self._slots, self._offsets = slots, offsets
        self._shape = [num_slots, int(offsets.max()) + 1]
        padded_index = slots * self._shape[1] + offsets
        self._is_reshape = np.array_equal(padded_index, np.arange(num_slots * self._shape[1]))
        self._padded_index = tensor(padded_index)
        self._token_index = tensor(self.pad_array(np.arange(len(slots))).ravel())  # padding repeats token 0

    def pad(self, states: Tensor) -> Tensor:
        if not self._is_reshape:
            states = paddle.gather(states, self._token_index)
        return states.reshape([*self._shape, *states.shape[1:]])

    def unpad(self, padded: Tensor) -> Tensor:
        states = padded.flatten(0, 1)
        return states if self._is_reshape else paddle.gather(states, self._padded_index)

    def pad_array(self, values: NDArray[_Scalar]) -> NDArray[_Scalar]:
        """With zeros."""
        padded = np.zeros((*self._shape, *values.shape[1:]), values.dtype)
        padded[self._slots, self._offsets] = values
        return padded
