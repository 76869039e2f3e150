"""The records of a JSON file, streamed: JSON Lines, one array, or values one after another."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from knover.common.errors import UserError
from knover.common.reading import MAX_LINE_LENGTH, TextFile
from knover.data.dialogue import RowError

MAX_NESTING = 100

_BLOCK = 1 << 20
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff\x1a]*")
_DECODER = json.JSONDecoder(strict=False)  # a raw tab inside a string has only one meaning
_TOO_DEEP = f"expected JSON nested at most {MAX_NESTING} deep, found more."


def json_records(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Each value with the line that it starts on. In JSON Lines a bad one is a RowError; elsewhere it ends the file."""
    first_lines = list(islice(filter(str.strip, next(file.blocks(_BLOCK), "").split("\n")), 2))
    is_array = bool(first_lines) and re.match(r"\s*\[\s*($|\{|\])", first_lines[0]) is not None
    is_lines = not is_array and any(_is_an_object(line) for line in first_lines)
    return _from_lines(file) if is_lines else _from_stream(file, is_array)


def _is_an_object(line: str) -> bool:
    """A whole one, or too long to tell. A pretty-printed object has its brace alone on a line."""
    return line.lstrip(" \ufeff").startswith("{") and (line.rstrip(", \t").endswith("}") or len(line) > _BLOCK // 4)


def _from_lines(file: TextFile) -> Iterator[tuple[int, Any]]:
    for number, line in file:
        if line.strip():
            try:
                yield number, _checked(_DECODER.decode(line.strip().removesuffix(",")), line)
            except json.JSONDecodeError as error:
                yield number, RowError(f"expected JSON, found an error at column {error.colno} ({error.msg}).")
            except (RecursionError, ValueError) as error:
                yield number, RowError(_TOO_DEEP if isinstance(error, RecursionError) else f"expected JSON ({error}).")


def _from_stream(file: TextFile, is_array: bool) -> Iterator[tuple[int, Any]]:
    blocks = file.blocks(_BLOCK)
    text, position, line, is_open = "", 0, 1, False

    def read_more() -> bool:
        nonlocal text, position
        if block := next(blocks, ""):
            text, position = text[position:] + block, 0
        return bool(block)

    def advance(to: int) -> None:
        nonlocal position, line
        line += text.count("\n", position, to)
        position = to

    while position < len(text) or read_more():
        gap = _BETWEEN_RECORDS.match(text, position)
        if gap and gap.end() > position:
            advance(gap.end())
        elif is_array and text[position] == ("]" if is_open else "["):
            is_open = not is_open
            advance(position + 1)
        else:
            try:
                value, end = _DECODER.raw_decode(text, position)
            except json.JSONDecodeError as error:
                is_too_long = len(text) - position > MAX_LINE_LENGTH
                if not is_too_long and read_more():
                    continue
                raise UserError(
                    f"{file.path}, line {line + text.count(chr(10), position, error.pos)}: expected JSON, "
                    "found an error "
                    f"({error.msg}). Mend it"
                    + (f"; a record can have {MAX_LINE_LENGTH:,} characters." if is_too_long else ".")
                ) from None
            except (RecursionError, ValueError):
                raise UserError(f"{file.path}, line {line}: {_TOO_DEEP}") from None
            yield line, _checked(value, text[position:end])
            advance(end)
    if is_open:
        raise UserError(f"{file.path}, line {line}: expected ] at the end, so the file is cut off. Copy it again.")


def _checked(value: Any, source: str) -> Any:
    level = [value] if source.count("[") + source.count("{") > MAX_NESTING else []
    for _ in range(MAX_NESTING):
        containers = (
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        )
        level = [child for container in containers for child in container]
        if not level:
            return value
    return RowError(_TOO_DEEP) if any(isinstance(item, dict | list) for item in level) else value
