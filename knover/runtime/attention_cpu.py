"""Attention on a CPU, one tile of scores at a time.

A tile is a block of queries against the keys that they can see, small enough to stay in the CPU's cache. As in
FlashAttention, the forward pass keeps no scores, and the backward pass computes the tile again. So memory grows with
the tokens, and keys that are out of sight cost nothing. The threads share out the tiles.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from knover.runtime import mkl, onednn
from knover.runtime.attention import MASKED, Mask, Settings
from knover.runtime.cpu_dropout import DropoutMask, Factors
from knover.runtime.cpu_kernels import CpuOp, Inputs, as_array, empty, zeros
from knover.runtime.cpu_threads import for_each, for_row_blocks
from knover.runtime.tensors import Floats

_QUERIES_IN_A_BLOCK = 128
_SCORES_IN_A_TILE = 2**17
_ALL = slice(None)


class _Tile(NamedTuple):
    """Index tuples for arrays of shape [batch, kv_heads, heads in a group, tokens, size]."""

    queries: tuple[slice, ...]
    keys: tuple[slice, ...]
    key_grads: tuple[slice, ...]
    """As `keys`, but with a copy for each query head, so that no two threads add to the same memory."""
    biases: list[tuple[slice, Floats]]
    """The parts of the tile's keys that some query may not see, and what to add to their scores."""


class CpuKernel:
    def __init__(self, mask: Mask, settings: Settings) -> None:
        self._mask = mask
        self._settings = settings
        # A dropout mask is drawn for a whole block. A short sequence is one block, but is still worked on in parts.
        self._blocks = [
            (queries, [self._tiles(part) for part in _even_parts(queries, _QUERIES_IN_A_BLOCK)])
            for queries in mask.query_blocks(_QUERIES_IN_A_BLOCK)
        ]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return _Attention.run(self, query, key, value)

    def forward(self, inputs: list[Tensor], dropout: DropoutMask | None) -> Tensor:
        query, key, value = map(self._by_head, inputs)
        result = zeros(*inputs[0].shape[:3], value.shape[-1])
        output = self._by_head(result)

        def compute(tile: _Tile, kept: Floats | None) -> None:
            weights, _ = self._weights(tile, query[tile.queries], key[tile.keys])
            if kept is not None:
                weights *= kept
            mkl.matmul(weights, value[tile.keys], output[tile.queries])

        self._for_each_tile(compute, dropout, num_keys=key.shape[3])
        return result

    def backward(self, inputs: list[Tensor], grad: Tensor, dropout: DropoutMask | None) -> list[Tensor]:
        """From the output's gradient to those of the query, key and value."""
        settings = self._settings
        query, key, value, output_grad = map(self._by_head, (*inputs, grad))
        grads = [zeros(*item.shape[:2], settings.heads, item.shape[3]) for item in inputs]
        query_grad, key_grad, value_grad = map(self._by_head, grads)

        def compute(tile: _Tile, kept: Floats | None) -> None:
            weights, tanh = self._weights(tile, query[tile.queries], key[tile.keys])
            grad = mkl.matmul(output_grad[tile.queries], value[tile.keys].mT, mkl.empty(*weights.shape))
            if kept is not None:
                grad *= kept
            _softmax_grad(weights, grad)  # now the gradient of the scores
            if tanh is not None:
                grad *= 1 - tanh * tanh
            mkl.matmul(grad, key[tile.keys], query_grad[tile.queries], settings.scale)
            mkl.matmul(grad.mT, query[tile.queries], key_grad[tile.key_grads], settings.scale, adds=True)

            if kept is not None:
                weights *= kept
            mkl.matmul(weights.mT, output_grad[tile.queries], value_grad[tile.key_grads], adds=True)

        self._for_each_tile(compute, dropout, num_keys=key.shape[3])
        return [grads[0], self._sum_over_groups(grads[1]), self._sum_over_groups(grads[2])]

    def new_dropout_mask(self) -> DropoutMask | None:
        return DropoutMask(self._settings.dropout) if self._settings.dropout else None

    def _by_head(self, states: Tensor) -> Floats:
        """A view of [batch, tokens, heads, size] as [batch, kv_heads, heads in a group, tokens, size]."""
        batch, tokens, _, size = states.shape
        return as_array(states).reshape(batch, tokens, self._settings.kv_heads, -1, size).transpose(0, 2, 3, 1, 4)

    def _sum_over_groups(self, by_head: Tensor) -> Tensor:
        """[batch, keys, heads, size] -> [batch, keys, kv_heads, size]"""
        batch, keys, heads, size = by_head.shape
        kv_heads = self._settings.kv_heads
        if heads == kv_heads:
            return by_head
        result, output = empty(batch, keys, kv_heads, size)
        groups, sums = as_array(by_head).reshape(-1, heads // kv_heads, size), output.reshape(-1, size)
        for_row_blocks(lambda rows: np.einsum("igd->id", groups[rows], out=sums[rows]), groups)
        return result

    def _weights(self, tile: _Tile, query: Floats, key: Floats) -> tuple[Floats, Floats | None]:
        """The softmax of the masked scores. With a soft cap, also the scores' tanh, which the gradient needs."""
        scores, tanh = mkl.empty(*query.shape[:-1], key.shape[-2]), None
        mkl.matmul(query, key.mT, scores, self._settings.scale)
        if self._settings.softcap:
            softcap = np.float32(self._settings.softcap)
            tanh = np.tanh(scores / softcap)
            np.multiply(tanh, softcap, out=scores)
        for keys, bias in tile.biases:
            scores[..., keys] += bias
        _softmax(scores)
        return scores, tanh

    def _for_each_tile(
        self, compute: Callable[[_Tile, Floats | None], None], dropout: DropoutMask | None, num_keys: int
    ) -> None:
        """`compute` also gets what dropout multiplies the tile's weights by."""
        settings = self._settings
        all_heads = settings.mp_degree, settings.kv_heads, settings.heads // settings.kv_heads

        def run(factors: Factors | None, block_start: int, tile: _Tile) -> None:
            kept = None
            if factors:
                batch, kv_head, head, queries = tile.queries
                in_block = slice(queries.start - block_start, queries.stop - block_start)
                kept = factors.take(batch, settings.mp_rank, kv_head, head, in_block, tile.keys[3])
            compute(tile, kept)

        for number, (queries, parts) in enumerate(self._blocks):
            shape = len(self._mask.starts), *all_heads, queries.stop - queries.start, num_keys
            factors = Factors(dropout, shape, stream=number) if dropout else None
            for tiles in parts:  # one after the other, since they add to the gradients of the same keys
                for_each(partial(run, factors, queries.start), tiles)

    def _tiles(self, queries: slice) -> list[_Tile]:
        """A tile has all the heads of several short sequences, or some heads of a long one."""
        settings = self._settings
        group = settings.heads // settings.kv_heads
        keys = self._mask.keys_in_sight(_ALL, queries)
        scores_in_a_head = (queries.stop - queries.start) * (keys.stop - keys.start)
        heads_in_a_tile = max(_SCORES_IN_A_TILE // max(scores_in_a_head, 1), 1)
        kv_heads = _even_parts(slice(0, settings.kv_heads), max(heads_in_a_tile // group, 1))
        heads = list(product(kv_heads, _even_parts(slice(0, group), heads_in_a_tile)))

        tiles = []
        for batch in _even_parts(slice(0, len(self._mask.starts)), max(heads_in_a_tile // settings.heads, 1)):
            keys = self._mask.keys_in_sight(batch, queries)
            if keys.stop == 0:  # nothing but padding
                continue
            biases = self._biases(batch, queries, keys)
            for kv_head, head in heads:
                tiles.append(
                    _Tile(
                        queries=(batch, kv_head, head, queries),
                        keys=(batch, kv_head, _ALL, keys),
                        key_grads=(batch, kv_head, head, keys),
                        biases=biases,
                    )
                )
        return tiles

    def _biases(self, batch: slice, queries: slice, keys: slice) -> list[tuple[slice, Floats]]:
        """In a long sequence, most keys are seen by the whole block, and only the two edges need a mask."""
        mask = self._mask
        if mask.visible is not None:
            return [(_ALL, _bias(mask.visible[batch, queries, keys]))]
        starts, ends = mask.starts[batch, queries, None], mask.ends[batch, queries, None]
        common_start, common_end = starts.max(), ends[ends > 0].min()
        edges = [(keys.start, keys.stop)]
        if 2 * (common_end - common_start) > keys.stop - keys.start:
            edges = [(keys.start, common_start), (common_end, keys.stop)]
        biases = []
        for start, end in edges:
            if start < end:
                index = np.arange(start, end)
                biases.append((slice(start - keys.start, end - keys.start), _bias((index >= starts) & (index < ends))))
        return biases


class _Attention(CpuOp):
    @staticmethod
    def forward(ctx: Any, kernel: CpuKernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        ctx.kernel, ctx.dropout = kernel, kernel.new_dropout_mask()
        ctx.inputs = Inputs(query=query, key=key, value=value)
        ctx.save_for_backward(query, key, value)
        return kernel.forward([query, key, value], ctx.dropout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        query_grad, key_grad, value_grad = ctx.kernel.backward(list(ctx.saved_tensor()), grad, ctx.dropout)
        return ctx.inputs.grads(query=lambda: query_grad, key=lambda: key_grad, value=lambda: value_grad)


def _softmax(scores: Floats) -> None:
    """In place."""
    if onednn.is_available():
        onednn.softmax(scores)
        return
    scores -= scores.max(axis=-1, keepdims=True)
    np.exp(scores, out=scores)
    scores /= scores.sum(axis=-1, keepdims=True)


def _softmax_grad(weights: Floats, grad: Floats) -> None:
    """Turn the gradient of the weights, in place, into that of the scores."""
    if onednn.is_available():
        onednn.softmax_grad(weights, grad)
        return
    grad -= np.einsum("...k,...k->...", weights, grad)[..., None]
    grad *= weights


def _bias(visible: NDArray[np.bool_]) -> Floats:
    """From [batch, queries, keys] to what is added to the scores of every head."""
    return np.where(visible, np.float32(0), MASKED)[:, None, None]


def _even_parts(whole: slice, largest: int) -> list[slice]:
    """The fewest parts of at most that size, all about equally large."""
    size = whole.stop - whole.start
    count = math.ceil(size / largest)
    return [
        slice(whole.start + size * part // count, whole.start + size * (part + 1) // count) for part in range(count)
    ]
