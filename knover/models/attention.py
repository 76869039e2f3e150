"""Who sees whom. Tokens are rows of one matrix; only attention needs them as padded sequences."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import paddle
import paddle.nn.functional as F
from numpy.typing import NDArray
from paddle import Tensor

from knover.data.batch import Ints, Sequences
from knover.runtime.tensors import tensor

PADDING = -1
_HIDDEN = np.float32(-1e9)


class Attention(Protocol):
    """Mixes values for each query. All four are [tokens, heads x size], and queries come scaled."""

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Layout:
    grid: Ints
    """[sequences, longest]: the row that holds each token, or PADDING."""
    open_lengths: Ints
    """Each sequence's first tokens see each other both ways. The rest see only what precedes them."""

    @classmethod
    def of(cls, sequences: Sequences, open_lengths: Ints) -> "Layout":
        columns = np.arange(sequences.lengths.max())
        grid = np.where(columns < sequences.lengths[:, None], sequences.starts[:, None] + columns, PADDING)
        return cls(grid, open_lengths)

    def with_first_slot(self) -> "Layout":
        """One more token in front of each sequence. Their rows come after all the others."""
        rows = self.grid.max() + 1 + np.arange(len(self.grid))
        return Layout(np.column_stack([rows, self.grid]), self.open_lengths + 1)

    def visible(self) -> NDArray[np.bool_]:
        """[sequences, query, key]"""
        columns = np.arange(self.grid.shape[1])
        in_view = (columns <= columns[:, None]) | (columns < self.open_lengths[:, None, None])
        visible: NDArray[np.bool_] = in_view & (self.grid != PADDING)[:, None, :]
        return visible


class HeadGrid:
    """Between [rows, heads x size] and [groups, heads, width, size].

    One gather pads and splits the heads at once, many times faster than Paddle's CPU transpose.
    """

    def __init__(self, grid: Ints, heads: int) -> None:
        groups, width = grid.shape
        self._shape = [groups, heads, width, -1]
        self._heads = heads
        head = np.arange(heads)
        self._to_grid = tensor((np.maximum(grid, 0)[:, None, :] * heads + head[:, None]).ravel())
        group, column = np.nonzero(grid != PADDING)
        self._rows = len(group)
        by_row = np.argsort(grid[group, column])
        self._to_rows = tensor(((group[by_row, None] * heads + head) * width + column[by_row, None]).ravel())

    def spread(self, rows: Tensor) -> Tensor:
        return paddle.gather(rows.reshape([self._rows * self._heads, -1]), self._to_grid).reshape(self._shape)

    def collect(self, padded: Tensor) -> Tensor:
        return paddle.gather(padded.reshape([-1, padded.shape[-1]]), self._to_rows).reshape([self._rows, -1])


def additive_mask(visible: NDArray[np.bool_], heads: int, queries: int) -> Tensor:
    """At the scores' full size, once for all layers: adding by broadcast is slow on a CPU."""
    mask = np.where(visible, np.float32(0), _HIDDEN)[:, None]
    return tensor(np.broadcast_to(mask, (len(mask), heads, queries, mask.shape[-1])))


class MaskedAttention:
    def __init__(self, layout: Layout, heads: int, dropout: float = 0.0) -> None:
        self._grid = HeadGrid(layout.grid, heads)
        self._mask = additive_mask(layout.visible(), heads, layout.grid.shape[1])
        self._dropout = dropout

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self.attend(query, self._grid.spread(key), self._grid.spread(value))

    def attend(self, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        weights = F.softmax(paddle.matmul(self._grid.spread(query), keys, transpose_y=True) + self._mask)
        if self._dropout:
            weights = F.dropout(weights, self._dropout)
        return self._grid.collect(weights @ values)
