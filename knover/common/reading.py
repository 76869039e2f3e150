"""Reading text files as people save them: gzipped or not, with any byte order mark and any line ending."""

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

from knover.common.errors import UserError

MAX_LINE_LENGTH = 16_000_000
MAX_JSON_LENGTH = 16_000_000

_GZIP_MAGIC = b"\x1f\x8b"
_BYTE_ORDER_MARKS = {  # UTF-32 comes first, because its mark starts like UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# Files that are mistaken for text, by their first bytes. Advice about encodings would mislead their owners.
_NOT_TEXT_FILES = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository",
    b"PK\x03\x04": "a zip archive or a workbook, not text. Unpack it, or save it as UTF-8 text",
    b"\xd0\xcf\x11\xe0": "an old or password-protected Office file. Save it as .xlsx without a password, or as text",
    b"PAR1\x15": "a Parquet file, which is read only as data and only without gzip. Unpack it, or check the path",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or compress it with gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or compress it with gzip",
    b"BZh91AY": "compressed with bzip2. Unpack it, or compress it with gzip",
}
# What "surrogateescape" makes of bytes that cannot be decoded, and the NULs of UTF-16 without a byte order mark.
_BAD_BYTE = re.compile("[\0\udc80-\udcff]")
_DOS_END_OF_FILE = "\x1a"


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

    @property
    def bytes_read(self) -> int:
        """How far into the file on disk reading has got, give or take a buffer."""
        if self._raw is not None and not self._raw.closed:
            self._position = self._raw.tell()
        return self._position

    def __iter__(self) -> Iterator[tuple[int, str]]:
        with self._open_text() as text:
            number = 0
            while line := text.readline(MAX_LINE_LENGTH + 1):
                self._lines_read = number = number + 1
                line = line.removesuffix("\n")
                if number == 1 or self.may_be_joined:
                    line = line.removeprefix("\ufeff")
                if len(line) > MAX_LINE_LENGTH:
                    raise UserError(
                        f"{self.path}, line {number}: longer than the limit of {MAX_LINE_LENGTH:,} "
                        "characters. Check that the file has one row on each line."
                    )
                self._check_decoded(line, number, text.encoding)
                if line != _DOS_END_OF_FILE:
                    yield number, line

    def blocks(self, size: int) -> Iterator[str]:
        """The text in blocks of `size` characters, for a format whose records are not lines."""
        with self._open_text() as text:
            block = text.read(size).removeprefix("\ufeff")
            lines_read = 0
            while block:
                self._check_decoded(block, lines_read + 1, text.encoding)
                self._lines_read = lines_read = lines_read + block.count("\n")
                yield block
                block = text.read(size)

    @contextmanager
    def _open_text(self) -> Iterator[io.TextIOWrapper]:
        self._lines_read = 0
        try:
            with self.path.open("rb", buffering=1 << 16) as raw, self._decode(cast(io.BufferedReader, raw)) as text:
                self._raw = raw
                yield text
                self._position = raw.tell()
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UserError(
                f"{self.path} is a damaged or truncated gzip file after line {self._lines_read} ({error}). "
                "Copy it again."
            ) from None
        except UnicodeError as error:
            raise UserError(
                f"{self.path} cannot be decoded after line {self._lines_read} ({error}). Save it as UTF-8."
            ) from None
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror}. Check the path.") from None

    def _decode(self, raw: io.BufferedReader) -> io.TextIOWrapper:
        """The encoding is the byte order mark's, or else the one that is named, or else UTF-8."""
        stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek().startswith(_GZIP_MAGIC) else raw
        start = stream.peek(64)
        for magic, description in _NOT_TEXT_FILES.items():
            if start.startswith(magic):
                raise UserError(f"{self.path} is {description}.")
        marked = next((name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), None)
        return io.TextIOWrapper(stream, marked or self._encoding or "utf-8", errors="surrogateescape")

    def _check_decoded(self, text: str, first_line: int, encoding: str) -> None:
        found = ("\0" in text or not text.isascii()) and _BAD_BYTE.search(text)
        if not found:
            return
        line = first_line + text.count("\n", 0, found.start())
        if found.group() == "\0":
            raise UserError(
                f"{self.path}, line {line}: byte 0x00 is not text. Remove it, or, if the file is UTF-16 "
                "without a byte order mark, save it as UTF-8."
            )
        if self._encoding is None:
            remedy = "Save the file as UTF-8."
        elif self._encoding:
            remedy = "Set encoding to the one that the file was saved in; for UTF-8, leave it unset."
        else:
            remedy = "Save the file as UTF-8, or name its encoding: encoding=gbk, shift_jis or cp1252, for example."
        byte = ord(found.group()) & 0xFF
        raise UserError(f"{self.path}, line {line}: byte 0x{byte:02x} is not {encoding.upper()} text. {remedy}")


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
