"""Dropout on a CPU. A mask has 16 random bits for each value. It is not kept: the backward pass draws it again."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from knover.runtime.cpu_kernels import CpuOp, Inputs, as_array, empty
from knover.runtime.cpu_threads import for_row_blocks
from knover.runtime.tensors import Floats

_OUTCOMES, _SEEDS = 2**16, 2**31 - 1
_DRAWS_IN_A_WORD = 4


def skip_masks(count: int) -> None:
    """Leave the generator as it would be after drawing so many masks."""
    if count:
        paddle.randint(0, _SEEDS, [count])


class DropoutMask:
    num_drawn = 0
    """By this process, so far."""

    def __init__(self, rate: float) -> None:
        DropoutMask.num_drawn += 1
        self.seed = int(paddle.randint(0, _SEEDS).numpy()[0])  # from Paddle, whose state recomputation restores
        self.threshold = min(round(rate * _OUTCOMES), _OUTCOMES - 1)
        """A value is dropped where its draw is below this."""
        self.scale = np.float32(_OUTCOMES / (_OUTCOMES - self.threshold))


class Factors:
    """An array of 0 for the values that a mask drops, and of its scale for those that it keeps.

    The generator cannot skip ahead. So it runs only as far as has been read, and one thread draws while others compute.
    """

    def __init__(self, mask: DropoutMask, shape: Sequence[int], stream: int = 0) -> None:
        self._mask = mask
        self._generator = np.random.SFC64(mask.seed + stream)
        self._words = np.empty(math.ceil(math.prod(shape) / _DRAWS_IN_A_WORD), np.uint64)
        self._draws: NDArray[np.uint16] = self._words.view(np.uint16)[: math.prod(shape)].reshape(shape)
        self._num_drawn = 0
        self._lock = threading.Lock()

    def take(self, rows: slice, *within_rows: slice | int) -> Floats:
        """The part at this index."""
        end = math.ceil(self._draws[: rows.stop].size / _DRAWS_IN_A_WORD)
        with self._lock:
            if end > self._num_drawn:
                self._words[self._num_drawn : end] = self._generator.random_raw(end - self._num_drawn)
                self._num_drawn = end
        factors: Floats = (self._draws[(rows, *within_rows)] >= self._mask.threshold) * self._mask.scale
        return factors


class Dropout(CpuOp):
    """Then adds the residual, if there is one."""

    @staticmethod
    def forward(ctx: Any, rate: float, hidden: Tensor, residual: Tensor | None) -> Tensor:
        ctx.mask, ctx.inputs = DropoutMask(rate), Inputs(hidden=hidden, residual=residual)
        return _masked(ctx.mask, hidden, residual)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.inputs.grads(hidden=lambda: _masked(ctx.mask, grad, None), residual=lambda: grad)


def _masked(mask: DropoutMask, hidden: Tensor, residual: Tensor | None) -> Tensor:
    values = as_array(hidden)
    addends = None if residual is None else as_array(residual)
    result, output = empty(*values.shape)
    factors = Factors(mask, values.shape)

    def compute(rows: slice) -> None:
        np.multiply(values[rows], factors.take(rows), out=output[rows])
        if addends is not None:
            output[rows] += addends[rows]

    for_row_blocks(compute, values)
    return result
