"""Tensors in safetensors files, where one tensor may be stored as pieces in several files.

A whole tensor's key is its name. A piece's key also gives its place in the tensor: `name[0:128,256:512]`.
"""

import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import safetensors

from knover.checkpoint.base import Array
from knover.checkpoint.manifest import FileEntry
from knover.common.errors import UserError
from knover.common.regions import Region, overlap, shape_of, slices, whole_region

_KEY_OF_A_PIECE = re.compile(r"(.+)\[(\d+:\d+(?:,\d+:\d+)*)\]")


class Values(Protocol):
    """An array, or something that becomes one only when it is written."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __array__(self) -> Array: ...


class Piece(NamedTuple):
    name: str
    region: Region
    tensor_shape: tuple[int, ...]

    @property
    def is_whole(self) -> bool:
        return shape_of(self.region) == self.tensor_shape

    @property
    def key(self) -> str:
        if self.is_whole:
            return self.name
        return f"{self.name}[{','.join(f'{axis.start}:{axis.stop}' for axis in self.region)}]"


def choose_writers(held_by_rank: Sequence[Iterable[Piece]]) -> dict[Piece, int]:
    """The rank that writes each piece: the lowest of those that hold it."""
    writers: dict[Piece, int] = {}
    for rank, held in enumerate(held_by_rank):
        for piece in held:
            writers.setdefault(piece, rank)
    unwritten = {piece.name: math.prod(piece.tensor_shape) for piece in writers}
    for piece in writers:
        unwritten[piece.name] -= math.prod(shape_of(piece.region))
    if wrong := [name for name, size in unwritten.items() if size]:
        raise ValueError(f"The ranks' pieces of {wrong[0]} overlap, or leave a gap.")
    return writers


def write_tensor_file(path: Path, tensors: Mapping[str, Values]) -> FileEntry:
    """Write a new float32 safetensors file, and flush it to disk.

    The bytes are those that the library writes. But it needs all the tensors in host memory at once, and the checksum
    would need them read back.
    """
    header, offset = {}, 0
    for key in sorted(tensors):
        end = offset + 4 * math.prod(tensors[key].shape)
        header[key] = {"dtype": "F32", "shape": list(tensors[key].shape), "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    start = len(text).to_bytes(8, "little") + text
    digest = hashlib.sha256(start)
    with path.open("xb") as file:
        file.write(start)
        for key in header:
            values = np.ascontiguousarray(tensors[key], "<f4").reshape(-1).data
            file.write(values)
            digest.update(values)
            del values  # before the next is fetched
        file.flush()
        os.fsync(file.fileno())
    return {"bytes": len(start) + offset, "sha256": digest.hexdigest()}


class _Stored(NamedTuple):
    file: Path
    key: str
    region: Region


class TensorFiles:
    """The tensors of some files. Only their headers are read at first. `damaged` makes the error from its reason."""

    def __init__(self, paths: Iterable[Path], damaged: Callable[[str], UserError]) -> None:
        self._damaged = damaged
        self._pieces: dict[str, list[_Stored]] = {}
        for path in paths:
            with self._open(path) as file:
                for key in file.keys():  # noqa: SIM118
                    name, region = self._parse(path, key, tuple(file.get_slice(key).get_shape()))
                    self._pieces.setdefault(name, []).append(_Stored(path, key, region))
        self.shapes = {name: self._tensor_shape(name) for name in sorted(self._pieces)}

    def read(self, name: str, region: Region | None = None) -> Array:
        """A tensor, or a part of it. Nothing outside that part is read."""
        wanted = whole_region(self.shapes[name]) if region is None else region
        needed = {
            stored: common for stored in self._pieces[name] if (common := overlap(stored.region, wanted)) is not None
        }
        if len(needed) == 1:
            return self._read(*needed.popitem())
        values = np.empty(shape_of(wanted), np.float32)
        for stored, common in needed.items():
            values[slices(common, within=wanted)] = self._read(stored, common)
        return values

    def _read(self, stored: _Stored, region: Region) -> Array:
        # Opened for each tensor, so that the file's pages do not stay mapped beside the model.
        with self._open(stored.file) as file:
            if region == stored.region:
                values: Array = file.get_tensor(stored.key)
            else:
                values = file.get_slice(stored.key)[slices(region, within=stored.region)]
        return values

    def _parse(self, path: Path, key: str, shape: tuple[int, ...]) -> tuple[str, Region]:
        match = _KEY_OF_A_PIECE.fullmatch(key)
        if not match:
            return key, whole_region(shape)
        region = tuple(range(*map(int, bounds.split(":"))) for bounds in match[2].split(","))
        if shape_of(region) != shape:
            raise self._damaged(f"{path.name} cannot be read")
        return match[1], region

    def _tensor_shape(self, name: str) -> tuple[int, ...]:
        regions = [stored.region for stored in self._pieces[name]]
        shape = tuple(max(axis.stop for axis in axes) for axes in zip(*regions, strict=False))
        if sum(math.prod(shape_of(region)) for region in regions) != math.prod(shape):
            raise self._damaged(f"the pieces of {name} do not fit together")
        return shape

    def _open(self, path: Path) -> Any:
        try:
            return safetensors.safe_open(path, "numpy")
        except (safetensors.SafetensorError, OSError):
            raise self._damaged(f"{path.name} cannot be read") from None
