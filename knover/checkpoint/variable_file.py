"""Paddle's static-graph format for one tensor. docs/formats.md describes the bytes."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knover.checkpoint.base import Array
from knover.common.errors import UserError

_BFLOAT16 = "<u2"
_FLOAT32 = 5
_DTYPES = {4: "<f2", _FLOAT32: "<f4", 6: "<f8", 22: _BFLOAT16}
_DTYPE_TAG, _DIMENSION_TAG = 0x08, 0x10
_HEADER = struct.Struct("<IQIi")


@dataclass(frozen=True)
class VariableFile:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int

    @classmethod
    def open(cls, path: Path) -> "VariableFile":
        try:
            with path.open("rb") as file:
                version, levels, tensor_version, length = _HEADER.unpack(file.read(_HEADER.size))
                if version or levels or tensor_version or not 0 < length < 256:
                    raise ValueError
                numbers = list(_varints(file.read(length)))
            fields = list(zip(numbers[::2], numbers[1::2], strict=True))
            dtype = _DTYPES[dict(fields)[_DTYPE_TAG]]
        except (OSError, struct.error, ValueError, KeyError):
            raise UserError(f"{path} is not a Paddle variable of floating-point numbers. Copy it again.") from None
        shape = tuple(value for tag, value in fields if tag == _DIMENSION_TAG)
        variable = cls(path, dtype, shape, offset=_HEADER.size + length)
        expected = variable.offset + math.prod(variable.shape) * np.dtype(dtype).itemsize
        if path.stat().st_size != expected:
            raise UserError(f"{path} is damaged: {path.stat().st_size:,} bytes instead of {expected:,}. Copy it again.")
        return variable

    def read(self) -> Array:
        return as_float32(np.fromfile(self.path, self.dtype, offset=self.offset).reshape(self.shape))


def as_float32(values: NDArray[Any]) -> Array:
    """Paddle stores bfloat16 as uint16, which is the upper half of a float32."""
    if values.dtype == _BFLOAT16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32, copy=False)


def _varints(data: bytes) -> Iterator[int]:
    """Protobuf's integers: 7 bits in each byte, lowest first, and a high bit on all but the last byte."""
    value = shift = 0
    for byte in data:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            yield value
            value = shift = 0


def write_variable(path: Path, values: Array) -> None:
    descriptor = bytearray([_DTYPE_TAG, _FLOAT32])
    for size in values.shape:
        descriptor.append(_DIMENSION_TAG)
        while size >= 0x80:
            descriptor.append(size & 0x7F | 0x80)
            size >>= 7
        descriptor.append(size)
    path.write_bytes(_HEADER.pack(0, 0, 0, len(descriptor)) + descriptor + values.astype("<f4").tobytes())
