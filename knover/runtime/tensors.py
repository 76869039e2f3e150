"""Conversions between NumPy and Paddle. Importing this does not load Paddle."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from paddle import Tensor

Floats = NDArray[np.float32]


def tensor(array: NDArray[Any]) -> Tensor:
    """A copy of an array, on the current device."""
    import paddle

    return paddle.to_tensor(np.ascontiguousarray(array))


def take(source: Tensor, rows: NDArray[np.int64]) -> Tensor:
    """`source[rows]`"""
    import paddle

    return paddle.gather(source, tensor(rows))


def to_floats(source: Tensor) -> Floats:
    """A float32 copy on the host."""
    array: Floats = source.astype("float32").numpy()
    return array


def alias(source: Tensor) -> Tensor:
    """A second tensor with the same values, and its own node in the autograd graph. `reshape` would return `source`."""
    return source.contiguous().view(source.shape)


def requiring_grad(source: Tensor) -> Tensor:
    """The same values, for which the backward pass computes a gradient even if no trained weight came before them."""
    if source.stop_gradient:
        source = source.detach()
        source.stop_gradient = False
    return source
