"""BLAS's matrix product on NumPy arrays. Unlike Paddle's and NumPy's, it can scale its result and add it in place."""

import ctypes
import math
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from knover.runtime import cpu_libraries
from knover.runtime.tensors import Floats

_ROW_MAJOR, _AS_STORED, _TRANSPOSED = 101, 111, 112
_FLOAT_BYTES, _ALIGNMENT = 4, 64

_Ints = tuple[int, ...]


def empty(*shape: int) -> Floats:
    """An array that starts on a cache line, as a tensor does. MKL's last bits may depend on the alignment."""
    size = math.prod(shape)
    memory = np.empty(size + _ALIGNMENT // _FLOAT_BYTES, np.float32)
    start = -memory.ctypes.data % _ALIGNMENT // _FLOAT_BYTES
    return memory[start : start + size].reshape(shape)


def matmul(first: Floats, second: Floats, out: Floats, scale: float = 1.0, adds: bool = False) -> Floats:
    """`out = scale * first @ second`, or with `adds`, `out += ...`. Leading axes broadcast to those of `out`.

    The arrays may be views, as long as each matrix has contiguous rows or, for a factor, contiguous columns.
    """
    if not (cpu_libraries.has(cpu_libraries.MKL) and first.size and second.size):
        product = np.float32(scale) * (first @ second)
        out[...] = out + product if adds else product
        return out
    if not first.dtype == second.dtype == out.dtype == np.float32:
        raise TypeError(f"Expected float32, but got {first.dtype}, {second.dtype} and {out.dtype}.")

    plan = _plan(first.shape, first.strides, second.shape, second.strides, out.shape, out.strides)
    a, b, c = first.ctypes.data, second.ctypes.data, out.ctypes.data
    lda, ldb, ldc = plan.leading_sizes
    if out.ndim == 2:
        _library().cblas_sgemm(_ROW_MAJOR, *plan.transposes, *plan.sizes, scale, a, lda, b, ldb, adds, c, ldc)
        return out
    addresses = plan.offsets + np.array([[a], [b], [c]])  # [3, matrices]
    a = addresses.ctypes.data
    b, c = a + addresses.strides[0], a + 2 * addresses.strides[0]
    # One group of products that are alike. MKL takes each of its settings as an array, with an entry for each group.
    *form, lda, ldb, ldc, count = plan.as_arrays
    alpha, beta = ctypes.c_float(scale), ctypes.c_float(adds)
    _library().cblas_sgemm_batch(_ROW_MAJOR, *form, alpha, a, lda, b, ldb, beta, c, ldc, 1, count)
    return out


class _Plan(NamedTuple):
    transposes: _Ints
    sizes: _Ints
    leading_sizes: _Ints
    offsets: NDArray[np.int64]
    """[3, matrices]: the bytes from the start of each array to each of its matrices."""
    as_arrays: list[Any]
    """The first three fields and the number of matrices, for the batched call."""


@lru_cache(1024)
def _plan(a_shape: _Ints, a_strides: _Ints, b_shape: _Ints, b_strides: _Ints, shape: _Ints, strides: _Ints) -> _Plan:
    *batch, rows, columns = shape
    inner = a_shape[-1]
    operands = [(a_shape, a_strides), (b_shape, b_strides), (shape, strides)]
    (a_order, lda), (b_order, ldb), (order, ldc) = (_storage(*operand) for operand in operands)
    if a_shape[-2] != rows or b_shape[-2:] != (inner, columns) or order != _AS_STORED:
        raise ValueError(f"Cannot multiply {a_shape} by {b_shape} into {shape} with strides {strides}.")
    offsets = np.stack([np.broadcast_to(_offsets(*operand), batch).ravel() for operand in operands])
    settings = (a_order, b_order), (rows, columns, inner), (lda, ldb, ldc)
    as_arrays = [ctypes.c_int(number) for numbers in (*settings, [math.prod(batch)]) for number in numbers]
    return _Plan(*settings, offsets, as_arrays)


def _storage(shape: _Ints, strides: _Ints) -> tuple[int, int]:
    """Whether a matrix is stored transposed, and the floats from one stored row to the next."""
    (rows, columns), (row_stride, column_stride) = shape[-2:], strides[-2:]
    if (columns == 1 or column_stride == _FLOAT_BYTES) and (rows == 1 or row_stride >= columns * _FLOAT_BYTES):
        return _AS_STORED, max(row_stride // _FLOAT_BYTES, columns)
    if (rows == 1 or row_stride == _FLOAT_BYTES) and column_stride >= rows * _FLOAT_BYTES:
        return _TRANSPOSED, column_stride // _FLOAT_BYTES
    raise ValueError(f"A matrix of shape {shape} with strides {strides} has neither contiguous rows nor columns.")


def _offsets(shape: _Ints, strides: _Ints) -> NDArray[np.int64]:
    offsets = np.zeros((), np.int64)
    for size, stride in zip(shape[:-2], strides[:-2], strict=True):
        offsets = offsets[..., None] + np.arange(size) * stride
    return offsets


@cache
def _library() -> ctypes.CDLL:
    library = cpu_libraries.load(cpu_libraries.MKL)
    number, factor, address = ctypes.c_int, ctypes.c_float, ctypes.c_void_p
    # The layout; two transposes and three sizes; alpha, A, B, beta and C. A matrix comes with its leading size.
    matrix = address, number
    library.cblas_sgemm.argtypes = [number, *[number] * 5, factor, *matrix, *matrix, factor, *matrix]
    numbers, factors = ctypes.POINTER(number), ctypes.POINTER(factor)
    matrices = address, numbers
    in_groups: list[Any] = [number, *[numbers] * 5, factors, *matrices, *matrices, factors, *matrices]
    library.cblas_sgemm_batch.argtypes = [*in_groups, number, numbers]  # the number of groups, and their sizes
    return library
