"""Who sees whom. Tokens are rows of one matrix; only attention needs them as padded sequences."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import paddle
import paddle.nn.functional as F
from numpy.typing import NDArray
from paddle import Tensor

from knover.config.architecture import Architecture
from knover.data.batch import Ints, Sequences
from knover.runtime.tensors import tensor

PADDING = -1
_HIDDEN = np.float32(-1e9)


class Attention(Protocol):
    """Mixes values for each query. All four are [tokens, heads x size], and queries come scaled."""

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Layout:
    """Sequences on the lines of a grid. All three arrays are [lines, columns]."""

    grid: Ints
    """The row that holds each token, or PADDING."""
    first_column: Ints
    """Where each token's own sequence starts."""
    open_until: Ints
    """The tokens of its sequence before this column see each other both ways; the rest see what precedes them."""

    @classmethod
    def of(cls, sequences: Sequences, open_lengths: Ints, with_slot: bool = False) -> "Layout":
        """`with_slot` puts one more token in front of each sequence. Their rows come after all the others."""
        lines, columns = sequences.placement(with_slot)
        owners = sequences.owners
        places = np.arange(len(owners)) - sequences.starts[owners] + with_slot
        if with_slot:
            owners = np.append(owners, np.arange(len(sequences)))
            places = np.append(places, np.zeros(len(sequences), np.int64))

        def laid_out(values: Ints, padding: int) -> Ints:
            cells = np.full((lines.max() + 1, sequences.lengths.max() + with_slot), padding)
            cells[lines[owners], columns[owners] + places] = values
            return cells

        open_until = columns + open_lengths + with_slot
        return cls(
            laid_out(np.arange(len(owners)), PADDING), laid_out(columns[owners], 0), laid_out(open_until[owners], 0)
        )

    def visible(self) -> NDArray[np.bool_]:
        """[lines, query, key]"""
        key = np.arange(self.grid.shape[1])
        visible: NDArray[np.bool_] = (key >= self.first_column[:, :, None]) & (
            (key <= key[:, None]) | (key < self.open_until[:, :, None])
        )
        return visible


class HeadGrid:
    """Between [rows, heads x size] and [lines, groups, heads in a group x width, size].

    One gather pads and splits the heads at once, many times faster than Paddle's CPU transpose.
    The heads of a group lie end to end, so they meet their shared keys in one product.
    """

    def __init__(self, grid: Ints, heads: int, groups: int) -> None:
        lines, width = grid.shape
        self.shape = [lines, groups, heads // groups * width, -1]
        self._heads, self._width = heads, width
        head = np.arange(heads)
        self._to_grid = tensor((np.maximum(grid, 0)[:, None, :] * heads + head[:, None]).ravel())
        line, column = np.nonzero(grid != PADDING)
        self._rows = len(line)
        by_row = np.argsort(grid[line, column])
        self._to_rows = tensor(((line[by_row, None] * heads + head) * width + column[by_row, None]).ravel())

    def spread(self, rows: Tensor) -> Tensor:
        return paddle.gather(rows.reshape([self._rows * self._heads, -1]), self._to_grid).reshape(self.shape)

    def collect(self, padded: Tensor) -> Tensor:
        return paddle.gather(padded.reshape([-1, padded.shape[-1]]), self._to_rows).reshape([self._rows, -1])

    def mask(self, visible: NDArray[np.bool_]) -> Tensor:
        """To add to the scores. At their full size, once for all layers: adding by broadcast is slow on a CPU."""
        mask = np.where(visible, np.float32(0), _HIDDEN)[:, None]
        return tensor(np.broadcast_to(mask, (len(mask), self._heads, self._width, mask.shape[-1])).reshape(self.shape))


class MaskedAttention:
    def __init__(self, layout: Layout, shape: Architecture, dropout: float = 0.0) -> None:
        heads, groups = shape.num_attention_heads, shape.num_key_value_heads
        self._grid = HeadGrid(layout.grid, heads, groups)
        self._key_grid = self._grid if groups == heads else HeadGrid(layout.grid, groups, groups)
        self._mask = self._grid.mask(layout.visible())
        self._dropout = dropout

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self.attend(query, self._key_grid.spread(key), self._key_grid.spread(value))

    def attend(self, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        weights = F.softmax(paddle.matmul(self._grid.spread(query), keys, transpose_y=True) + self._mask)
        if self._dropout:
            weights = F.dropout(weights, self._dropout)
        return self._grid.collect(weights @ values)
