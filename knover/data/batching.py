"""Grouping examples into batches."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from knover.config.data_options import BatchOptions

T = TypeVar("T")


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def batches(items: Iterable[T], options: BatchOptions, length: Callable[[T], int]) -> Iterator[list[T]]:
    """In order. By tokens, a batch costs its size times its longest record, and has at least one."""
    if not options.in_tokens:
        yield from chunks(items, options.batch_size)
        return
    batch: list[T] = []
    longest = 0
    for item in items:
        if batch and (len(batch) + 1) * max(longest, length(item)) > options.batch_size:
            yield batch
            batch, longest = [], 0
        batch.append(item)
        longest = max(longest, length(item))
    if batch:
        yield batch
