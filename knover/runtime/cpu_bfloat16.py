"""Matrix products in bfloat16 on a CPU that has instructions for them, where they are about twice as fast.

Paddle has no such kernel, but it ships oneDNN, which does. Only a product's two factors are rounded: its sums, and
everything outside it, stay in float32.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from knover.runtime import device
from knover.runtime.cpu_kernels import CpuOp, as_array

FEWEST_ROWS = 64
"""With fewer, rounding the weights takes longer than the faster product saves."""

_is_on: ContextVar[bool] = ContextVar("bfloat16_products", default=False)


def is_supported() -> bool:
    return _library_path().exists() and "avx512_bf16" in device.cpu_info().split()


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


class Linear(CpuOp):
    """`hidden @ weight + bias`, or with `is_transposed`, `hidden @ weight.T + bias`."""

    @staticmethod
    def forward(ctx: Any, is_transposed: bool, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        ctx.is_transposed, ctx.has_bias = is_transposed, bias is not None
        ctx.needs_grad = [item is not None and not item.stop_gradient for item in (hidden, weight, bias)]
        rounded_hidden = _rounded(hidden)
        result = _product(rounded_hidden, _rounded(weight), transpose_second=is_transposed)
        if bias is not None:
            as_array(result)[...] += as_array(bias)
        if ctx.needs_grad[1]:
            ctx.save_for_backward(weight, paddle.from_dlpack(rounded_hidden))
        else:
            ctx.save_for_backward(weight)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        weight, *saved = ctx.saved_tensor()
        rounded_grad = _rounded(grad)
        hidden_grad = weight_grad = None
        if ctx.needs_grad[0]:
            hidden_grad = _product(rounded_grad, _rounded(weight), transpose_second=not ctx.is_transposed)
        if ctx.needs_grad[1]:
            hidden: Any = np.from_dlpack(saved[0].detach())
            factors = (rounded_grad, hidden) if ctx.is_transposed else (hidden, rounded_grad)
            weight_grad = _product(*factors, transpose_first=True)
        if not ctx.has_bias:
            return hidden_grad, weight_grad
        return hidden_grad, weight_grad, paddle.ones([len(grad)]) @ grad if ctx.needs_grad[2] else None


def _rounded(matrix: Tensor) -> NDArray[np.int16]:
    """The bits of the nearest bfloat16 values, in a type that both NumPy and Paddle can hold."""
    return as_array(matrix).astype(ml_dtypes.bfloat16, order="C").view(np.int16)


def _product(
    first: NDArray[np.int16], second: NDArray[np.int16], transpose_first: bool = False, transpose_second: bool = False
) -> Tensor:
    """[rows, inner] @ [inner, columns] -> [rows, columns] in float32, after any transposing."""
    rows, inner = first.T.shape if transpose_first else first.shape
    columns = len(second) if transpose_second else second.shape[1]
    result = paddle.empty([rows, columns], "float32")
    status = _library().dnnl_gemm_bf16bf16f32(
        *(b"T" if is_transposed else b"N" for is_transposed in (transpose_first, transpose_second)),
        *(rows, columns, inner),
        *(1.0, first.ctypes.data, first.shape[1], second.ctypes.data, second.shape[1]),
        *(0.0, result.data_ptr(), columns),
    )
    if status:
        raise RuntimeError(f"oneDNN's bfloat16 product failed with status {status}.")
    return result


def _library_path() -> Path:
    return Path(paddle.__file__).parent / "libs" / "libdnnl.so.3"


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(_library_path()))
    size, scale, matrix = ctypes.c_int64, ctypes.c_float, (ctypes.c_void_p, ctypes.c_int64)
    # As BLAS's gemm, in row-major order: transposes, sizes, alpha, A, B, beta, C. A matrix comes with its row length.
    library.dnnl_gemm_bf16bf16f32.argtypes = [
        *(ctypes.c_char, ctypes.c_char, size, size, size),
        *(scale, *matrix, *matrix, scale, *matrix),
    ]
    return library
