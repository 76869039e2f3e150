"""Matrix products in bfloat16 on a CPU that has instructions for them, where they are about twice as fast.

Paddle has no such kernel, but it ships oneDNN, which does. Only a product's two factors are rounded: its sums, and
everything outside it, stay in float32.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from knover.runtime import cpu_libraries, device, onednn
from knover.runtime.cpu_kernels import as_array
from knover.runtime.tensors import Floats

FEWEST_ROWS = 64
"""With fewer, rounding the weights takes longer than the faster product saves."""

_is_on: ContextVar[bool] = ContextVar("bfloat16_products", default=False)


def is_supported() -> bool:
    return onednn.is_available() and "avx512_bf16" in device.cpu_info().split()


def applies_to(hidden: Tensor) -> bool:
    return _is_on.get() and hidden.ndim == 2 and len(hidden) >= FEWEST_ROWS


@contextmanager
def enabled() -> Iterator[None]:
    """Inside, linear layers multiply in bfloat16."""
    _library().omp_set_num_threads(device.threads())  # OpenMP keeps this for each calling thread
    token = _is_on.set(True)
    try:
        yield
    finally:
        _is_on.reset(token)


def rounded(matrix: Tensor) -> Tensor:
    """The bits of the nearest bfloat16 values as int16, a type that both NumPy and Paddle can hold."""
    bits = np.empty(matrix.shape, np.int16)
    onednn.round_to_bfloat16(as_array(matrix), bits)
    return paddle.from_dlpack(bits)


def matmul(first: NDArray[np.int16], second: NDArray[np.int16], out: Floats, adds: bool) -> None:
    """`out = first @ second`, or with `adds`, `out += ...`. A factor is contiguous, or the transpose of one that is."""
    (first_order, *first_storage), (second_order, *second_storage) = _storage(first), _storage(second)
    rows, columns = out.shape
    status = _library().dnnl_gemm_bf16bf16f32(
        *(first_order, second_order, rows, columns, len(second)),
        *(1.0, *first_storage, *second_storage, adds, out.ctypes.data, columns),
    )
    if status:
        raise RuntimeError(f"oneDNN's bfloat16 product failed with status {status}.")


def _storage(matrix: NDArray[np.int16]) -> tuple[bytes, int, int]:
    """Whether it is transposed, its address, and the length of a stored row."""
    if matrix.flags.c_contiguous:
        return b"N", matrix.ctypes.data, matrix.shape[1]
    return b"T", matrix.ctypes.data, matrix.shape[0]


@cache
def _library() -> ctypes.CDLL:
    library = cpu_libraries.load(cpu_libraries.ONEDNN)
    size, scale, matrix = ctypes.c_int64, ctypes.c_float, (ctypes.c_void_p, ctypes.c_int64)
    # As BLAS's gemm, in row-major order: transposes, sizes, alpha, A, B, beta, C. A matrix comes with its row length.
    library.dnnl_gemm_bf16bf16f32.argtypes = [
        *(ctypes.c_char, ctypes.c_char, size, size, size),
        *(scale, *matrix, *matrix, scale, *matrix),
    ]
    return library
