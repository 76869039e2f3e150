"""The cells of an Excel workbook, as text, read one row at a time."""

import copy
import datetime
import io
import re
import warnings
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from knover.common.errors import UserError
from knover.common.extras import import_extra
from knover.data.data_file import DataFile
from knover.data.dialogue import RowError
from knover.data.digests import Stamp

_MERGED_RANGE = re.compile(rb'mergeCell ref="(\w+:\w+)"')
_UNFORMATTED = "cells hold a date or a formatted number, which is read without its format (store it as text to keep it)"


def sheet_names(file: DataFile) -> list[str]:
    with _open_workbook(file) as workbook:
        return [sheet.title for sheet in workbook.worksheets]


def sheet_rows(file: DataFile, name: str, remarks: Counter[str]) -> Iterator[tuple[int, list[str] | RowError]]:
    """Each row with the number that a spreadsheet shows for it. A merged cell counts for each of its rows."""
    file.place = lambda number: f"sheet {name}, row {number}"
    # openpyxl gives either formulas or their saved results. The second pass starts only if there is a formula.
    merged = _merged_downwards(file, name)
    copies: dict[int, tuple[int, str]] = {}  # for a column, the last row of its merged cell and that cell's text
    with closing(_cells(file, name, with_results=True)) as results:
        for number, cells in _cells(file, name, with_results=False):
            try:
                if any(cell.data_type == "f" for cell in cells):
                    saved = next(row for saved_number, row in results if saved_number == number)
                    _check_results(cells, saved)
                    cells = saved
                texts = [_text(cell, remarks) for cell in cells]
            except RowError as error:
                yield number, error
                continue
            for column, last_row in merged.get(number, ()):
                copies[column] = (last_row, texts[column] if column < len(texts) else "")
            for column, (last_row, text) in copies.items():
                if number <= last_row and any(texts):
                    texts += [""] * (column + 1 - len(texts))
                    texts[column] = text
            yield number, texts


def _merged_downwards(file: DataFile, name: str) -> dict[int, list[tuple[int, int]]]:
    """For each row, the column and the last row of the merged cells that start in it.

    openpyxl's streaming mode does not give them, since they are listed after the rows.
    """
    from openpyxl.utils import range_boundaries

    merged = defaultdict(list)
    with _open_workbook(file) as workbook, workbook[name]._get_source() as source:
        rest = b""
        while block := source.read(1 << 20):
            whole_tags, _, rest = (rest + block).rpartition(b">")
            for found in _MERGED_RANGE.findall(whole_tags):
                column, first_row, _, last_row = range_boundaries(found.decode())
                if column and first_row and last_row:
                    merged[first_row].append((column - 1, last_row))
    return merged


def _cells(file: DataFile, name: str, with_results: bool) -> Any:
    with _open_workbook(file, with_results) as workbook:
        sheet = copy.copy(workbook[name])
        stated_rows = sheet.max_row or 0
        sheet.reset_dimensions()  # some programs state too few rows, and the rest would be lost
        for number, cells in enumerate(sheet.iter_rows(), 1):
            if number % 256 == 0:
                file.note_progress(number / max(stated_rows, number))
            yield number, cells
        file.note_progress(1.0)


@contextmanager
def _open_workbook(file: DataFile, with_results: bool = False) -> Iterator[Any]:
    openpyxl = import_extra("openpyxl", "data", f"Reading the workbook {file.path}")
    try:
        yield _load(openpyxl, file.path, Stamp.of(file.path), with_results)
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, KeyError, SyntaxError, ValueError, TypeError) as error:
        raise UserError(
            f"{file.path} is a zip archive, but not a readable .xlsx workbook ({error}). "
            "Unpack an archive; save a workbook again as .xlsx."
        ) from None


@lru_cache(2)  # a file is opened several times for its header, and loading reads all of its shared strings
def _load(openpyxl: Any, path: Path, _: Stamp, with_results: bool) -> Any:
    with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no text
        return openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=with_results)


def _check_results(cells: Any, saved: Any) -> None:
    for cell, result in zip(cells, saved, strict=True):
        if cell.data_type == "f" and result.value is None and result.data_type != "str":
            raise RowError(
                f"cell {cell.coordinate} is a formula without a saved result. "
                "Open and save the workbook in a spreadsheet, or store the cell as text."
            )


def _text(cell: Any, remarks: Counter[str]) -> str:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        raise RowError(f"cell {cell.coordinate} holds the error {value}. Type its text again, after an apostrophe.")
    if isinstance(value, str):
        return value.replace("_x000D_", "\r").replace("\r\n", "\n").replace("\r", "\n")  # how Excel stores a CR
    if isinstance(value, bool):
        return str(value).lower()
    if cell.number_format not in ("General", "0", "@"):
        remarks[_UNFORMATTED] += 1
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return f"{value:.15g}" if isinstance(value, float) else str(value)
