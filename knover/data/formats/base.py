"""What a data format provides."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from knover.common.errors import Findings
from knover.data.data_file import DataFile
from knover.data.dialogue import Dialogue, RowError
from knover.data.record import Record

Row = TypeVar("Row")


@dataclass(frozen=True)
class Reading:
    """How a job wants its files read."""

    data_format: str = "raw"
    encoding: str = ""
    use_role: bool = False
    reply_turns: str = "auto"
    skip_bad_rows: bool = False
    numbers_bad_rows: bool = False
    """A skipped row keeps its data_id, so that the output lines up with the input."""
    allows_open_end: bool = False
    """A conversation that ends with the user's turn gives a row without a reply."""
    turns_kept: Callable[[Dialogue], int] | None = None
    """For a model that learns its earlier turns too: how many of a row's context turns fit its budget."""
    learns_both_speakers: bool = False
    """Those earlier turns include the other speaker's."""
    needs_labels: bool = True
    """Otherwise a label that is not 0 or 1, such as an emotion, does no harm."""
    bos_id: int = -1


class DataFormat(ABC, Generic[Row]):
    """One file. Finding rows and parsing them are separate, so that resuming passes over rows cheaply."""

    def __init__(self, file: DataFile, reading: Reading, remarks: Counter[str]) -> None:
        self.file = file
        self.reading = reading
        self.remarks = remarks
        self.conversations_read = 0

    @classmethod
    def recognises(cls, start: str) -> bool:
        """Whether data_format=raw should take a file that starts so for this format."""
        return False

    @abstractmethod
    def inspect(self, findings: Findings) -> set[str]:
        """Which of src, tgt, knowledge and label the file has, from a quick look at its start."""

    @abstractmethod
    def rows(self) -> Iterator[tuple[int, Row | RowError]]:
        """Each row with its line number. A bad one is its error, so that reading can go on."""

    @abstractmethod
    def parse(self, row: Row) -> Dialogue | Record:
        """Raises RowError."""

    @classmethod
    def lines(cls, rows: Sequence[Dialogue]) -> Iterator[str]:
        """A file of these rows, for the formats that can be written."""
        raise NotImplementedError
