"""A table with named columns, from delimited text or a workbook."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from knover.common.errors import UserError, counted, excerpt, some_of
from knover.data.data_file import DataFile
from knover.data.delimited import DELIMITERS, read_csv, read_tsv, split_line
from knover.data.dialogue import RowError
from knover.data.records import RECORD_CONTAINERS, take_slice
from knover.data.selection import HOW_TO_CHOOSE
from knover.data.workbook import sheet_names, sheet_rows

CellRows = Iterator[tuple[int, list[str] | RowError]]
Rows = Iterator[tuple[int, dict[str, str] | RowError]]

LINES_SEARCHED_FOR_HEADER = 20
_FENCE = "```"
_NUMERICAL_LINE = re.compile(r"[\d ]+(;[\d ]+){2,3}")


class NoHeaderError(UserError):
    """Nothing at the top of a file names a known column. `cells` is its first line that is not blank."""

    def __init__(self, message: str, line: int, cells: list[str]) -> None:
        super().__init__(message)
        self.line = line
        self.cells = cells


def column_names(cells: list[str]) -> list[str]:
    return [cell.strip(' "\xa0\t\n\ufeff').lower() for cell in cells]


def read_header(line: str, key_columns: tuple[str, ...]) -> tuple[str, list[str]] | None:
    """The delimiter and the columns, if the line names one of `key_columns`."""
    for delimiter in DELIMITERS:
        columns = column_names(split_line(line, delimiter))
        if set(columns) & set(key_columns):
            return delimiter, columns
    return None


class Table:
    """The header is the first line that names one of `key_columns`, in any case. Messages name the first two."""

    def __init__(
        self, file: DataFile, key_columns: tuple[str, ...], is_csv: bool = False, remarks: Counter[str] | None = None
    ) -> None:
        self._file = file
        self._key_columns = key_columns
        self._is_csv = is_csv
        self._remarks = Counter[str]() if remarks is None else remarks
        self.columns: list[str] = []
        self.title_lines: list[int] = []
        """The lines above the header, which are not read."""
        if file.container in RECORD_CONTAINERS:
            raise UserError(f"{file.path} holds {file.container} records, not a table of text. Set data_format=raw.")
        self._rows = self._open_workbook() if file.container == "xlsx" else self._open_text()
        if file.selection.is_sliced:
            self._rows = take_slice(self._rows, file, lambda shard: iter(Table(shard, key_columns, is_csv)))

    def __iter__(self) -> Rows:
        return self._rows

    def _open_text(self) -> Rows:
        file, lines = self._file, iter(self._file)
        first_line = ""
        for number, line in islice((entry for entry in lines if entry[1].strip()), LINES_SEARCHED_FOR_HEADER):
            header = read_header(line, self._key_columns)
            if header and self._is_header(header[1], split_line(first_line, header[0])):
                break
            first_line = first_line or line
            self.title_lines.append(number)
        else:
            raise self._no_header(first_line, max((split_line(first_line, mark) for mark in DELIMITERS), key=len))
        delimiter, columns = header
        self._set_columns(columns, number)
        if len(columns) == 1 and (self._is_csv or ".csv" in map(str.lower, file.path.suffixes)):
            delimiter = ","
        rows: CellRows
        if delimiter == "\t" and not self._is_csv and not line.startswith('"'):
            rows = read_tsv(lines, len(columns), self._remarks)
        else:
            rows = read_csv(lines, delimiter, file.path, self._remarks)
        if first_line.lstrip().startswith(_FENCE):  # a table that was copied with its Markdown code block
            rows = (row for row in rows if row[1] != [_FENCE])
        return self._name_cells(
            rows, f"Separate cells with {delimiter!r}, and keep it and line breaks out of the text."
        )

    def _open_workbook(self) -> Rows:
        """Read the sheet that is named, or has a usual name for the job's split, or else is first to have a header."""
        file = self._file
        names = sheet_names(file)
        if file.selection.split:
            chosen: str | None = file.selection.choose_split(names, file.path)
        else:
            chosen = file.selection.find_split(names)
        errors = []
        for name in [chosen] if chosen else names:
            self.title_lines = []
            rows = sheet_rows(file, name, self._remarks)
            try:
                self._find_header_row(rows)
            except NoHeaderError as error:
                errors.append(error)
                continue
            others = some_of(excerpt(other) for other in names if other != name)
            remark = f"rows are read from the sheet {excerpt(name)}, and none from {others} ({HOW_TO_CHOOSE})"
            return self._name_cells(self._padded(rows), "Give every column a name.", remark if others else "")
        raise max(errors, key=lambda error: len(error.cells))

    def _find_header_row(self, rows: CellRows) -> None:
        first_cells: list[str] = []
        filled = ((number, cells) for number, cells in rows if isinstance(cells, list) and any(cells))
        for number, cells in islice(filled, LINES_SEARCHED_FOR_HEADER):
            if self._is_header(column_names(cells), first_cells):
                self._set_columns(column_names(cells), number)
                return
            first_cells = first_cells or cells
            self.title_lines.append(number)
        raise self._no_header(", ".join(first_cells), first_cells)

    def _is_header(self, names: list[str], first_cells: list[str]) -> bool:
        """Below a header of unknown names, a row of data may match one name by chance, as the speaker `user` does."""
        known = set(names) & set(self._key_columns)
        if len(known) == 1 and known.isdisjoint(self._key_columns[:2]):
            return sum(map(bool, first_cells)) < max(sum(map(bool, names)), 2)
        return bool(known)

    def _padded(self, rows: CellRows) -> CellRows:
        """A workbook does not store the empty cells at the end of a row."""
        for number, cells in rows:
            if isinstance(cells, list):
                cells += [""] * (len(self.columns) - len(cells))
            yield number, cells

    def _no_header(self, first_line: str, cells: list[str]) -> NoHeaderError:
        file = self._file
        if not self.title_lines:
            return NoHeaderError(f"{file.path} is empty. Check the path, or add data to it.", 1, [])
        if _NUMERICAL_LINE.fullmatch(first_line.strip()):
            remedy = "Set data_format=numerical."
        else:
            remedy = "Add one; set file_format for a file list, or data_format if the format was not recognised."
        expected = f"expected a header that names {' or '.join(self._key_columns[:2])}"
        message = f"{file.path}, {file.place(self.title_lines[0])}: {expected}, found {excerpt(first_line)}. {remedy}"
        return NoHeaderError(message, self.title_lines[0], cells)

    def _set_columns(self, columns: list[str], number: int) -> None:
        named = [name for name in columns if name]
        if len(set(named)) < len(named):
            raise UserError(
                f"{self._file.path}, {self._file.place(number)}: the header names a column twice. Rename one."
            )
        self.columns = columns

    def _name_cells(self, rows: CellRows, remedy: str, remark: str = "") -> Rows:
        columns = self.columns
        width = len(columns)
        named_width = max(index for index, name in enumerate(columns, 1) if name)
        short = max(map(len, columns)) + 8  # longer cells cannot be a header's, which saves comparing them
        blank_rows = 0
        for number, cells in rows:
            if isinstance(cells, RowError):
                yield number, cells
                continue
            if not any(map(str.strip, cells)):
                blank_rows += 1
                continue
            if blank_rows:  # blank rows at the end of the file shift no other row, so they are not counted
                self._remarks["blank rows are passed over, and get no line in any output"] += blank_rows
                blank_rows = 0
            if remark:
                self._remarks[remark] += 1
            if len(cells) < named_width or (len(cells) > width and any(map(str.strip, cells[width:]))):
                expected = f"expected {counted(named_width, 'cell')} ({', '.join(columns)}), found {len(cells)}."
                yield number, RowError(f"{expected} {remedy}")
            elif len(cells[0]) < short and len(cells[-1]) < short and column_names(cells) == columns:
                self._remarks["rows repeat the header, as in files joined with cat, and are passed over"] += 1
            else:
                yield number, dict(zip(columns, cells, strict=False))
