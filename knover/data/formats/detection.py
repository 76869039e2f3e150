"""Which format a file has."""

from collections import Counter
from pathlib import Path
from typing import Any

from knover.common.reading import TextFile
from knover.common.registry import DATA_FORMATS
from knover.data.formats.base import DataFormat, Reading

_CHARACTERS_LOOKED_AT = 1 << 16


def format_name(path: Path, reading: Reading) -> str:
    if reading.data_format != "raw":
        return reading.data_format
    start = next(TextFile(path, reading.encoding).blocks(_CHARACTERS_LOOKED_AT), "").lstrip()
    # A table's header decides first, since its cells may hold anything. It also explains what nothing recognises.
    return next((name for name in ("tsv", *DATA_FORMATS) if DATA_FORMATS.load(name).recognises(start)), "tsv")


def open_format(path: Path, reading: Reading, remarks: Counter[str] | None = None) -> DataFormat[Any]:
    kind: type[DataFormat[Any]] = DATA_FORMATS.load(format_name(path, reading))
    return kind(TextFile(path, reading.encoding), reading, Counter() if remarks is None else remarks)
