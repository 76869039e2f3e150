"""Grouping examples into batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

from knover.common.seeds import random_stream
from knover.config.data_options import BatchOptions

T = TypeVar("T")


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def batches(items: Iterable[T], options: BatchOptions, length: Callable[[T], int]) -> Iterator[list[T]]:
    """In order, and never empty. By tokens, a batch costs its size times its longest record, unless it is packed."""
    if not options.in_tokens:
        yield from chunks(items, options.batch_size)
        return
    batch: list[T] = []
    longest = total = 0
    for item in items:
        size = length(item)
        cost = total + size if options.sample_packing else (len(batch) + 1) * max(longest, size)
        if batch and cost > options.batch_size:
            yield batch
            batch, longest, total = [], 0, 0
        batch.append(item)
        longest, total = max(longest, size), total + size
    if batch:
        yield batch


def spread(items: Sequence[T], most: int) -> Sequence[T]:
    """At most so many, at even steps from the first to the last. 0 keeps all."""
    if not 0 < most < len(items):
        return items
    return [items[index * len(items) // most] for index in range(most)]


def sample(items: Sequence[T], most: int) -> Sequence[T]:
    """At most so many, in order: the same ones in every run, and a smaller sample is part of a larger one.

    Even steps would be biased in a file with a period, such as right and wrong replies in turn. 0 keeps all.
    """
    if not 0 < most < len(items):
        return items
    return [items[index] for index in sorted(random_stream(0, "sample").permutation(len(items))[:most])]
