"""Cells to and from delimited text: CSV, and Knover's TSV, in which a quote mark is normally plain text."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from knover.common.errors import UserError
from knover.common.reading import MAX_LINE_LENGTH

Lines = Iterator[tuple[int, str]]
Rows = Iterator[tuple[int, list[str]]]

DELIMITERS = "\t,;|"

# A spreadsheet runs a cell that starts like this. After an apostrophe, it is text.
_FORMULA = re.compile(r"'*(\s*[-=+@－＝＋＠]|[\t\r])")
_UNGUARDED = "cells lose the apostrophe that keeps a spreadsheet from running them as a formula"
_UNQUOTED = "rows of a TSV are quoted as a spreadsheet would do it, and are read without those quote marks"
_NOT_JOINED = "lines have a quote mark that is read as text (if it opens a cell of several lines, set data_format=csv)"

csv.field_size_limit(MAX_LINE_LENGTH)


def split_line(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def read_csv(lines: Lines, delimiter: str, path: Path, remarks: Counter[str]) -> Rows:
    """Each row with the line that it starts on."""
    numbers: list[int] = []

    def texts() -> Iterator[str]:
        for number, line in lines:
            numbers.append(number)
            yield line + "\n"

    try:
        for cells in csv.reader(texts(), delimiter=delimiter, skipinitialspace=True, strict=True):
            for index, cell in enumerate(cells):
                if delimiter != "\t" and cell.startswith("'") and _FORMULA.match(cell):
                    cells[index] = cell[1:]
                    remarks[_UNGUARDED] += 1
            yield numbers[0], cells
            numbers.clear()
    except csv.Error as error:
        raise UserError(
            f"{path}, line {numbers[0]}: bad quoting ({error}). "
            "In a file with quoted cells, close each one and double the quote marks inside it."
        ) from None


def read_tsv(lines: Lines, width: int, remarks: Counter[str]) -> Rows:
    """A quote mark is text, unless its row is exactly what a spreadsheet writes for some row of cells."""
    read_ahead: deque[tuple[int, str]] = deque()

    def texts(first: str) -> Iterator[str]:
        yield first + "\n"
        yield from (line + "\n" for _, line in list(read_ahead))
        for entry in lines:
            read_ahead.append(entry)
            yield entry[1] + "\n"

    while entry := read_ahead.popleft() if read_ahead else next(lines, None):
        number, line = entry
        if not line.startswith('"') and '\t"' not in line:
            yield number, line.split("\t")
            continue
        reader = csv.reader(texts(line), delimiter="\t", strict=True)
        try:
            cells = next(reader)
        except csv.Error:
            cells = []
        further_lines = [read_ahead[index][1] for index in range(reader.line_num - 1)] if cells else []
        if _is_saved_by_a_spreadsheet(cells, "\n".join([line, *further_lines]), width):
            remarks[_UNQUOTED] += 1
            for _ in further_lines:
                read_ahead.popleft()
            yield number, cells
        else:
            remarks[_NOT_JOINED] += bool(further_lines)
            yield number, line.split("\t")


def _is_saved_by_a_spreadsheet(cells: list[str], text: str, width: int) -> bool:
    # Two stray quote marks on different lines must not swallow the whole rows between them.
    if any("\n" in cell and ("\t" in cell or (width == 1 and '"' not in cell)) for cell in cells):
        return False
    # Excel also quotes a cell that has its locale's list separator.
    spellings = (_join(cells, "\t", also_quoted=separator) for separator in ("", ",", ";"))
    return len(cells) >= width and not any(cells[width:]) and text in spellings


def _join(cells: Iterable[str], delimiter: str, also_quoted: str = "") -> str:
    special = f'"\n\r{delimiter}{also_quoted}'
    return delimiter.join(_quote(cell) if any(mark in cell for mark in special) else cell for cell in cells)


def _quote(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def csv_line(cells: Sequence[str]) -> str:
    """A row that a spreadsheet opens as text, and that `read_csv` reads back unchanged."""
    guarded = [f"'{cell}" if _FORMULA.match(cell) else cell for cell in cells]
    return ",".join(_quote(cell) if cell.startswith(" ") else _join([cell], ",", ";\t") for cell in guarded)


def is_plain_in_tsv(cells: Sequence[str]) -> bool:
    """Whether the cells read back unchanged when they are only joined with tabs, as Knover expects."""
    if any(mark in cell for cell in cells for mark in "\t\r\n"):
        return False
    return next(read_tsv(iter([(1, "\t".join(cells))]), len(cells), Counter()))[1] == list(cells)


def quoted_tsv_line(cells: Sequence[str]) -> str:
    """For a file whose header is written this way too, which tells the reader that all its cells are quoted."""
    return "\t".join(map(_quote, cells))
