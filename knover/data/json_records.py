"""The records of a JSON file, streamed: JSON Lines through the json module, and any other layout through ijson."""

import json
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import chain, islice
from types import SimpleNamespace
from typing import Any

import ijson

from knover.common.errors import UserError, excerpt, some_of
from knover.common.reading import MAX_LINE_LENGTH
from knover.data.data_file import DataFile
from knover.data.dialogue import RowError
from knover.data.json_layout import OUTLINE_WIDTH, IsRecord, Layout, Shape, find_layout, is_list_of_pairs
from knover.data.selection import HOW_TO_CHOOSE

MAX_NESTING = 100

_START_LENGTH = 1 << 20
_BLOCK = 1 << 14
# ijson's memory grows with the square of the depth. This bound is loose, because it counts brackets in strings too.
_MAX_OPEN_BRACKETS = 4000
_ONE_KIND_OF_BRACKET = bytes.maketrans(b"{}", b"[]")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DECODER = json.JSONDecoder(strict=False, parse_constant=lambda _: None)  # accepts raw tabs, and NaN as null
_TOO_DEEP = f"expected JSON nested at most {MAX_NESTING} deep, found more."
_SYNTAX_ERRORS = (ijson.JSONError, ValueError, ArithmeticError)
# Python writes two things that ijson does not read: NaN or Infinity, and half of a surrogate pair.
_NOT_FINITE = re.compile(r'(?<!\\)(":\s*)(NaN|-?Infinity)\b')
_SURROGATE = re.compile(r"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)", re.IGNORECASE)
_HALF_SURROGATE_MARK = "\uffff"


def json_records(file: DataFile, is_record: IsRecord, remarks: Counter[str]) -> Iterator[tuple[int, Any]]:
    """Numbered values. In JSON Lines a syntax error is one bad row; in a document it ends the file."""
    if _is_json_lines(file, is_record):
        file.selection.refuse_split(file.path)
        return _read_lines(file)
    layout = find_layout(_outline(file), is_record, file.selection, file.path)
    if file.selection.split.lower() not in map(str.lower, layout.path):
        file.selection.refuse_split(file.path)
    return _read_document(file, layout, remarks)


def _is_json_lines(file: DataFile, is_record: IsRecord) -> bool:
    start = next(file.blocks(_START_LENGTH), "")
    lines = [found.group().strip() for found in islice(re.finditer(r"[^\s\ufeff\x1a].*", start), 3)]
    if len(lines) < 2:  # the only record, a very long first one, or a whole document on one line
        first = _outline(file) if len(start) >= _START_LENGTH - 1 else _decode_line("".join(lines))
        return is_record(first) and find_layout(first, is_record, file.selection, file.path).shape is Shape.VALUES
    if lines[0].startswith("["):
        first = _decode_line(lines[0])
        return isinstance(first, list) and (
            is_record(first) or is_list_of_pairs(first) or not any(map(is_record, first))
        )
    if lines[0].endswith(("{", "[")) and (lines[0] == "{" or lines[1].endswith(",") or lines[-1][0] in "]}"):
        return False  # an object that may have one record on each line
    return any(line.startswith("{") and line.rstrip(", ").endswith("}") for line in lines[:2])


def _read_lines(file: DataFile) -> Iterator[tuple[int, Any]]:
    for number, line in file:
        if line.strip():
            yield number, _decode_line(line)


def _decode_line(line: str) -> Any:
    try:
        value = _DECODER.decode(line.strip().removesuffix(","))
        return _checked(value) if line.count("[") + line.count("{") > MAX_NESTING else value
    except json.JSONDecodeError as error:
        return RowError(f"expected JSON, found an error at column {error.colno} ({error.msg}) in {excerpt(line)}.")
    except RecursionError:
        return RowError(_TOO_DEEP)
    except ValueError as error:
        return RowError(f"expected JSON ({error}).")


def _checked(record: Any) -> Any:
    """The record with floats for ijson's decimals, or a RowError if it is too deep or has half of a character."""
    try:
        return _check(record, depth=0)
    except RowError as error:
        return error


def _check(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind is not dict and kind is not list:
        return float(value) if kind is Decimal else value
    if depth == MAX_NESTING:
        raise RowError(_TOO_DEEP)
    for key, child in value.items() if kind is dict else enumerate(value):
        if type(child) is not str:
            value[key] = _check(child, depth + 1)
        elif _HALF_SURROGATE_MARK in child:
            raise RowError(f"expected text, found half of a surrogate pair in {excerpt(child)}.")
    return value


def _outline(file: DataFile) -> Any:
    """The first top-level value, with only the first children of each array and object."""
    top: list[Any] = []
    open_values: list[Any] = [top]  # None stands for one that is left out
    key = ""
    for event, value in _parse(file, ijson.basic_parse):
        parent = open_values[-1]
        if event == "map_key":
            key = value
            continue
        if event in ("end_map", "end_array"):
            open_values.pop()
            if len(open_values) == 1:
                break
            continue
        if event in ("start_map", "start_array"):
            value = {} if event == "start_map" else []
            if len(open_values) > MAX_NESTING:
                raise UserError(f"{file.path}: {_TOO_DEEP}")
            is_kept = parent is not None and len(parent) < OUTLINE_WIDTH
            open_values.append(value if is_kept else None)
        if parent is None:
            continue
        if len(parent) == OUTLINE_WIDTH:
            if parent is top[0]:
                break
        elif isinstance(parent, dict):
            parent[key] = value
        else:
            parent.append(value)
    return top[0] if top else None


def _read_document(file: DataFile, layout: Layout, remarks: Counter[str]) -> Iterator[tuple[int, Any]]:
    """Records are numbered from 1. A record's line is looked up only when a message needs it."""
    prefix = ".".join([*layout.path, "item"] if layout.shape in (Shape.LIST, Shape.ROWS) else layout.path)
    is_keyed = layout.shape is Shape.KEYED
    records: Iterator[Any]
    if layout.shape in (Shape.COLUMNS, Shape.INDEXED_COLUMNS):
        records = _read_columns(file, layout, remarks)
        file.place = "row {}".format
    else:
        # Below a key, other splits may lie between two records; the outline has already checked the depth there.
        records = _parse(file, ijson.kvitems if is_keyed else ijson.items, prefix, is_limited=not layout.path)
        file.place = _place_finder(file, prefix, is_keyed)
    remark = f"records are read from {excerpt('.'.join(layout.path))}"
    if layout.unread:
        remark += f", and none from {some_of(map(excerpt, layout.unread))} ({HOW_TO_CHOOSE})"
    for number, record in enumerate(records, 1):
        if is_keyed:
            _, record = record
            if not isinstance(record, dict | list):
                remarks["single values stand between the dialogues, and are not read"] += 1
                continue
        elif layout.shape is Shape.ROWS and isinstance(record, list):
            record = dict(zip(layout.columns, record, strict=False))
        if layout.path:
            remarks[remark] += 1
        yield number, _checked(record)


def _read_columns(file: DataFile, layout: Layout, remarks: Counter[str]) -> Iterator[dict[str, Any]]:
    """Each column has a parser of its own, and they go through the file side by side."""
    columns = []
    for name in layout.columns:
        if layout.shape is Shape.COLUMNS:
            columns.append(_parse(file, ijson.items, ".".join([*layout.path, name, "item"])))
        else:
            columns.append(value for _, value in _parse(file, ijson.kvitems, ".".join([*layout.path, name])))
    try:
        for values in zip(*columns, strict=True):
            remarks["rows are put together from columns, one for each key"] += 1
            yield dict(zip(layout.columns, values, strict=True))
    except ValueError:
        raise UserError(f"{file.path}: the columns {some_of(layout.columns)} differ in length. Mend them.") from None


def _place_finder(file: DataFile, prefix: str, is_keyed: bool) -> Callable[[int], str]:
    """Turns a record's number into its line, by a second and slower pass that goes only as far as it is asked."""
    lines = array("q")

    def lines_of_records() -> Iterator[int]:
        events = ijson.sendable_list()
        parser = ijson.parse_coro(events, multiple_values=True)
        with suppress(*_SYNTAX_ERRORS):
            for line, piece in _lines(file.sibling(file.path)):
                parser.send(piece)
                for path, event, _ in events:
                    if path == prefix and (event == "map_key") == is_keyed and not event.startswith("end_"):
                        yield line
                events.clear()

    remaining = lines_of_records()

    def place(number: int) -> str:
        lines.extend(islice(remaining, max(number - len(lines), 0)))
        if number > len(lines) or (number > 1 and lines[number - 2] == lines[number - 1]):
            return f"record {number}"  # a line that holds many records says nothing
        return f"line {lines[number - 1]}"

    return place


def _parse(file: DataFile, parser: Any, *arguments: str, is_limited: bool = False) -> Iterator[Any]:
    """The items that one of ijson's parsers finds. `is_limited` bounds the length and the depth of each."""
    pieces = _pieces(file)
    length = open_brackets = 0  # since the last item

    def read(size: int) -> bytes:
        nonlocal length, open_brackets
        piece = next(pieces, "") if size else ""
        encoded = piece.encode()
        if is_limited:
            brackets = encoded.translate(_ONE_KIND_OF_BRACKET, _NOT_BRACKETS)
            open_brackets += brackets.count(b"[") - brackets.count(b"]")
            length += len(piece)
            if length > MAX_LINE_LENGTH + _BLOCK:
                raise _too_long(file)
            if open_brackets > _MAX_OPEN_BRACKETS:
                raise UserError(f"{file.path}: {_TOO_DEEP}")
        return encoded

    try:
        for item in parser(SimpleNamespace(read=read), *arguments, multiple_values=True):
            length = open_brackets = 0
            yield item
    except _SYNTAX_ERRORS as error:
        raise _syntax_error(file, error) from None


def _syntax_error(file: DataFile, error: Exception) -> UserError:
    """ijson gives no position, so this parses the file again, one line at a time."""
    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events, multiple_values=True)
    line = 1
    try:
        for line, piece in _lines(file):  # noqa: B007
            parser.send(piece)
            events.clear()
    except _SYNTAX_ERRORS:
        reason = str(error).partition("\n")[0].rpartition("error: ")[2].rstrip(".")
        return UserError(
            f"{file.path}, line {line}: expected JSON, found an error ({reason}). "
            "JSON needs straight double quotes, and has no comments, no trailing commas and no raw tabs in strings."
        )
    with suppress(*_SYNTAX_ERRORS):
        parser.close()
    return UserError(f"{file.path}, line {line}: the JSON stops before its end, so the file is cut off. Copy it again.")


def _pieces(file: DataFile) -> Iterator[str]:
    """The text in blocks, with what Python writes beyond the JSON standard replaced."""
    rest = ""
    for block in chain(file.blocks(_BLOCK), [""]):
        before, comma, after = block.rpartition(",")  # cutting at a comma divides no escape
        if comma or not block:
            text = rest + before + comma if block else rest.rstrip("\x1a\n")
            rest = ""
            if "NaN" in text or "Infinity" in text:
                text = _NOT_FINITE.sub(r"\1null", text)
            if "\\ud" in text or "\\uD" in text:
                text = _SURROGATE.sub(lambda found: _HALF_SURROGATE_MARK if found[1] else found[0], text)
            text = text.replace("\n\ufeff", "\n")  # files joined with cat
            yield from (text[start : start + _BLOCK] for start in range(0, len(text), _BLOCK))
        rest += after
        if len(rest) > MAX_LINE_LENGTH:
            raise _too_long(file)


def _lines(file: DataFile) -> Iterator[tuple[int, bytes]]:
    """The same text, cut at line ends too, with each piece's line number."""
    line = 1
    for piece in _pieces(file):
        for part in piece.encode().splitlines(keepends=True):
            yield line, part
            line += part.endswith(b"\n")


def _too_long(file: DataFile) -> UserError:
    return UserError(f"{file.path}: a record can have {MAX_LINE_LENGTH:,} characters, and one has more. Divide it.")
