"""Attention over rows that a Layout places on a grid."""

import copy
from typing import Protocol

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from knover.config.model_config import ModelConfig
from knover.data.batch import Ints
from knover.models.layout import Bools, Layout, places_in_line
from knover.runtime import kernels
from knover.runtime.tensors import tensor

HIDDEN = np.float32(-1e9)
"""Added to the score of a key that is out of sight."""


class Attention(Protocol):
    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Mixes values for each query. All four are [rows, heads x size], and queries come scaled."""

    def only(self, rows: Ints) -> "Attention":
        """The same keys and values, for the queries of these rows alone."""


class HeadGrid:
    """Between [rows, heads x size] and [lines, groups, heads in a group x width, size].

    One gather pads and splits the heads at once, many times faster than Paddle's CPU transpose.
    The heads of a group lie end to end, so they meet their shared keys in one product.
    """

    def __init__(self, lines: Ints, places: Ints, size: tuple[int, int], heads: int, groups: int) -> None:
        num_lines, width = size
        self._shape = [num_lines, groups, heads // groups * width, -1]
        self._heads = heads
        self._row_of_cell = np.zeros(size, np.int64)  # padding repeats row 0
        self._row_of_cell[lines, places] = np.arange(len(lines))
        cells = (lines[:, None] * heads + np.arange(heads)) * width + places[:, None]
        self._to_rows = tensor(cells.ravel())
        self._to_grid = tensor((self._row_of_cell[:, None, :] * heads + np.arange(heads)[:, None]).ravel())

    def spread(self, rows: Tensor) -> Tensor:
        return paddle.gather(rows.reshape([len(rows) * self._heads, -1]), self._to_grid).reshape(self._shape)

    def collect(self, padded: Tensor) -> Tensor:
        size = padded.shape[-1]
        return paddle.gather(padded.reshape([-1, size]), self._to_rows).reshape([-1, self._heads * size])

    def mask(self, visible: Bools) -> Tensor:
        """To add to the scores. At their full size, once for all layers: adding by broadcast is slow on a CPU."""
        mask = np.where(visible, np.float32(0), HIDDEN)[self._row_of_cell][:, None]
        return tensor(np.broadcast_to(mask, (len(mask), self._heads, *mask.shape[2:])).reshape(self._shape))


class MaskedAttention:
    def __init__(
        self, layout: Layout, config: ModelConfig, dropout: float = 0.0, part: tuple[int, int] = (0, 1)
    ) -> None:
        self._part = part
        self._layout = layout
        self._heads, self._groups = config.num_attention_heads, config.num_key_value_heads
        self._dropout = dropout
        self._aim(layout)
        self._place_keys()

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self._attend(query, self._keys.spread(key), self._keys.spread(value))

    def only(self, rows: Ints) -> "MaskedAttention":
        narrowed = copy.copy(self)
        narrowed._aim(self._layout.only(rows))
        return narrowed

    def _aim(self, layout: Layout) -> None:
        places = places_in_line(layout.lines)
        self._queries = HeadGrid(layout.lines, places, (layout.num_lines, places.max() + 1), self._heads, self._groups)
        self._mask = self._queries.mask(layout.visible)

    def _place_keys(self) -> None:
        layout = self._layout
        self._keys = HeadGrid(layout.lines, layout.columns, (layout.num_lines, layout.width), *[self._groups] * 2)

    def _attend(self, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        scores = paddle.matmul(self._queries.spread(query), keys, transpose_y=True)
        return self._queries.collect(self._dropped(F.softmax(scores + self._mask)) @ values)

    def _dropped(self, weights: Tensor) -> Tensor:
        part, parts = self._part
        if parts == 1 or not self._dropout:
            return kernels.dropout(weights, self._dropout)
        # These heads' share of the mask that one process would draw.
        lines, groups, *rest = weights.shape
        mask = kernels.dropout(paddle.ones([lines, parts, groups, *rest], weights.dtype), self._dropout)
        return weights * mask[:, part]
