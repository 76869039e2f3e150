"""Checksums of data files, to tell whether they have changed."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from knover.data.selection import selection_of

_WHOLE_FILES = "whole:"
_FIRST_BYTES = 1 << 16


class Stamp(NamedTuple):
    """What the file system says of a file. While it stays the same, so do the contents."""

    size: int
    inode: int
    modified: int
    changed: int

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        status = path.stat()
        return cls(status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


def file_digest(path: Path) -> bytes:
    return _file_digest(str(path), Stamp.of(path))


@lru_cache(1 << 16)
def _file_digest(path: str, _: Stamp) -> bytes:
    digest = hashlib.sha256()  # hashlib.file_digest needs Python 3.11
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.digest()


def contents_digest(paths: Sequence[Path]) -> str:
    """Of every byte of the files, and of the split and the slice that are read of them."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(file_digest(path) + selection_of(path).suffix.encode())
    return _WHOLE_FILES + digest.hexdigest()


def upgrade_digest(stored: str, paths: Sequence[Path]) -> str:
    """Older checkpoints hold a digest of each file's size and first 64 KB. If that fits, return the current kind."""
    if stored.startswith(_WHOLE_FILES):
        return stored
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(b"%d:%b" % (path.stat().st_size, file.read(_FIRST_BYTES)))
    return contents_digest(paths) if digest.hexdigest() == stored else stored
