"""A matrix in the order in which linear.c reads it, so that the file is mapped and used in place.

The columns are cut into panels that are two vectors wide, and each panel is one run of bytes. A word is the four bytes
that one lane of a vector holds.

- float32: a panel is [inputs, columns].
- 8 bits: for each block, a 16-bit header for each column, and then [block size / 4, columns] words of four inputs.
- 4 bits: the same, but the panel's first vector is in the low halves of the bytes, and its second in the high halves.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from knover.backends.compiled.library import InstructionSet
from knover.backends.quantization import DROPPED_SCALE_BITS, quantize
from knover.runtime.tensors import Floats

_FLOAT_BLOCK = 32


class Packed(NamedTuple):
    panels: NDArray[np.uint8]
    """[panels, bytes]"""
    attributes: dict[str, int]
    """What an operator needs to know to read them."""


def pack(matrix: Floats, bits: int, instructions: InstructionSet, is_gated: bool) -> Packed:
    """[inputs, outputs]. If `is_gated`, its first half of the columns are the gates of its second half."""
    inputs, lanes = len(matrix), instructions.lanes
    attributes = {
        "num_inputs": inputs,
        "num_outputs": matrix.shape[1] // (1 + is_gated),
        "bits": bits,
        "is_gated": int(is_gated),
    }
    if bits == 32:
        columns = in_panels(matrix.T, lanes, is_gated)  # [panels, 2 * lanes, inputs]
        panels = np.zeros((len(columns), inputs + -inputs % _FLOAT_BLOCK, 2 * lanes), np.float32)
        panels[:, :inputs] = columns.transpose(0, 2, 1)
        return Packed(_as_bytes(panels, 1), attributes | {"block_size": _FLOAT_BLOCK})

    values, scales, zero_points = (in_panels(part, lanes, is_gated) for part in quantize(matrix, bits))
    headers = (scales.view(np.uint32) >> DROPPED_SCALE_BITS << 4).astype(np.uint16)  # [panels, 2 * lanes, blocks]
    if bits == 4:
        headers |= zero_points
        values = values[:, :lanes] | (values[:, lanes:] << 4)
    words = values.view(np.uint32).transpose(0, 2, 3, 1)  # [panels, blocks, block size / 4, columns]
    blocks = np.concatenate([_as_bytes(headers.transpose(0, 2, 1), 2), _as_bytes(words, 2)], axis=2)
    return Packed(_as_bytes(blocks, 1), attributes | {"block_size": values.shape[3]})


def in_panels(columns: NDArray[Any], lanes: int, is_gated: bool) -> NDArray[Any]:
    """[outputs, ...] -> [panels, 2 * lanes, ...], padded with zeros. A gate shares a panel with the column it gates."""
    if not is_gated:
        return _in_groups(columns, 2 * lanes)
    return np.concatenate([_in_groups(half, lanes) for half in np.split(columns, 2)], axis=1)


def _in_groups(columns: NDArray[Any], size: int) -> NDArray[Any]:
    if missing := -len(columns) % size:
        columns = np.concatenate([columns, np.zeros((missing, *columns.shape[1:]), columns.dtype)])
    return columns.reshape(-1, size, *columns.shape[1:])


def _as_bytes(values: NDArray[Any], kept_axes: int) -> NDArray[np.uint8]:
    return np.ascontiguousarray(values).reshape(*values.shape[:kept_axes], -1).view(np.uint8)
