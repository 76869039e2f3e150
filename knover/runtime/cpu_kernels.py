"""NumPy and oneDNN, on all threads, in the place of Paddle's CPU kernels, of which most are slow and use one.

Tensors and arrays share their memory. Each kernel has a plain twin in kernels.py.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.autograd import PyLayer

from knover.runtime import onednn
from knover.runtime.cpu_threads import for_row_blocks
from knover.runtime.tensors import Floats

_CPU = paddle.CPUPlace()


def as_array(source: Tensor) -> Floats:
    return cast(Floats, np.from_dlpack(source.detach().contiguous()))


def empty(*shape: int) -> tuple[Tensor, Floats]:
    """A new tensor, and the array through which to fill it."""
    result: Tensor = paddle._C_ops.empty(list(shape), paddle.float32, _CPU)  # paddle.empty is slowed by its checks
    return result, cast(Floats, np.from_dlpack(result))


def zeros(*shape: int) -> Tensor:
    result, values = empty(*shape)
    flat = values.reshape(-1)
    for_row_blocks(lambda part: flat[part].fill(0), flat)
    return result


def column_sums(matrix: Tensor) -> Tensor:
    """Paddle sums a bias's gradient column by column, which takes longer than the layer's products."""
    sums: Tensor = paddle.ones([len(matrix)]) @ matrix
    return sums


def _multiply(first: Floats, second: Floats, out: Floats) -> None:
    for_row_blocks(lambda rows: np.multiply(first[rows], second[rows], out=out[rows]), out)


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


class Inputs:
    """Which of an operation's tensors were given, and which of those need a gradient."""

    def __init__(self, **tensors: Tensor | None) -> None:
        """In the order of the operation's arguments."""
        self._needs_grad = {name: not item.stop_gradient for name, item in tensors.items() if item is not None}

    def has(self, name: str) -> bool:
        return name in self._needs_grad

    def needs_grad(self, name: str) -> bool:
        return self._needs_grad.get(name, False)

    def grads(self, **makers: Callable[[], Tensor]) -> tuple[Tensor | None, ...]:
        """What the backward pass returns. Only the gradients that are needed are made."""
        return tuple(makers[name]() if is_needed else None for name, is_needed in self._needs_grad.items())


class AddBias(CpuOp):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, bias: Tensor) -> Tensor:
        ctx.inputs = Inputs(hidden=hidden, bias=bias)
        values, shift = as_array(hidden), as_array(bias)
        result, output = empty(*values.shape)
        for_row_blocks(lambda rows: np.add(values[rows], shift, out=output[rows]), output)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.inputs.grads(hidden=lambda: grad, bias=lambda: column_sums(grad))


class Activation(CpuOp):
    """One of oneDNN's activations. In a gated MLP it is multiplied by `factor`, and not kept for the backward pass."""

    @staticmethod
    def forward(ctx: Any, name: str, hidden: Tensor, factor: Tensor | None) -> Tensor:
        ctx.name, ctx.inputs = name, Inputs(hidden=hidden, factor=factor)
        ctx.save_for_backward(*(item for item in (hidden, factor) if item is not None))
        return Activation._activated(name, as_array(hidden), None if factor is None else as_array(factor))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        values, *factors = map(as_array, ctx.saved_tensor())
        output_grad = as_array(grad)

        def hidden_grad() -> Tensor:
            result, output = empty(*values.shape)
            if factors:
                _multiply(output_grad, factors[0], output)
            onednn.activation_grad(ctx.name, values, output if factors else output_grad, output)
            return result

        return ctx.inputs.grads(hidden=hidden_grad, factor=lambda: Activation._activated(ctx.name, values, output_grad))

    @staticmethod
    def _activated(name: str, values: Floats, factor: Floats | None) -> Tensor:
        result, output = empty(*values.shape)
        onednn.activation(name, values, output)
        if factor is not None:
            _multiply(output, factor, output)
        return result


class LayerNorm(CpuOp):
    """Of [tokens, width], by oneDNN."""

    @staticmethod
    def forward(ctx: Any, epsilon: float, hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.epsilon, ctx.inputs = epsilon, Inputs(hidden=hidden, weight=weight, bias=bias)
        ctx.save_for_backward(hidden, weight, bias)
        result, output = empty(*hidden.shape)
        ctx.statistics = np.empty((2, len(output)), np.float32)  # each token's mean and variance
        onednn.layer_norm(epsilon, [*map(as_array, (hidden, weight, bias)), *ctx.statistics], output)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        saved = [as_array(item) for item in ctx.saved_tensor()]
        grads, arrays = zip(*(empty(*values.shape) for values in saved), strict=True)
        onednn.layer_norm_grad(ctx.epsilon, [*saved, *ctx.statistics], as_array(grad), arrays)
        return ctx.inputs.grads(hidden=lambda: grads[0], weight=lambda: grads[1], bias=lambda: grads[2])


class Norm(CpuOp):
    """Layer norm, or without a bias, RMS norm, of [tokens, width], by NumPy."""

    @staticmethod
    def forward(ctx: Any, epsilon: float, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        values, scale = as_array(hidden), as_array(weight)
        shift = None if bias is None else as_array(bias)
        normalised_tensor, normalised = empty(*values.shape)
        result, output = empty(*values.shape)
        ctx.inverse_std = inverse_std = np.empty((len(values), 1), np.float32)

        def normalise(rows: slice) -> None:
            centred = values[rows]
            if shift is not None:
                centred = np.subtract(centred, centred.mean(axis=1, keepdims=True), out=normalised[rows])
            inverse_std[rows] = (_row_means_of_product(centred, centred) + np.float32(epsilon)) ** -0.5
            np.multiply(centred, inverse_std[rows], out=normalised[rows])
            np.multiply(normalised[rows], scale, out=output[rows])
            if shift is not None:
                output[rows] += shift

        for_row_blocks(normalise, values)
        ctx.save_for_backward(normalised_tensor, weight)
        ctx.inputs = Inputs(hidden=hidden, weight=weight, bias=bias)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        normalised, scale = map(as_array, ctx.saved_tensor())
        output_grad, inverse_std, is_centred = as_array(grad), ctx.inverse_std, ctx.inputs.has("bias")
        hidden_grad, output = empty(*normalised.shape)

        def fill_hidden_grad(rows: slice) -> None:
            values = np.multiply(output_grad[rows], scale, out=output[rows])
            along_normalised = normalised[rows] * _row_means_of_product(values, normalised[rows])
            if is_centred:
                values -= values.mean(axis=1, keepdims=True)
            values -= along_normalised
            values *= inverse_std[rows]

        for_row_blocks(fill_hidden_grad, normalised)
        return ctx.inputs.grads(
            hidden=lambda: hidden_grad,
            weight=lambda: paddle.to_tensor(np.einsum("ij,ij->j", output_grad, normalised)),
            bias=lambda: column_sums(grad),
        )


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
        result, rotated = empty(*values.shape)
        rotary_size = 2 * cos.shape[-1]

        def rotate(rows: slice) -> None:
            first, second = values[rows, :, halves[0]], values[rows, :, halves[1]]
            np.subtract(first * cos[rows], second * sin[rows], out=rotated[rows, :, halves[0]])
            np.add(second * cos[rows], first * sin[rows], out=rotated[rows, :, halves[1]])
            rotated[rows, :, rotary_size:] = values[rows, :, rotary_size:]

        for_row_blocks(rotate, values)
        return result


class CrossEntropy(CpuOp):
    """From logits, [labels, vocab_size], to each label's loss. It also fills `likeliest` with the best tokens."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: NDArray[np.int64], likeliest: NDArray[np.int64]) -> Tensor:
        values = as_array(logits)
        weights_tensor, weights = empty(*values.shape)  # the softmax before it is divided by its total
        result, losses = empty(len(values))
        totals = np.empty(len(values), np.float32)

        def compute(rows: slice) -> None:
            index = np.arange(rows.stop - rows.start)
            likeliest[rows] = values[rows].argmax(axis=1)
            shifted = np.subtract(values[rows], values[rows][index, likeliest[rows], None], out=weights[rows])
            of_labels = shifted[index, labels[rows]]
            totals[rows] = np.exp(shifted, out=shifted).sum(axis=1)
            losses[rows] = np.log(totals[rows]) - of_labels

        for_row_blocks(compute, values)
        ctx.labels, ctx.totals = labels, totals
        ctx.save_for_backward(weights_tensor)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (weights,) = map(as_array, ctx.saved_tensor())
        loss_grad = as_array(grad)
        result, output = empty(*weights.shape)
        _multiply(weights, (loss_grad / ctx.totals)[:, None], output)
        with np.errstate(invalid="ignore"):  # the trainer skips a step whose gradient is not finite
            output[np.arange(len(output)), ctx.labels] -= loss_grad
        return result
