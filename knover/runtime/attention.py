"""The interface of the attention kernels, and the plain kernel that the others are checked against.

A kernel is made once for a batch, from its mask, and then serves every layer with that mask:

    PlainKernel     Paddle operations, on any device
    CpuKernel       NumPy, in attention_cpu.py
    FusedKernel     Paddle's FlashMask on a GPU, in attention_fused.py

All three keep the scores in float32, and none holds all the scores of a long sequence at once.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import paddle
import paddle.nn.functional as F
from numpy.typing import NDArray
from paddle import Tensor
from paddle.distributed.fleet.utils import recompute

from knover.runtime import kernels
from knover.runtime.tensors import tensor

MASKED = np.float32(-1e9)
"""Added to the score of a key that a query may not see."""

SHORT_SEQUENCE = 512
"""Up to this many queries are worked on as one block."""


@dataclass(frozen=True)
class Mask:
    """Which keys each query of a padded batch sees. The arrays are [batch, queries].

    Query i sees the keys from `starts[i]` up to, but not including, `ends[i]`. For padding, both are 0.
    """

    starts: NDArray[np.int64]
    ends: NDArray[np.int64]
    own_keys: NDArray[np.int64]
    """The index of the key that comes from the same token as the query."""
    visible: NDArray[np.bool_] | None = None
    """[batch, queries, keys]. In decoding, where replies share a cache, only these keys of the range are seen."""

    def with_window(self, window: int) -> "Mask":
        """Each query sees at most `window` keys back, its own included. 0 means no limit."""
        if not window:
            return self
        if self.visible is None:
            return replace(self, starts=np.maximum(self.starts, self.own_keys - window + 1))
        distance = np.cumsum(self.visible[:, :, ::-1], axis=2)[:, :, ::-1]
        visible = self.visible & (distance <= window)
        return replace(self, starts=visible.argmax(axis=2), visible=visible)

    def query_blocks(self, size: int) -> Iterator[slice]:
        count = self.starts.shape[1]
        if count <= SHORT_SEQUENCE:
            size = count
        for start in range(0, count, size):
            yield slice(start, min(start + size, count))

    def keys_in_sight(self, batch: slice, queries: slice) -> slice:
        """The smallest range that has every key which one of these queries sees."""
        starts, ends = self.starts[batch, queries], self.ends[batch, queries]
        last = int(ends.max())
        return slice(int(starts.min(initial=last, where=ends > 0)), last)


class Settings(NamedTuple):
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    scale: float
    """What the product of a query and a key is multiplied by."""
    softcap: float = 0.0
    dropout: float = 0.0
    mp_rank: int = 0
    mp_degree: int = 1
    """Where ranks split the heads, each takes its share of the dropout mask that one process would draw."""


class Kernel(Protocol):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """softmax(scale * query . key + mask) . value

        query: [batch, queries, heads, key_size]
        key: [batch, keys, kv_heads, key_size]
        value: [batch, keys, kv_heads, value_size]
        result: [batch, queries, heads, value_size], with arbitrary finite values for padding
        """


class PlainKernel:
    def __init__(self, mask: Mask, settings: Settings) -> None:
        self._settings = settings
        self._blocks = []
        for queries in mask.query_blocks(SHORT_SEQUENCE):
            self._blocks.append((queries, mask.keys_in_sight(slice(None), queries)))
        # All that the layers need goes to the device now, so that they never wait for the host.
        self._starts = tensor(mask.starts[:, :, None])
        self._ends = tensor(mask.ends[:, :, None])
        self._key_index = tensor(np.arange(mask.ends.max()))
        self._visible = None if mask.visible is None else tensor(mask.visible)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        needs_grad = paddle.is_grad_enabled() and not all(item.stop_gradient for item in (query, key, value))
        outputs = []
        for queries, keys in self._blocks:
            attend = partial(self._attend, queries, keys)
            if needs_grad and len(self._blocks) > 1:
                outputs.append(_recomputed(attend, query, key, value))  # or all the blocks' scores would be kept
            else:
                outputs.append(attend(query, key, value))
        return paddle.concat(outputs, axis=1)

    def _attend(self, queries: slice, keys: slice, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        settings = self._settings
        dtype = value.dtype
        batch, num_queries, num_keys = len(query), queries.stop - queries.start, keys.stop - keys.start
        # The heads that share a key head lie end to end, so that they meet its keys in one product.
        grouped = [batch, settings.kv_heads, settings.heads // settings.kv_heads * num_queries, -1]
        with paddle.amp.auto_cast(enable=False):  # autocast would round the scores to half precision
            query = _heads_first(query[:, queries]).reshape(grouped)
            key = _heads_first(key[:, keys])  # [batch, kv_heads, keys, key_size]
            value = _heads_first(value[:, keys])

            scores = paddle.matmul(query * settings.scale, key, transpose_y=True)
            if settings.softcap:
                scores = settings.softcap * paddle.tanh(scores / settings.softcap)
            scores = scores.reshape([batch, settings.heads, num_queries, num_keys]) + self._bias(queries, keys)
            weights = self._dropout(F.softmax(scores))

            output: Tensor = weights.reshape(grouped) @ value
            output = output.reshape([batch, settings.heads, num_queries, -1]).transpose([0, 2, 1, 3])
            return output.astype(dtype)

    def _bias(self, queries: slice, keys: slice) -> Tensor:
        """[batch, 1, queries, keys]"""
        if self._visible is None:
            index = self._key_index[keys]
            visible = (index >= self._starts[:, queries]) & (index < self._ends[:, queries])
        else:
            visible = self._visible[:, queries, keys]
        return (~visible).astype("float32").unsqueeze(1) * float(MASKED)

    def _dropout(self, weights: Tensor) -> Tensor:
        settings = self._settings
        if settings.mp_degree == 1 or not settings.dropout:
            return kernels.dropout(weights, settings.dropout)
        batch, *own_share = weights.shape
        whole_mask = kernels.dropout(paddle.ones([batch, settings.mp_degree, *own_share]), settings.dropout)
        return weights * whole_mask[:, settings.mp_rank]


def _recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Only Paddle's reentrant form can run inside a layer that is itself recomputed."""
    stop_gradients = [item.stop_gradient for item in inputs]

    def run(*saved: Tensor) -> Tensor:
        # The layer's recomputation gives saved tensors back without this flag.
        for item, stop_gradient in zip(saved, stop_gradients, strict=True):
            item.stop_gradient = stop_gradient
        return function(*saved)

    output: Tensor = recompute(run, *inputs, use_reentrant=True)
    return output


def _heads_first(states: Tensor) -> Tensor:
    return states.astype("float32").transpose([0, 2, 1, 3])
