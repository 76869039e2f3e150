"""Dividing the work of reading between ranks.

Batches depend on the lengths of all the rows in a pool, and wrong replies on their ids. So no rank can tell which rows
it needs before they are tokenized. Each tokenizes a share, and sends the others the result.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TypeVar

from knover.common.errors import UserError

T = TypeVar("T")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Sharing:
    rank: int
    num_ranks: int
    gather: Callable[[Any], list[Any]]
    """Returns every rank's value."""
    chunk_size: int = 8192
    """How many items are read ahead and divided at once."""

    def map(
        self, work: Callable[[T], Result], items: Iterator[T], after_each_chunk: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[T, Result]]:
        """Every item with its result, in order. All ranks must have the same items, and take as many results.

        A UserError, from `work` or from `items`, is raised on all ranks, where one process would raise it.
        """
        while True:
            chunk, error = _take(items, self.chunk_size)
            # Neighbours stay together, because they repeat each other's turns, which a builder remembers.
            start, stop = (len(chunk) * rank // self.num_ranks for rank in (self.rank, self.rank + 1))
            by_rank = self.gather((len(chunk), [_result_or_error(work, item) for item in chunk[start:stop]]))
            if any(size != len(chunk) for size, _ in by_rank):
                raise error or UserError(
                    "The ranks read different rows. Put the data and save_path where every machine sees them, "
                    "and do not change the data during the run."
                )
            after_each_chunk()
            for item, result in zip(chunk, chain.from_iterable(results for _, results in by_rank), strict=True):
                if isinstance(result, UserError):
                    raise result
                yield item, result
            if error:
                raise error
            if len(chunk) < self.chunk_size:
                return


def _take(items: Iterator[T], count: int) -> tuple[list[T], UserError | None]:
    taken = []
    try:
        for item in islice(items, count):
            taken.append(item)
    except UserError as error:
        return taken, error
    return taken, None


def _result_or_error(work: Callable[[T], Result], item: T) -> Result | UserError:
    try:
        return work(item)
    except UserError as error:
        return error
