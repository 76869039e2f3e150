"""The records of a JSON, Parquet or Arrow file."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from knover.common.errors import UserError
from knover.data.columnar import columnar_records, parquet_row_count
from knover.data.data_file import DataFile
from knover.data.digests import Stamp
from knover.data.json_layout import IsRecord
from knover.data.json_records import json_records

T = TypeVar("T")

RECORD_CONTAINERS = ("json", "parquet", "arrow")

_record_counts: dict[tuple[object, ...], int] = {}


def read_records(file: DataFile, is_record: IsRecord, remarks: Counter[str]) -> Iterator[tuple[int, Any]]:
    """Each record, or a RowError in its place, after a number that `file.place` turns into words.

    `is_record` says whether a value is one record, which finds the records inside a wrapped or keyed JSON object.
    It is shown only the first items of long lists.
    """

    def read_whole(shard: DataFile, remarks: Counter[str]) -> Iterator[tuple[int, Any]]:
        if shard.container in ("parquet", "arrow"):
            return columnar_records(shard)
        return json_records(shard, is_record, remarks)

    if not file.selection.is_sliced:
        return read_whole(file, remarks)
    return take_slice(read_whole(file, remarks), file, lambda shard: read_whole(shard, Counter()))


def take_slice(records: Iterator[T], file: DataFile, read_whole: Callable[[DataFile], Iterator[Any]]) -> Iterator[T]:
    """This file's part of a slice that may run over several shards. `read_whole` is used to count their records."""

    def count(path: Path) -> int:
        key = (path, Stamp.of(path), file.selection.purpose, file.selection.split)
        if key not in _record_counts:
            shard = file.sibling(path)
            is_parquet = shard.container == "parquet"
            _record_counts[key] = parquet_row_count(shard) if is_parquet else sum(1 for _ in read_whole(shard))
        return _record_counts[key]

    shards = file.selection.shards or (file.path,)
    counts = [count(path) for path in shards]
    wanted = file.selection.bounds(sum(counts))
    if not wanted:
        raise UserError(
            f"{shards[0]}{file.selection.suffix} takes none of the {sum(counts):,} records. Widen the slice."
        )
    index = shards.index(file.path)
    offset = sum(counts[:index])
    start, stop = max(wanted.start - offset, 0), max(wanted.stop - offset, 0)
    return islice(records, start, stop) if start < counts[index] else iter(())
