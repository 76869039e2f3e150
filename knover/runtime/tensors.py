"""Conversions between NumPy and Paddle."""

from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

Floats = NDArray[np.float32]


def tensor(array: NDArray[Any]) -> Tensor:
    """A copy of an array, on the current device."""
    return paddle.to_tensor(np.ascontiguousarray(array))


def take(source: Tensor, rows: NDArray[np.int64]) -> Tensor:
    """`source[rows]`"""
    return paddle.gather(source, tensor(rows))


def to_floats(source: Tensor) -> Floats:
    """A float32 copy on the host."""
    array: Floats = source.astype("float32").numpy()
    return array
