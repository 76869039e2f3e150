"""Block-wise quantisation of a weight matrix to 8 or 4 bits, in NumPy.

The matrix is read output by output and cut into blocks of 64 weights. Each block is divided by its largest magnitude.
`int8` rounds the result to 255 even steps. `nf4` rounds it to the 16 NormalFloat values of the QLoRA paper, with the
same blocks as bitsandbytes, so an adapter that was trained here finds the same base there.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

BLOCK_SIZE = 64
BITS = {"int8": 8, "nf4": 4}

NF4_VALUES = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)
NF4_PAIRS = np.stack([np.repeat(NF4_VALUES, 16), np.tile(NF4_VALUES, 16)], axis=1)
"""[256, 2]: the two values that a byte stands for. The first is in its high half."""
_NF4_MIDPOINTS = (NF4_VALUES[:-1] + NF4_VALUES[1:]) / 2


class Blocks(NamedTuple):
    codes: NDArray[Any]
    """int8 [blocks, 64], or for nf4, uint8 [blocks, 32]."""
    scales: NDArray[np.float32]
    """[blocks, 1]"""


def is_quantizable(name: str, shape: Sequence[int]) -> bool:
    """The matrices of the layers' linear maps. The token table and the output layer would lose too much."""
    return name.startswith("transformer.layers.") and name.endswith(".weight") and len(shape) == 2


def count_blocks(num_weights: int) -> int:
    return (num_weights + BLOCK_SIZE - 1) // BLOCK_SIZE


def quantized_bytes(num_weights: int, scheme: str) -> int:
    """The codes, and a float32 scale for each block."""
    return count_blocks(num_weights) * (BLOCK_SIZE * BITS[scheme] // 8 + 4)


def quantize(matrix: NDArray[np.float32], scheme: str) -> Blocks:
    """`matrix` is [inputs, outputs]."""
    parts = []
    # 64 outputs always fill whole blocks, and so few stay in the processor's cache.
    for start in range(0, matrix.shape[1], BLOCK_SIZE):
        weights = matrix[:, start : start + BLOCK_SIZE].T.ravel()
        blocks = np.pad(weights, (0, -weights.size % BLOCK_SIZE)).reshape(-1, BLOCK_SIZE)
        largest = np.maximum(np.abs(blocks).max(axis=1, keepdims=True), np.finfo(np.float32).tiny)
        blocks /= largest
        if scheme == "int8":
            parts.append(Blocks(np.rint(blocks * 127).astype(np.int8), largest / np.float32(127)))
        else:
            parts.append(Blocks(_nf4_codes(blocks), largest))
    return Blocks(np.concatenate([part.codes for part in parts]), np.concatenate([part.scales for part in parts]))


def _nf4_codes(blocks: NDArray[np.float32]) -> NDArray[np.uint8]:
    nearest = np.zeros(blocks.shape, np.uint8)
    for midpoint in _NF4_MIDPOINTS:  # several times faster than np.searchsorted
        nearest += (blocks > midpoint).view(np.uint8)
    packed: NDArray[np.uint8] = nearest[:, 0::2] * np.uint8(16) + nearest[:, 1::2]
    return packed


def dequantize(blocks: Blocks, scheme: str) -> NDArray[np.float32]:
    """[blocks, 64]"""
    values: NDArray[np.float32]
    if scheme == "int8":
        values = blocks.codes.astype(np.float32)
    else:
        # Both floats of a pair move as one 8-byte item. Every byte is in range, so `wrap` only spares the check.
        values = np.take(NF4_PAIRS.view(np.uint64).ravel(), blocks.codes, mode="wrap").view(np.float32)
    values *= blocks.scales
    return values


def rounded(matrix: NDArray[np.float32], scheme: str) -> NDArray[np.float32]:
    """The [inputs, outputs] matrix that a quantised layer really multiplies with."""
    inputs, outputs = matrix.shape
    values = dequantize(quantize(matrix, scheme), scheme).ravel()
    return np.ascontiguousarray(values[: matrix.size].reshape(outputs, inputs).T)
