"""Weights in 8 or 4 bits, with a scale for each block of a column.

A product rounds its activations to 8 bits in the same blocks. So an outlier harms only its own block, and a token's
result does not depend on its batch.
"""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from knover.runtime.tensors import Floats

DROPPED_SCALE_BITS = 19
"""A scale keeps 4 of float32's 23 fraction bits, so that 16 bits hold it together with a zero point."""
_SMALLEST_SCALE = 1e-30
_SMALLEST_BLOCK, _LARGEST_BLOCK = 32, 128
_INPUTS_AT_ONCE, _OUTPUTS_AT_ONCE = 128, 512  # small enough for the CPU's cache
_SCALE_FACTORS = (1.04, 1.0, 0.96, 0.92, 0.88)
"""With 4 bits, a finer step that clips a block's extremes often gives less error than one that spans them."""


class Quantized(NamedTuple):
    """A weight is (value - zero point) * scale."""

    values: NDArray[np.uint8]
    """[outputs, blocks, block size], with one value in each byte."""
    scales: Floats
    """[outputs, blocks]"""
    zero_points: NDArray[np.uint8]
    """[outputs, blocks]. With more than 4 bits, all are the middle value."""


def quantize(matrix: Floats, bits: int) -> Quantized:
    """Quantise [inputs, outputs]. The last block is padded with zeros."""
    inputs, outputs = matrix.shape
    size = _SMALLEST_BLOCK
    if bits > 4:
        size = max(math.gcd(inputs, _LARGEST_BLOCK), size)  # the largest block that needs no padding, if any does
    shape = outputs, math.ceil(inputs / size)
    result = Quantized(np.empty((*shape, size), np.uint8), np.empty(shape, np.float32), np.empty(shape, np.uint8))
    for column, row in product(range(0, outputs, _OUTPUTS_AT_ONCE), range(0, inputs, _INPUTS_AT_ONCE)):
        columns = slice(column, column + _OUTPUTS_AT_ONCE)
        part = np.ascontiguousarray(matrix[row : row + _INPUTS_AT_ONCE, columns])
        if len(part) % size:
            part = np.pad(part, ((0, -len(part) % size), (0, 0)))
        blocks = part.reshape(-1, size, part.shape[1])  # [blocks, size, columns]
        scales, zero_points = _least_error_grid(blocks) if bits == 4 else _symmetric_grid(blocks, bits)
        values = np.clip(np.rint(blocks / scales) + zero_points, 0, 2**bits - 1)

        place = columns, slice(row // size, row // size + len(blocks))
        result.values[place] = values.astype(np.uint8).transpose(2, 0, 1)
        result.scales[place] = scales[:, 0].T
        result.zero_points[place] = zero_points[:, 0].T
    return result


def in_nibbles(values: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Neighbours along the last axis share a byte, with the first in its low half."""
    if values.shape[-1] % 2:
        values = np.concatenate([values, np.zeros_like(values[..., :1])], axis=-1)
    return values[..., 0::2] | (values[..., 1::2] << np.uint8(4))


def _symmetric_grid(blocks: Floats, bits: int) -> tuple[Floats, Floats]:
    """The scales and zero points, as [blocks, 1, columns]."""
    middle = 2 ** (bits - 1)
    scales = _rounded_up(np.abs(blocks).max(axis=1, keepdims=True) / (middle - 1))
    return scales, np.full_like(scales, middle)


def _least_error_grid(blocks: Floats) -> tuple[Floats, Floats]:
    """For 4 bits: of a few scales, each with the zero point that centres the block, the one with the least error."""
    lowest = np.minimum(blocks.min(axis=1, keepdims=True), 0)
    highest = np.maximum(blocks.max(axis=1, keepdims=True), 0)
    factors = np.array(_SCALE_FACTORS, np.float32)[:, None]
    scales = _rounded_up((highest - lowest) / 15 * factors)  # [blocks, factors, columns]
    zero_points = np.clip(np.rint(7.5 - (highest + lowest) / 2 / scales), 0, 15)
    errors = np.empty_like(scales)
    for index in range(len(factors)):
        scale, zero_point = scales[:, index, None], zero_points[:, index, None]
        steps = blocks / scale + zero_point
        steps -= np.clip(np.rint(steps), 0, 15)
        errors[:, index] = np.sqrt(np.einsum("bsc,bsc->bc", steps, steps)) * scale[:, 0]
    best = errors.argmin(axis=1, keepdims=True)
    return np.take_along_axis(scales, best, axis=1), np.take_along_axis(zero_points, best, axis=1)


def _rounded_up(scales: Floats) -> Floats:
    dropped = np.uint32(2**DROPPED_SCALE_BITS - 1)
    rounded: Floats = ((np.maximum(scales, _SMALLEST_SCALE).view(np.uint32) + dropped) & ~dropped).view(np.float32)
    return rounded
