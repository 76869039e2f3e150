"""Preparing the next items while the caller works on this one."""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
Prepared = TypeVar("Prepared")


def prefetched(items: Iterator[T]) -> Generator[T, None, None]:
    """One item ahead, in a thread. An error is raised where its item would have come. No item may be None."""
    with ThreadPoolExecutor(1, "prefetch") as thread:
        upcoming = thread.submit(next, items, None)
        while (item := upcoming.result()) is not None:
            upcoming = thread.submit(next, items, None)
            yield item


def prepared_ahead(items: Iterator[T], prepare: Callable[[T], Prepared]) -> Generator[Prepared, None, None]:
    """Like `prefetched(map(prepare, items))`, for items that must be fetched in the caller's thread."""
    with ThreadPoolExecutor(1, "prefetch") as thread:

        def start_the_next() -> Future[Prepared] | None:
            try:
                item = next(items, None)
            except Exception as error:
                failed: Future[Prepared] = Future()
                failed.set_exception(error)
                return failed
            return None if item is None else thread.submit(prepare, item)

        upcoming = start_the_next()
        while upcoming:
            prepared = upcoming.result()
            upcoming = start_the_next()
            yield prepared
