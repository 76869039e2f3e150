"""Which format a file has."""

from pathlib import Path
from typing import Any

from knover.common.errors import UserError, excerpt
from knover.common.registry import DATA_FORMATS
from knover.data.data_file import DataFile
from knover.data.formats.base import DataFormat, Reading
from knover.data.remarks import Remarks

_LINE_FORMATS = ("parlai", "convai2", "dailydialog", "turns", "numerical")


def format_name(path: Path, reading: Reading) -> str:
    return _format_of(DataFile(path, reading.encoding), reading)


def open_format(path: Path, reading: Reading, remarks: Remarks | None = None) -> DataFormat[Any]:
    file = DataFile(path, reading.encoding)
    if file.container not in ("json", "xlsx"):
        file.selection.refuse_split(path)
    name = _format_of(file, reading)
    if file.selection.is_sliced and name in _LINE_FORMATS:
        raise UserError(f"{path}: a slice cannot be taken of {name} data. Remove it, or run convert_data first.")
    kind: type[DataFormat[Any]] = DATA_FORMATS.load(name)
    return kind(file, reading, Remarks() if remarks is None else remarks).resolved()


def _format_of(file: DataFile, reading: Reading) -> str:
    if reading.data_format != "raw":
        return reading.data_format
    if file.container == "xlsx":
        return "tsv"
    if file.container != "text":
        start = file.start if file.container == "json" else ""
        return next((name for name in ("sharegpt", "alpaca") if DATA_FORMATS.load(name).recognises(start)), "messages")
    # A table's header decides first, since its cells may hold anything.
    for name in ("tsv", *DATA_FORMATS):
        if DATA_FORMATS.load(name).recognises(file.start):
            return name
    if file.has_json_name and file.start:
        number, line = next((number, line) for number, line in file if line.strip())
        raise UserError(f"{file.path}, line {number}: expected JSON, found {excerpt(line)}. Check the path.")
    return "tsv"  # whose refusal explains what is missing
