"""The rows of some files, one after another, with each bad one named or skipped."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from knover.common.errors import UserError, some_of
from knover.data.dialogue import RowError
from knover.data.formats.base import DataFormat, Reading
from knover.data.formats.conversation import ConversationFormat
from knover.data.formats.detection import open_format

logger = logging.getLogger(__name__)

T = TypeVar("T")

_BAD_ROWS_NAMED = 5


class Cursor(NamedTuple):
    """Where the next row is."""

    file: int = 0
    row: int = 0
    data_id: int = 0


START = Cursor()


class RowReader:
    def __init__(self, paths: Sequence[Path], reading: Reading, start: Cursor = START, is_quiet: bool = False) -> None:
        self.name = some_of(map(str, paths), limit=2)
        self.cursor = start
        self.line = 0
        self.row: Any = None
        """The last row, as its format found it."""
        self.remarks: Counter[str] = Counter()
        """What the files hold that is not used as it stands."""
        self.holds_conversations = False
        self._paths = paths
        self._reading = reading
        self._is_quiet = is_quiet
        # A file that has gone is reported when its turn comes.
        self._sizes = [path.stat().st_size if path.exists() else 0 for path in paths]
        self._format: DataFormat[Any] | None = None
        self._files_done = self._skipped = 0

    @property
    def share_read(self) -> float:
        done = sum(self._sizes[: self._files_done]) + (self._format.file.bytes_read if self._format else 0)
        return done / max(sum(self._sizes), 1)

    @property
    def source(self) -> Hashable:
        """Of the last row, and shared by the rows of one conversation. A line of JSON may hold many."""
        assert self._format
        return self._format.file.path, self.line, self._format.conversations_read

    def read(self, make: Callable[[int, Any], T]) -> Iterator[T]:
        """`make` gets each row's number and its Dialogue or Record, and may raise RowError."""
        first_file, rows_done, data_id = self.cursor
        has_rows = data_id > 0
        for index in range(first_file, len(self._paths)):
            self._files_done = index
            self._format = source = open_format(self._paths[index], self._reading, self.remarks)
            self.holds_conversations = isinstance(source, ConversationFormat)
            for self.line, self.row in islice(source.rows(), rows_done, None):
                rows_done += 1
                try:
                    if isinstance(self.row, RowError):
                        raise self.row
                    made = make(data_id, source.parse(self.row))
                except RowError as error:
                    self._skip(f"{source.file.path}, {source.file.place(self.line)}: {error}")
                    data_id += self._reading.numbers_bad_rows
                    self.cursor = Cursor(index, rows_done, data_id)
                    continue
                data_id += 1
                has_rows = True
                self.cursor = Cursor(index, rows_done, data_id)
                yield made
            rows_done = 0
        if not has_rows:
            reasons = [f"{self._skipped:,} bad rows were skipped"] * bool(self._skipped) + self._described_remarks()
            raise UserError(f"{self.name} has no rows" + (f": {'; '.join(reasons)}." if reasons else ". Add some."))

    def report(self) -> None:
        if self._described_remarks():
            logger.info(f"{self.name}: {'; '.join(self._described_remarks())}.")
        if self._skipped:
            logger.warning(f"{self.name}: skipped {self._skipped:,} bad row{'s' * (self._skipped > 1)}.")

    def _described_remarks(self) -> list[str]:
        return [f"{count:,} {what}" for what, count in self.remarks.most_common() if count]

    def _skip(self, problem: str) -> None:
        if not self._reading.skip_bad_rows:
            raise UserError(f"{problem} To pass over such rows, set skip_bad_rows=true.") from None
        self._skipped += 1
        if self._skipped <= _BAD_ROWS_NAMED and not self._is_quiet:
            logger.warning(f"Skipping {problem}")
