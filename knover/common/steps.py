"""Long work as a generator, so that the server can turn to other requests between its steps."""

from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass
class BackgroundCall:
    """A long call that cannot be divided. Whoever runs the steps may give it to another thread, and set `future`."""

    function: Callable[[], Any]
    future: Future[Any] | None = None


Steps = Generator[float | BackgroundCall, None, T]
"""Does a bounded piece of work, such as one forward pass, yields its size in tokens, and so on. Returns the result."""


def in_background(function: Callable[[], T]) -> Steps[T]:
    """The function must not run a model, nor change anything that other steps use."""
    call = BackgroundCall(function)
    yield call
    result: T = call.future.result() if call.future else function()
    return result


def run_to_end(steps: Steps[T]) -> T:
    while True:
        try:
            next(steps)
        except StopIteration as end:
            result: T = end.value
            return result
