"""Sharing NumPy work among the threads that MKL multiplies with.

Those threads spin for a while after each product. A pool of our own would have to fight them for the cores.
"""

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from knover.runtime import cpu_libraries, device

_Item = TypeVar("_Item")
_ThreadMain = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

VALUES_IN_A_BLOCK = 2**17
"""Few enough to stay in a core's cache from one NumPy call to the next."""

_MOST_THREADS_FOR_BLOCKS = 8
"""A call on a block is so short that more threads would mostly wait for the interpreter's lock."""


def for_each(work: Callable[[_Item], object], items: Sequence[_Item], most_threads: int | None = None) -> None:
    """Call `work` on each item, in any order and on any thread. It must not call Paddle."""
    remaining = iter(items)
    errors: list[BaseException] = []

    def take_items(_: object = None) -> None:
        try:
            with np.errstate(all="ignore"):  # a run that diverges is caught by its loss
                for item in remaining:
                    work(item)
        except BaseException as error:  # it cannot pass through OpenMP
            errors.append(error)

    threads = min(device.threads(), len(items), most_threads or len(items))
    if threads <= 1:
        take_items()
    elif cpu_libraries.has(cpu_libraries.OPENMP):
        _openmp().GOMP_parallel(_ThreadMain(take_items), None, threads, 0)
    else:
        with _numpys_blas().limit(limits=1):
            list(_thread_pool().map(take_items, range(threads)))
    if errors:
        raise errors[0]


def for_row_blocks(work: Callable[[slice], object], like: NDArray[Any]) -> None:
    """Call `work` on slices that divide the first axis of an array."""
    rows = len(like)
    step = max(VALUES_IN_A_BLOCK * rows // max(like.size, 1), 1)
    for_each(work, [slice(start, min(start + step, rows)) for start in range(0, rows, step)], _MOST_THREADS_FOR_BLOCKS)


@cache
def _openmp() -> ctypes.CDLL:
    return cpu_libraries.load(cpu_libraries.OPENMP)


@cache
def _thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(device.threads(), thread_name_prefix="kernels")


@cache
def _numpys_blas() -> Any:
    return ThreadpoolController().select(internal_api="openblas")
