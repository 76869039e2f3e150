"""Long work as a generator, so that the server can turn to other requests between its steps."""

from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")

Steps = Generator[float, None, T]
"""Does a bounded piece of work, such as one forward pass, yields its size in tokens, and so on. Returns the result."""


def run_to_end(steps: Steps[T]) -> T:
    while True:
        try:
            next(steps)
        except StopIteration as end:
            result: T = end.value
            return result
