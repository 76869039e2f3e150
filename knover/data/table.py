"""A text table with a header: Knover's plain TSV, or what a spreadsheet makes of one."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from knover.common.errors import UserError, excerpt
from knover.common.reading import MAX_LINE_LENGTH, TextFile
from knover.data.dialogue import RowError

Lines = Iterator[tuple[int, str]]
Rows = Iterator[tuple[int, list[str]]]

_DELIMITERS = "\t,;|"
LINES_SEARCHED_FOR_HEADER = 20
_LINES_SAMPLED_FOR_QUOTING = 1000
_LONGEST_NAME = 24
_CELL = re.compile(r'(?:"(?P<quoted>[^"]*(?:""[^"]*)*)"|(?P<plain>[^"\t\n]*))(?P<end>[\t\n])')
_OPEN_CELL = re.compile(r'"[^"\t]*(?:""[^"\t]*)*')
_QUOTES_KEPT = "cells keep the quote marks around them (if a spreadsheet put those there, set data_format=csv)"

csv.field_size_limit(MAX_LINE_LENGTH)


def _as_names(cells: list[str]) -> list[str]:
    return [cell.strip(' "\xa0').lower() for cell in cells]


def read_header(line: str, key_columns: tuple[str, ...]) -> tuple[str, list[str]] | None:
    """The delimiter and the columns, if the line names one of `key_columns`."""
    for delimiter in _DELIMITERS:
        columns = _as_names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
        if set(columns) & set(key_columns):
            return delimiter, columns
    return None


def _only_a_spreadsheet_quotes(quoted: list[str], plain: list[str], width: int) -> bool:
    has_doubled_marks = any('""' in cell for cell in quoted)
    if any("\n" in cell and ("\t" in cell or (width == 1 and not has_doubled_marks)) for cell in quoted):
        return False  # more likely two stray quote marks, with whole rows between them
    if has_doubled_marks or any("\n" in cell or "\t" in cell for cell in quoted):
        return True
    # Some programs quote every cell, and Excel quotes exactly those with a comma.
    only_commas = all("," in cell for cell in quoted) and not any("," in cell for cell in plain)
    return len(quoted) >= 3 and (not plain or only_commas)


class Table:
    """The header is the first line that names one of `key_columns`, in any case."""

    def __init__(
        self, file: TextFile, key_columns: tuple[str, ...], is_csv: bool = False, remarks: Counter[str] | None = None
    ) -> None:
        self._remarks = Counter[str]() if remarks is None else remarks
        self._path = file.path
        self._is_named_csv = is_csv
        self._is_csv = is_csv or ".csv" in file.path.suffixes
        self._lines = iter(file)
        self.title_lines: list[int] = []
        for number, line in islice((entry for entry in self._lines if entry[1].strip()), LINES_SEARCHED_FOR_HEADER):
            if header := read_header(line, key_columns):
                self._delimiter, self.columns = header
                self._header_is_quoted = line.startswith('"')
                self._check_header(number)
                return
            if not self.title_lines:
                first_line = line
            self.title_lines.append(number)
        if not self.title_lines:
            raise UserError(f"{self._path} is empty. It needs a header, such as src<TAB>tgt, and rows.")
        is_numerical = re.fullmatch(r"[\d ]+(;[\d ]+){2,3}", first_line.strip())
        raise UserError(
            f"{self._path}, line {self.title_lines[0]}: expected a header that names {' or '.join(key_columns)}, "
            f"found {excerpt(first_line)}. "
            + (
                "Set data_format=numerical."
                if is_numerical
                else "Add one; set file_format for a file list, or data_format if the format was not recognised."
            )
        )

    def _check_header(self, number: int) -> None:
        named = [name for name in self.columns if name]
        if len(set(named)) < len(named):
            raise UserError(f"{self._path}, line {number}: the header names a column twice. Rename one.")
        if len(self.columns) == 1 and self._is_csv:
            self._delimiter = ","

    def __iter__(self) -> Iterator[tuple[int, dict[str, str] | RowError]]:
        width, blank_rows = len(self.columns), 0
        named_width = max(index for index, name in enumerate(self.columns, 1) if name)
        for number, cells in (
            self._tab_separated() if self._delimiter == "\t" and not self._is_named_csv else self._quoted(self._lines)
        ):
            # Files joined with cat repeat their header.
            is_header = (
                len(cells) == width
                and len(cells[-1]) < _LONGEST_NAME
                and len(cells[0]) < _LONGEST_NAME
                and _as_names(cells) == self.columns
            )
            if is_header:
                continue
            if not any(map(str.strip, cells)):
                blank_rows += 1
                continue
            if blank_rows:  # those at the end move no other row's place
                self._remarks["blank rows are passed over, and get no line in any output"] += blank_rows
                blank_rows = 0
            if len(cells) < named_width or (len(cells) > width and any(map(str.strip, cells[width:]))):
                expected = f"expected {named_width} cells ({', '.join(self.columns)}), found {len(cells)}."
                remedy = f"Separate cells with {self._delimiter!r}, and keep it and line breaks out of the text."
                yield number, RowError(f"{expected} {remedy}")
            else:
                yield number, dict(zip(self.columns, cells, strict=False))

    def _tab_separated(self) -> Rows:
        """A quote mark is text, unless the lines from the first one on are quoted as a spreadsheet would."""
        lines: Lines = self._lines
        for number, line in lines:
            if '"' in line:
                sample = [(number, line), *islice(lines, _LINES_SAMPLED_FOR_QUOTING)]
                lines = chain(sample, lines)
                if self._header_is_quoted or self._is_quoted(sample):
                    yield from self._quoted(lines)
                break
            yield number, line.split("\t")
        for number, line in lines:
            yield number, line.split("\t")

    def _is_quoted(self, sample: list[tuple[int, str]]) -> bool:
        text = "".join(f"{line}\n" for _, line in sample)
        quoted, plain = [], []
        position = cells_in_row = 0
        while position < len(text):
            if not (cell := _CELL.match(text, position)):
                if len(sample) > _LINES_SAMPLED_FOR_QUOTING and _OPEN_CELL.fullmatch(text, position):
                    break  # the sample ends inside a cell
                return False
            position = cell.end()
            cells_in_row += 1
            if cell["quoted"] is not None:
                quoted.append(cell["quoted"])
            elif cell["plain"]:
                plain.append(cell["plain"])
            if cell["end"] == "\n":
                if cells_in_row < len(self.columns) and cell.group() != "\n":
                    return False
                cells_in_row = 0
        if _only_a_spreadsheet_quotes(quoted, plain, len(self.columns)):
            return True
        self._remarks[_QUOTES_KEPT] += sum("," in cell or "\n" in cell for cell in quoted)
        return False

    def _quoted(self, lines: Lines) -> Rows:
        row_lines: list[int] = []

        def texts() -> Iterator[str]:
            for number, line in lines:
                row_lines.append(number)
                yield line + "\n"

        try:
            for cells in csv.reader(texts(), delimiter=self._delimiter, skipinitialspace=True, strict=True):
                yield row_lines[0], cells
                row_lines.clear()
        except csv.Error as error:
            raise UserError(
                f"{self._path}, line {row_lines[0]}: bad quoting ({error}). "
                "In a file with quoted cells, close each one and double the quote marks inside it."
            ) from None
