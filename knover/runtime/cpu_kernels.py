"""NumPy in the place of the Paddle CPU kernels that are many times slower than they need be.

Tensors and arrays share their memory. Each kernel has a plain twin in kernels.py.
"""

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.autograd import PyLayer

from knover.runtime.tensors import Floats


def as_array(source: Tensor) -> Floats:
    return cast(Floats, np.from_dlpack(source.detach().contiguous()))


def zeros(*shape: int) -> Tensor:
    return paddle.zeros(list(shape), "float32")


def _empty(*shape: int) -> tuple[Tensor, Floats]:
    """A new tensor, and the array through which to fill it."""
    result = paddle.empty(list(shape), "float32")
    return result, as_array(result)


def _column_sums(matrix: Tensor) -> Tensor:
    sums: Tensor = paddle.ones([len(matrix)]) @ matrix
    return sums


def _row_means_of_product(first: Floats, second: Floats) -> Floats:
    means: Floats = np.einsum("...i,...i->...", first, second)[..., None] / np.float32(first.shape[-1])
    return means


class CpuOp(PyLayer):
    """An operation with its own backward pass. That returns a gradient, or None, for each tensor among the inputs."""

    @classmethod
    def run(cls, *arguments: object) -> Tensor:
        apply: Any = cls.apply
        result: Tensor = apply(*arguments)
        return result


class Linear(CpuOp):
    """Paddle sums a bias's gradient column by column, which takes longer than the products."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.needs_grad = [not item.stop_gradient for item in (hidden, weight, bias)]
        result: Tensor = hidden @ weight
        as_array(result)[...] += as_array(bias)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        hidden, weight = ctx.saved_tensor()
        return (
            paddle.matmul(grad, weight, transpose_y=True) if ctx.needs_grad[0] else None,
            paddle.matmul(hidden, grad, transpose_x=True) if ctx.needs_grad[1] else None,
            _column_sums(grad) if ctx.needs_grad[2] else None,
        )


class AddBias(CpuOp):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, bias: Tensor) -> Tensor:
        ctx.needs_grad = [not item.stop_gradient for item in (hidden, bias)]
        result, values = _empty(*hidden.shape)
        np.add(as_array(hidden), as_array(bias), out=values)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad if ctx.needs_grad[0] else None, _column_sums(grad) if ctx.needs_grad[1] else None


class Norm(CpuOp):
    """Layer norm, or without a bias, RMS norm, of [tokens, width]."""

    @staticmethod
    def forward(ctx: Any, epsilon: float, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        values = as_array(hidden)
        normalised_tensor, normalised = _empty(*values.shape)
        if bias is not None:
            values = np.subtract(values, values.mean(axis=1, keepdims=True), out=normalised)
        ctx.inverse_std = (_row_means_of_product(values, values) + np.float32(epsilon)) ** -0.5
        np.multiply(values, ctx.inverse_std, out=normalised)
        result, output = _empty(*values.shape)
        np.multiply(normalised, as_array(weight), out=output)
        if bias is not None:
            output += as_array(bias)
        ctx.save_for_backward(normalised_tensor, weight)
        ctx.has_bias = bias is not None
        ctx.needs_grad = [item is not None and not item.stop_gradient for item in (hidden, weight, bias)]
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        normalised, weight = map(as_array, ctx.saved_tensor())
        hidden_grad, values = _empty(*normalised.shape)
        np.multiply(as_array(grad), weight, out=values)
        along_normalised = normalised * _row_means_of_product(values, normalised)
        if ctx.has_bias:
            values -= values.mean(axis=1, keepdims=True)
        values -= along_normalised
        values *= ctx.inverse_std
        grads = [
            hidden_grad if ctx.needs_grad[0] else None,
            paddle.to_tensor(np.einsum("ij,ij->j", as_array(grad), normalised)) if ctx.needs_grad[1] else None,
        ]
        if ctx.has_bias:
            grads.append(_column_sums(grad) if ctx.needs_grad[2] else None)
        return tuple(grads)


class Rotate(CpuOp):
    """Rotary positions. Paddle would copy each half of each head, and broadcast slowly."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Floats, sin: Floats, halves: tuple[slice, slice]) -> Tensor:
        ctx.cos, ctx.sin, ctx.halves = cos, sin, halves
        return Rotate._rotated(states, cos, sin, halves)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return Rotate._rotated(grad, ctx.cos, -ctx.sin, ctx.halves)

    @staticmethod
    def _rotated(states: Tensor, cos: Floats, sin: Floats, halves: tuple[slice, slice]) -> Tensor:
        values = as_array(states)
        result, rotated = _empty(*values.shape)
        first, second = values[..., halves[0]], values[..., halves[1]]
        np.subtract(first * cos, second * sin, out=rotated[..., halves[0]])
        np.add(second * cos, first * sin, out=rotated[..., halves[1]])
        rotary_size = 2 * cos.shape[-1]
        rotated[..., rotary_size:] = values[..., rotary_size:]
        return result


class DropoutMask:
    """16 random bits for each value. Drawing them again for the backward pass is cheaper than keeping them."""

    _OUTCOMES = 2**16

    def __init__(self, rate: float) -> None:
        self._seed = int(paddle.randint(0, 2**31 - 1).numpy()[0])  # from Paddle, whose state recomputation restores
        self.threshold = min(round(rate * self._OUTCOMES), self._OUTCOMES - 1)
        """A value is dropped where its draw is below this."""
        self.scale = np.float32(self._OUTCOMES / (self._OUTCOMES - self.threshold))

    def draws(self, shape: Sequence[int], stream: int = 0) -> NDArray[np.uint16]:
        size = math.prod(shape)
        bits: NDArray[np.uint16] = np.random.SFC64(self._seed + stream).random_raw(size // 4 + 1).view(np.uint16)
        return bits[:size].reshape(shape)

    def factors(self, draws: NDArray[np.uint16]) -> Floats:
        """0 for the values that are dropped, and the scale for those that are kept."""
        return (draws >= self.threshold) * self.scale


class Dropout(CpuOp):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, rate: float) -> Tensor:
        ctx.mask = DropoutMask(rate)
        return Dropout.backward(ctx, hidden)  # both passes multiply by the mask

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        result, values = _empty(*grad.shape)
        np.multiply(as_array(grad), ctx.mask.scale, out=values)
        values *= ctx.mask.draws(values.shape) >= ctx.mask.threshold
        return result
