"""Attention on a CPU, in NumPy, one tile of scores at a time.

A tile is a block of queries against the keys that they can see, small enough to stay in the CPU's cache. As in
FlashAttention, the forward pass keeps only each query's log-sum-exp, and the backward pass computes the tile again.
So memory grows with the tokens, and keys that are out of sight cost nothing.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor
from threadpoolctl import ThreadpoolController

from knover.runtime import device
from knover.runtime.attention import MASKED, Mask, Settings
from knover.runtime.cpu_kernels import CpuOp, DropoutMask, as_array, zeros
from knover.runtime.tensors import Floats

_QUERIES_IN_A_BLOCK = 128
_SCORES_IN_A_TILE = 2**18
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
        self._blocks = [(queries, self._tiles(queries)) for queries in mask.query_blocks(_QUERIES_IN_A_BLOCK)]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return _Attention.run(self, query, key, value)

    def forward(self, tensors: list[Tensor], dropout: DropoutMask | None) -> None:
        """Fills the last two tensors."""
        query, key, value, output, log_sum_exp = map(self._by_head, tensors)

        def compute(tile: _Tile, kept: Floats | None) -> None:
            scores, _ = self._scores(tile, query[tile.queries] * np.float32(self._settings.scale), key[tile.keys])
            highest = scores.max(axis=-1, keepdims=True)
            scores -= highest
            weights = np.exp(scores, out=scores)
            total = weights @ np.ones((weights.shape[-1], 1), np.float32)  # faster than np.sum
            log_sum_exp[tile.queries] = highest + np.log(total)
            if kept is not None:
                weights *= kept
            np.divide(weights @ value[tile.keys], total, out=output[tile.queries])

        self._for_each_tile(compute, dropout, num_keys=key.shape[3])

    def backward(self, tensors: list[Tensor], grads: list[Tensor], dropout: DropoutMask | None) -> None:
        """`grads` has the output's gradient, and then those of query, key and value, which are filled."""
        query, key, value, output, log_sum_exp = map(self._by_head, tensors)
        output_grad, query_grad, key_grad, value_grad = map(self._by_head, grads)
        scale = np.float32(self._settings.scale)
        is_grouped = self._settings.heads > self._settings.kv_heads
        key_grad_by_head, value_grad_by_head = key_grad, value_grad
        if is_grouped:
            key_grad_by_head = np.zeros((*query.shape[:3], *key.shape[3:]), np.float32)
            value_grad_by_head = np.zeros((*query.shape[:3], *value.shape[3:]), np.float32)
        # The softmax's gradient needs each query's mean of weight_grad under its weights, which equals this.
        mean_weight_grad = np.einsum("...d,...d->...", output_grad, output)[..., None]

        def compute(tile: _Tile, kept: Floats | None) -> None:
            scaled_query = query[tile.queries] * scale
            scores, tanh = self._scores(tile, scaled_query, key[tile.keys])
            scores -= log_sum_exp[tile.queries]
            weights = np.exp(scores, out=scores)

            grad = output_grad[tile.queries] @ value[tile.keys].mT
            if kept is not None:
                grad *= kept
            grad -= mean_weight_grad[tile.queries]
            grad *= weights  # now the gradient of the scores
            if tanh is not None:
                grad *= 1 - tanh * tanh
            np.multiply(grad @ key[tile.keys], scale, out=query_grad[tile.queries])
            key_grad_by_head[tile.key_grads] += grad.mT @ scaled_query

            if kept is not None:
                weights *= kept
            value_grad_by_head[tile.key_grads] += weights.mT @ output_grad[tile.queries]

        self._for_each_tile(compute, dropout, num_keys=key.shape[3])
        if is_grouped:
            key_grad_by_head.sum(axis=2, keepdims=True, out=key_grad)
            value_grad_by_head.sum(axis=2, keepdims=True, out=value_grad)

    def new_dropout_mask(self) -> DropoutMask | None:
        return DropoutMask(self._settings.dropout) if self._settings.dropout else None

    def _by_head(self, states: Tensor) -> Floats:
        """A view of [batch, tokens, heads, size] as [batch, kv_heads, heads in a group, tokens, size]."""
        batch, tokens, _, size = states.shape
        return as_array(states).reshape(batch, tokens, self._settings.kv_heads, -1, size).transpose(0, 2, 3, 1, 4)

    def _scores(self, tile: _Tile, scaled_query: Floats, key: Floats) -> tuple[Floats, Floats | None]:
        """The masked scores. With a soft cap, also their tanh, which the gradient needs."""
        scores, tanh = scaled_query @ key.mT, None
        if self._settings.softcap:
            softcap = np.float32(self._settings.softcap)
            tanh = np.tanh(scores / softcap)
            scores = tanh * softcap
        for keys, bias in tile.biases:
            scores[..., keys] += bias
        return scores, tanh

    def _for_each_tile(
        self, compute: Callable[[_Tile, Floats | None], None], dropout: DropoutMask | None, num_keys: int
    ) -> None:
        def run(tile: _Tile, draws: NDArray[np.uint16] | None) -> None:
            kept = None
            if dropout and draws is not None:
                kept = dropout.factors(draws[(*tile.queries[:3], _ALL, tile.keys[3])])
            with np.errstate(all="ignore"):  # a run that diverges is caught by its loss
                compute(tile, kept)

        # The threads share out the tiles. That also spreads the exponentials, which BLAS's own threads would not.
        with _blas().limit(limits=1):
            for number, (queries, tiles) in enumerate(self._blocks):
                draws = self._draws(dropout, number, queries, num_keys) if dropout else None
                if len(tiles) > 1 and device.threads() > 1:
                    list(_thread_pool().map(run, tiles, [draws] * len(tiles)))
                else:
                    for tile in tiles:
                        run(tile, draws)

    def _draws(self, dropout: DropoutMask, block_number: int, queries: slice, num_keys: int) -> NDArray[np.uint16]:
        """[batch, kv_heads, heads in a group, queries, keys]: this rank's share of the draws for all heads."""
        settings = self._settings
        batch, group = len(self._mask.starts), settings.heads // settings.kv_heads
        shape = (batch, settings.mp_degree, settings.kv_heads, group, queries.stop - queries.start, num_keys)
        return dropout.draws(shape, block_number)[:, settings.mp_rank]

    def _tiles(self, queries: slice) -> list[_Tile]:
        """A tile has all the heads of several short sequences, or one head of a long one."""
        settings = self._settings
        keys = self._mask.keys_in_sight(_ALL, queries)
        scores_in_a_sequence = settings.heads * (queries.stop - queries.start) * (keys.stop - keys.start)
        sequences_in_a_tile = _SCORES_IN_A_TILE // scores_in_a_sequence
        heads = [(_ALL, _ALL)]
        if not sequences_in_a_tile:
            sequences_in_a_tile = 1
            heads = list(
                product(_single_slices(settings.kv_heads), _single_slices(settings.heads // settings.kv_heads))
            )

        tiles = []
        for first in range(0, len(self._mask.starts), sequences_in_a_tile):
            batch = slice(first, first + sequences_in_a_tile)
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
        output = zeros(*query.shape[:3], value.shape[3])
        log_sum_exp = zeros(*query.shape[:3], 1)
        ctx.kernel, ctx.dropout = kernel, kernel.new_dropout_mask()
        kernel.forward([query, key, value, output, log_sum_exp], ctx.dropout)
        ctx.save_for_backward(query, key, value, output, log_sum_exp)
        ctx.needs_grad = [not item.stop_gradient for item in (query, key, value)]
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> Any:
        saved = list(ctx.saved_tensor())
        grads = [zeros(*item.shape) for item in saved[:3]]
        ctx.kernel.backward(saved, [output_grad, *grads], ctx.dropout)
        return tuple(grad if is_needed else None for grad, is_needed in zip(grads, ctx.needs_grad, strict=True))


def _bias(visible: NDArray[np.bool_]) -> Floats:
    """From [batch, queries, keys] to what is added to the scores of every head."""
    return np.where(visible, np.float32(0), MASKED)[:, None, None]


def _single_slices(count: int) -> list[slice]:
    return [slice(index, index + 1) for index in range(count)]


@cache
def _thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(device.threads(), thread_name_prefix="attention")


@cache
def _blas() -> Any:
    """NumPy's BLAS, and not Paddle's MKL."""
    return ThreadpoolController().select(internal_api="openblas")
