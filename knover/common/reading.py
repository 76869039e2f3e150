"""Reading text files as people save them: gzip, a byte order mark, UTF-16, any line ending."""

import codecs
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

from knover.common.encodings import is_plainly_utf8, likely_encoding
from knover.common.errors import UserError

MAX_LINE_LENGTH = 4_000_000
MAX_JSON_LENGTH = 16_000_000

_SAMPLE_BYTES = 1 << 16
_GZIP_MAGIC = b"\x1f\x8b"
_ZIP_MAGIC = b"PK\x03\x04"
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# What "surrogateescape" makes of bytes that are not UTF-8, and the NULs of unmarked UTF-16.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_END_OF_FILE_MARK = "\x1a"


class TextFile:
    """Iterates over numbered lines without their endings. Only LF, CRLF and CR end a line."""

    may_be_joined = True
    """Files joined with cat keep their byte order marks, which are then dropped from any line."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        """`encoding` is the option of that name, or None for a file that the option does not cover."""
        self.path = path
        self._encoding = encoding
        self._raw: IO[bytes] | None = None
        self._lines_read = 0
        self._position = 0
        self._read_as = "utf-8"

    @property
    def bytes_read(self) -> int:
        """How far into the file on disk reading has got, give or take a buffer."""
        if self._raw is not None and not self._raw.closed:
            self._position = self._raw.tell()
        return self._position

    def __iter__(self) -> Iterator[tuple[int, str]]:
        with self._opened() as text:
            while line := text.readline(MAX_LINE_LENGTH + 1):
                self._lines_read += 1
                line = line.removesuffix("\n")
                if self._lines_read == 1 or self.may_be_joined:
                    line = line.removeprefix("\ufeff")
                if len(line) > MAX_LINE_LENGTH:
                    raise UserError(
                        f"{self.path}, line {self._lines_read}: longer than the limit of {MAX_LINE_LENGTH:,} "
                        "characters. Check that the file has one row on each line."
                    )
                self._check(line, self._lines_read)
                if line != _END_OF_FILE_MARK:
                    yield self._lines_read, line

    def blocks(self, size: int) -> Iterator[str]:
        """The text in pieces, for a format whose records are not lines."""
        with self._opened() as text:
            block = text.read(size).removeprefix("\ufeff")
            while block:
                self._check(block, self._lines_read + 1)
                self._lines_read += block.count("\n")
                yield block
                block = text.read(size)

    @contextmanager
    def _opened(self) -> Iterator[IO[str]]:
        self._lines_read = 0
        try:
            with self.path.open("rb", buffering=_SAMPLE_BYTES) as self._raw, self._decoded(self._raw) as text:
                yield text
                self._position = self._raw.tell()
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UserError(
                f"{self.path} is a damaged or truncated gzip file after line {self._lines_read} ({error}). "
                "Copy it again."
            ) from None
        except UnicodeError as error:
            raise UserError(
                f"{self.path} is damaged after line {self._lines_read} ({error}). Save it as UTF-8."
            ) from None
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror}. Check the path.") from None

    def _decoded(self, raw: IO[bytes]) -> IO[str]:
        stream = cast(io.BufferedReader, raw)
        if stream.peek(2).startswith(_GZIP_MAGIC):
            stream = io.BufferedReader(cast(io.RawIOBase, gzip.GzipFile(fileobj=raw)), _SAMPLE_BYTES)
        self._start = stream.peek(_SAMPLE_BYTES)
        if self._start.startswith(_ZIP_MAGIC):
            raise UserError(f"{self.path} is a zip archive or a workbook, not text. Save it as UTF-8 text.")
        for mark, encoding in _BYTE_ORDER_MARKS:
            if self._start.startswith(mark):
                return io.TextIOWrapper(stream, encoding=encoding)
        telling = self._start
        if self._encoding and telling.isascii() and b"\0" not in telling:
            telling = next(
                (block for block in iter(lambda: stream.read(_SAMPLE_BYTES), b"") if not block.isascii()), b""
            )
            stream.seek(0)
        self._read_as = "utf-8" if not self._encoding or is_plainly_utf8(telling) else self._encoding
        return io.TextIOWrapper(stream, encoding=self._read_as, errors="surrogateescape")

    def _check(self, text: str, first_line: int) -> None:
        found = ("\0" in text or not text.isascii()) and _NOT_TEXT.search(text)
        if not found:
            return
        line = first_line + text.count("\n", 0, found.start())
        likely = likely_encoding(self._start) or likely_encoding(text.encode(self._read_as, "surrogateescape"))
        if self._encoding is None:
            remedy = "Save the file as UTF-8."
        elif likely and likely != self._encoding:
            remedy = f"If it is, set encoding={likely}; or save the file as UTF-8."
        else:
            remedy = "Set encoding to the file's own, or save it as UTF-8."
        raise UserError(
            f"{self.path}, line {line}: byte 0x{ord(found.group()) & 0xFF:02x} is not {self._read_as.upper()} text. "
            + (f"It looks like {likely}. " if likely and likely != self._encoding else "")
            + remedy
        )


def read_entries(path: Path, encoding: str | None = None) -> list[tuple[int, str]]:
    """The numbered lines of a short list, trimmed, without the blank ones."""
    return [(number, line.strip()) for number, line in TextFile(path, encoding) if line.strip()]


def read_json_object(path: Path) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for key, value in pairs:
            if merged.setdefault(key, value) is not value and merged[key] != value:
                raise UserError(f"{path} sets {key} twice, to {merged[key]!r} and {value!r}. Keep one.")
        return merged

    if os.path.isfile(path) and path.stat().st_size > MAX_JSON_LENGTH:
        raise UserError(f"{path} is larger than the limit of {MAX_JSON_LENGTH:,} bytes for JSON. Check the path.")
    text = "\n".join(line for _, line in TextFile(path))
    try:
        content = json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). "
            "JSON needs straight double quotes, and has no comments or trailing commas."
        ) from None
    except (RecursionError, ValueError):
        raise UserError(f"{path} is nested too deeply or holds too long a number. Check the path.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold one JSON object, {{...}}, not a {type(content).__name__}.")
    return content
