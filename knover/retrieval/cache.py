"""The cache behind an index: values by the digest of what they were made from, in one SQLite file.

SQLite makes each write atomic, and lets several jobs share the file. A checksum guards each value.
"""

import hashlib
import logging
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from knover.common.paths import cache_folder
from knover.data.batching import chunks

logger = logging.getLogger(__name__)

T = TypeVar("T")

FORMAT_VERSION = 1
"""Part of the file's name. Raise it when the same documents give other passages, terms or stored values."""
MAX_BYTES = 10 * 2**30
_KEYS_PER_QUERY = 900
_LOCK_SECONDS = 120


def key_of(*parts: object) -> bytes:
    return hashlib.blake2b(repr(parts).encode(errors="backslashreplace"), digest_size=16).digest()


def default_path() -> Path:
    return cache_folder() / "documents" / f"index-{FORMAT_VERSION}.sqlite"


class IndexCache:
    """No fault of the cache stops a job. What it cannot give is computed again."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path or default_path()
        self._connection: sqlite3.Connection | None = None
        self._is_usable = True
        self._was_replaced = False

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """The values that it has, of these keys."""

        def read(connection: sqlite3.Connection) -> dict[bytes, bytes]:
            values, damaged = {}, 0
            for some in chunks(keys, _KEYS_PER_QUERY):
                query = f"SELECT key, checksum, value FROM entries WHERE key IN ({','.join('?' * len(some))})"
                for key, checksum, value in connection.execute(query, some):
                    if isinstance(value, bytes) and isinstance(key, bytes) and _checksum(key, value) == checksum:
                        values[key] = value
                    else:
                        damaged += 1
            if damaged:
                logger.warning(f"{self.path} has damaged parts, which are built again.")
            return values

        return self._attempt(read) or {}

    def put(self, items: Iterable[tuple[bytes, bytes]]) -> None:
        """Store all of these keys and values, or none."""
        rows = [(key, _checksum(key, value), value) for key, value in items]

        def write(connection: sqlite3.Connection) -> None:
            with connection:
                connection.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?)", rows)

        if rows:
            self._attempt(write)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _attempt(self, work: Callable[[sqlite3.Connection], T]) -> T | None:
        if not self._is_usable:
            return None
        try:
            self._connection = self._connection or self._open()
            return work(self._connection)
        except (sqlite3.Error, OSError, UnicodeError) as error:
            self.close()
            if _is_damage(error) and not self._was_replaced:
                self._was_replaced = True
                logger.warning(f"{self.path} is damaged ({error}), and is built again.")
                self.path.unlink(missing_ok=True)
                return self._attempt(work)
            self._is_usable = False
            logger.warning(
                f"The index cannot be cached in {self.path} ({error}), so the next job builds it again. "
                "Set KNOVER_CACHE to a folder with room."
            )
            return None

    def _open(self) -> sqlite3.Connection:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch(mode=0o600)  # it holds the documents' text
        self._connection = connection = sqlite3.connect(self.path, timeout=_LOCK_SECONDS)
        connection.execute("CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, checksum INTEGER, value BLOB)")
        pages, free_pages, page_size = (
            connection.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
        )
        if (pages - free_pages) * page_size > MAX_BYTES:
            with connection:  # the older half
                connection.execute("DELETE FROM entries WHERE rowid <= (SELECT avg(rowid) FROM entries)")
        return connection


def _checksum(key: bytes, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(key))


def _is_damage(error: Exception) -> bool:
    """Otherwise the file is sound, but the disk is full, read-only or locked."""
    if isinstance(error, sqlite3.OperationalError):
        return any(words in str(error) for words in ("no such", "column", "file format", "decode"))
    return isinstance(error, sqlite3.DatabaseError | UnicodeError)
