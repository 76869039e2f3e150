"""NumPy in the place of the Paddle CPU kernels that are many times slower than they need be.

Tensors and arrays share their memory. Each kernel has a plain twin in kernels.py.
"""

from typing import Any, cast

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.autograd import PyLayer

from knover.runtime.tensors import Floats

_DRAWS = 2**16


def _array(source: Tensor) -> Floats:
    return cast(Floats, np.from_dlpack(source.detach().contiguous()))


def _empty(*shape: int) -> tuple[Tensor, Floats]:
    result = paddle.empty(list(shape), "float32")
    return result, _array(result)


def _column_sums(matrix: Tensor) -> Tensor:
    sums: Tensor = paddle.ones([len(matrix)]) @ matrix
    return sums


class _Kernel(PyLayer):
    @classmethod
    def run(cls, *arguments: Tensor | float) -> Tensor:
        apply: Any = cls.apply
        result: Tensor = apply(*arguments)
        return result


class Linear(_Kernel):
    """Paddle sums a bias's gradient column by column, which takes longer than the products."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.needs = [not item.stop_gradient for item in (hidden, weight, bias)]
        result: Tensor = hidden @ weight
        _array(result)[...] += _array(bias)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        hidden, weight = ctx.saved_tensor()
        return (
            paddle.matmul(grad, weight, transpose_y=True) if ctx.needs[0] else None,
            paddle.matmul(hidden, grad, transpose_x=True) if ctx.needs[1] else None,
            _column_sums(grad) if ctx.needs[2] else None,
        )


class AddBias(_Kernel):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, bias: Tensor) -> Tensor:
        ctx.needs = [not item.stop_gradient for item in (hidden, bias)]
        result, values = _empty(*hidden.shape)
        np.add(_array(hidden), _array(bias), out=values)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad if ctx.needs[0] else None, _column_sums(grad) if ctx.needs[1] else None


class Norm(_Kernel):
    """Layer norm, or without a bias, RMS norm."""

    @staticmethod
    def forward(ctx: Any, epsilon: float, hidden: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
        values = _array(hidden)
        normalised, unit = _empty(*values.shape)
        if bias:
            values = np.subtract(values, values.mean(axis=1, keepdims=True), out=unit)
        ctx.scale = (_row_means(values, values) + np.float32(epsilon)) ** -0.5
        np.multiply(values, ctx.scale, out=unit)
        result, scaled = _empty(*values.shape)
        np.multiply(unit, _array(weight), out=scaled)
        if bias:
            scaled += _array(bias[0])
        ctx.save_for_backward(normalised, weight)
        ctx.needs = [not item.stop_gradient for item in (hidden, weight, *bias)]
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        unit, weight = map(_array, ctx.saved_tensor())
        has_bias = len(ctx.needs) == 3
        result, values = _empty(*unit.shape)
        np.multiply(_array(grad), weight, out=values)
        along_unit = unit * _row_means(values, unit)
        if has_bias:
            values -= values.mean(axis=1, keepdims=True)
        values -= along_unit
        values *= ctx.scale
        grads = [
            result if ctx.needs[0] else None,
            paddle.to_tensor(np.einsum("ij,ij->j", _array(grad), unit)) if ctx.needs[1] else None,
        ]
        return (*grads, _column_sums(grad) if ctx.needs[2] else None) if has_bias else tuple(grads)


def _row_means(first: Floats, second: Floats) -> Floats:
    means: Floats = np.einsum("ij,ij->i", first, second)[:, None] / np.float32(first.shape[1])
    return means


class Dropout(_Kernel):
    """The mask is 16 random bits for each value. Drawing it again is cheaper than keeping it."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, rate: float) -> Tensor:
        ctx.seed = paddle.randint(0, 2**31 - 1).item()  # from Paddle, whose state recomputation restores
        ctx.dropped = min(round(rate * _DRAWS), _DRAWS - 1)
        return Dropout.backward(ctx, hidden)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        result, values = _empty(*grad.shape)
        draws: NDArray[np.uint16] = np.random.SFC64(ctx.seed).random_raw(values.size // 4 + 1).view(np.uint16)
        np.multiply(_array(grad), np.float32(_DRAWS / (_DRAWS - ctx.dropped)), out=values)
        values *= draws[: values.size].reshape(values.shape) >= ctx.dropped
        return result
