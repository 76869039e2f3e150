"""The rows of a Parquet or Arrow file, read one batch at a time."""

import math
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from knover.common.errors import UserError
from knover.common.extras import import_extra
from knover.data.data_file import DataFile

_BATCH_ROWS = 256
_READ_BUFFER = 1 << 20
_PANDAS_INDEX = "__index_level_"


def columnar_records(file: DataFile) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row as JSON would hold it, numbered from 1."""
    kind = file.container.capitalize()
    pyarrow = import_extra("pyarrow", "data", f"Reading the {kind} file {file.path}")
    file.place = "row {}".format
    number = 0
    try:
        for batch in _parquet_batches(file) if file.container == "parquet" else _arrow_batches(file, pyarrow):
            batch = batch.select([i for i, name in enumerate(batch.schema.names) if not name.startswith(_PANDAS_INDEX)])
            for start in range(0, batch.num_rows, _BATCH_ROWS):
                for row in batch.slice(start, _BATCH_ROWS).to_pylist():
                    number += 1
                    yield number, _as_json(row)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        reason = str(error).partition("\n")[0]
        raise UserError(
            f"{file.path} is a damaged or truncated {kind} file after row {number} ({reason}). Copy it again."
        ) from None


def parquet_row_count(file: DataFile) -> int:
    next(columnar_records(file), None)  # explains a damaged file or a missing package
    return int(import_extra("pyarrow.parquet", "data", "Reading Parquet").read_metadata(str(file.path)).num_rows)


def _parquet_batches(file: DataFile) -> Iterator[Any]:
    parquet = import_extra("pyarrow.parquet", "data", "Reading Parquet")
    # Without a buffer size, pyarrow would load a whole row group, which can be the whole file.
    with parquet.ParquetFile(str(file.path), buffer_size=_READ_BUFFER, pre_buffer=False) as reader:
        rows_read = 0
        for batch in reader.iter_batches(_BATCH_ROWS, use_threads=False):
            rows_read += batch.num_rows
            file.note_progress(rows_read / max(reader.metadata.num_rows, 1))
            yield batch


def _arrow_batches(file: DataFile, pyarrow: Any) -> Iterator[Any]:
    with pyarrow.OSFile(str(file.path)) as source:
        has_index = source.read(6) == b"ARROW1"
        source.seek(0)
        if has_index:
            reader = pyarrow.ipc.open_file(source)
            for index in range(reader.num_record_batches):
                file.note_progress((index + 1) / reader.num_record_batches)
                yield reader.get_batch(index)
        else:
            for batch in pyarrow.ipc.open_stream(source):
                file.note_progress(source.tell() / source.size())
                yield batch


def _as_json(value: Any) -> Any:
    """A null field is dropped: a column's type has every field that any row has, so null means "absent"."""
    if isinstance(value, dict):
        return {
            key: child if type(child) is str else _as_json(child) for key, child in value.items() if child is not None
        }
    if isinstance(value, list):
        if value and isinstance(value[0], tuple):  # Arrow's map type
            return _as_json({str(key): child for key, child in value})
        return [_as_json(child) for child in value]
    if isinstance(value, float | Decimal):
        return None if math.isnan(value) else float(value)
    if isinstance(value, bytes):  # older writers store text as bytes
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"bytes": len(value)}
    return value if value is None or isinstance(value, str | int) else str(value)
