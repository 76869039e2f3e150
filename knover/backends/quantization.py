"""int8 weights, in the layout of ONNX Runtime's MatMulNBits."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from knover.runtime.tensors import Floats

_ZERO_POINT = 128
_COLUMNS_AT_ONCE = 1024


class Quantized(NamedTuple):
    values: NDArray[np.uint8]
    """[outputs, blocks, block size]"""
    scales: Floats
    """[outputs, blocks]"""


def quantize(matrix: Floats) -> Quantized:
    """Quantise [inputs, outputs] symmetrically, with a scale for each block of a column.

    ONNX Runtime quantises activations in the same blocks. So an outlier harms only its own block, and a token's result
    does not depend on its batch.
    """
    inputs, outputs = matrix.shape
    size = max(math.gcd(inputs, 128), 32)  # the largest block that needs no padding, if any does
    blocks = math.ceil(inputs / size)
    result = Quantized(np.empty((outputs, blocks, size), np.uint8), np.empty((outputs, blocks), np.float32))
    for start in range(0, outputs, _COLUMNS_AT_ONCE):
        part = slice(start, start + _COLUMNS_AT_ONCE)
        columns = np.pad(matrix[:, part].T, ((0, 0), (0, -inputs % size))).reshape(-1, blocks, size)
        scales = np.maximum(np.abs(columns).max(axis=2) / 127, np.finfo(np.float32).tiny)
        result.values[part] = np.rint(columns / scales[:, :, None]) + _ZERO_POINT
        result.scales[part] = scales
    return result
