"""Controlling the order of the backward pass.

Paddle walks the graph breadth first. So the order of two parallel branches depends on how many operations each has,
and that can depend on the batch. This matters where a branch communicates, or belongs to a recomputed layer.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.autograd import PyLayer

from knover.runtime.tensors import alias


def together(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """The same two tensors. In the backward pass, neither gradient passes this point before both have reached it."""
    if not paddle.is_grad_enabled() or (first.stop_gradient and second.stop_gradient):
        return first, second
    apply: Any = _Together.apply
    first, second = apply(first, second)
    return first, second


@contextmanager
def in_strict_order(modules: Iterable[nn.Layer]) -> Iterator[None]:
    """Enter this around a forward pass. Its backward pass then visits the modules' calls in exactly the reverse order.

    Each module's first argument, and its result, must be tensors.
    """
    last_output: Tensor | None = None

    def follow_the_last(_module: object, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        if last_output is None:
            return inputs
        return together(inputs[0], last_output)[0], *inputs[1:]

    def remember(_module: object, _inputs: object, output: Tensor) -> None:
        nonlocal last_output
        if not output.stop_gradient:
            last_output = output

    module: Any  # Paddle declares narrower types for hooks than it takes
    with ExitStack() as hooks:
        for module in modules:
            hooks.callback(module.register_forward_pre_hook(follow_the_last, prepend=True).remove)
            hooks.callback(module.register_forward_post_hook(remember).remove)
        yield


class _Together(PyLayer):
    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        ctx.needs_grad = not first.stop_gradient, not second.stop_gradient
        # Paddle would take the inputs themselves for the results of an operation in place.
        return alias(first), alias(second)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return tuple(grad if is_needed else None for grad, is_needed in zip(grads, ctx.needs_grad, strict=True))
