"""The rows of some files, one after another, with each bad one named or skipped."""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from knover.common.errors import UserError, counted, some_of
from knover.data.dialogue import RowError
from knover.data.formats.base import DataFormat, Reading
from knover.data.formats.conversation import ConversationFormat
from knover.data.formats.detection import open_format
from knover.data.formats.tsv import TableFormat
from knover.data.one_pass import in_one_pass
from knover.data.remarks import Remarks
from knover.data.sharing import Sharing

logger = logging.getLogger(__name__)

T = TypeVar("T")

_BAD_ROWS_NAMED = 5
_ROWS_TRIED_AFTER_A_BAD_ONE = 100


class Cursor(NamedTuple):
    """Where the next row is."""

    file: int = 0
    row: int = 0
    data_id: int = 0


START = Cursor()

Rows = Iterator[tuple[int, int, Any]]
"""Each row, or a RowError in its place, after its line and the number of its conversation."""


class RowReader:
    def __init__(
        self,
        paths: Sequence[Path],
        reading: Reading,
        start: Cursor = START,
        is_quiet: bool = False,
        sharing: Sharing | None = None,
    ) -> None:
        self.name = some_of(map(str, paths), limit=2)
        self.cursor = start
        self.line = 0
        self.row: Any = None
        """The last row, as its format found it."""
        self.remarks = Remarks()
        """What the files hold that is not used as it stands."""
        self.holds_conversations = False
        self._paths = paths
        self._reading = reading
        self._is_quiet = is_quiet
        self._sharing = sharing
        # A file that has gone is reported when its turn comes.
        self._sizes = [path.stat().st_size if path.exists() else 0 for path in paths]
        self._format: DataFormat[Any] | None = None
        self._files_done = self._skipped = self._conversation_number = 0

    @property
    def share_read(self) -> float:
        done = sum(self._sizes[: self._files_done]) + (self._format.file.bytes_read if self._format else 0)
        return done / max(sum(self._sizes), 1)

    @property
    def source(self) -> Hashable:
        """Of the last row, and shared by the rows of one conversation. A line of JSON may hold many."""
        return self.source_at(self.line, self._conversation_number)

    def source_at(self, line: int, conversation_number: int) -> Hashable:
        """Of a row in the file that is being read."""
        assert self._format
        return self._format.file.path, line, conversation_number

    def read(self, make: Callable[[int, Any], T], prepare: Callable[[Rows], Rows] | None = None) -> Iterator[T]:
        """`make` gets each row's number and its Dialogue or Record, and may raise RowError.

        `prepare` gets each file's parsed rows first. It may read ahead, and put something else in each row's place.
        """
        first_file, rows_done, data_id = self.cursor
        has_rows = data_id > 0
        for index in range(first_file, len(self._paths)):
            self._files_done = index
            self._format = source = open_format(self._paths[index], self._reading, self.remarks)
            self.holds_conversations = isinstance(source, ConversationFormat)
            rows: Rows = ((line, source.conversations_read, row) for line, row in source.rows())
            is_parsed = False
            joins_rows = self._reading.joins_table_rows and isinstance(source, TableFormat)
            if self._reading.teachable_replies and (self.holds_conversations or joins_rows):
                rows, is_parsed = in_one_pass(source, self._reading.teachable_replies, self._sharing), True
            rows = islice(rows, rows_done, None)
            if prepare:
                rows, is_parsed = prepare(rows if is_parsed else _parsed(rows, source)), True
            for self.line, self._conversation_number, self.row in rows:
                rows_done += 1
                try:
                    if isinstance(self.row, RowError):
                        raise self.row
                    made = make(data_id, self.row if is_parsed else source.parse(self.row))
                except RowError as error:
                    self._skip(error, skipping_helps=has_rows or self._any_is_good(rows, is_parsed))
                    data_id += self._reading.numbers_bad_rows
                    self.cursor = Cursor(index, rows_done, data_id)
                    continue
                data_id += 1
                has_rows = True
                self.cursor = Cursor(index, rows_done, data_id)
                yield made
            rows_done = 0
        if not has_rows:
            reasons = [
                *self.remarks.sentences(warnings=True).values(),
                *self.remarks.sentences(warnings=False).values(),
            ]
            if self._skipped:
                reasons.insert(0, f"{self._skipped:,} bad rows were skipped")
            if reasons:
                raise UserError(f"{self.name} has no rows: {'; '.join(reasons)}.")
            if not self._reading.allows_no_rows:
                raise UserError(f"{self.name} has no rows. Add some.")
            if not self._is_quiet:
                logger.warning(f"{self.name} has no rows, so the output is empty.")

    def report(self) -> None:
        """Log what the files hold that is not used as it stands."""
        self.warn(set())
        self.inform()

    def warn(self, already_said: set[str], prefix: str = "") -> None:
        """Log the remarks that the user should act on, and add them to `already_said`."""
        for remark, sentence in self.remarks.sentences(warnings=True).items():
            if remark not in already_said:
                already_said.add(remark)
                logger.warning(f"{self.name}: {prefix}{sentence}.")

    def inform(self) -> None:
        if sentences := self.remarks.sentences(warnings=False):
            logger.info(f"{self.name}: {'; '.join(sentences.values())}.")
        if self._skipped:
            logger.warning(f"{self.name}: skipped {counted(self._skipped, 'bad row')}.")

    def _any_is_good(self, rows: Rows, is_parsed: bool) -> bool:
        """Before the job stops at its first row: whether skip_bad_rows would leave any. It uses up `rows`."""
        if self._reading.skip_bad_rows:
            return True
        assert self._format
        with suppress(UserError):
            for _, _, row in islice(rows, _ROWS_TRIED_AFTER_A_BAD_ONE):
                if not isinstance(row, RowError):
                    with suppress(RowError):
                        if not is_parsed:
                            self._format.parse(row)
                        return True
        return False

    def _skip(self, error: RowError, skipping_helps: bool) -> None:
        self._skipped += 1
        if self._reading.skip_bad_rows and (self._skipped > _BAD_ROWS_NAMED or self._is_quiet):
            return
        assert self._format
        problem = f"{self._format.file.path}, {self._format.file.place(self.line)}: {error}"
        if self._reading.skip_bad_rows:
            logger.warning(f"Skipping {problem}")
        elif skipping_helps:
            raise UserError(f"{problem} To pass over such rows, set skip_bad_rows=true.") from None
        else:
            raise UserError(problem) from None


def _parsed(rows: Rows, source: DataFormat[Any]) -> Rows:
    for line, conversation_number, row in rows:
        try:
            content = row if isinstance(row, RowError) else source.parse(row)
        except RowError as error:
            content = error
        yield line, conversation_number, content
