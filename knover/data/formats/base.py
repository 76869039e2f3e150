"""What a data format provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from knover.common.errors import Findings
from knover.data.conversation import EVERYTHING_BUT_MEDIA, THOUGHT_IN_TEXT
from knover.data.data_file import DataFile
from knover.data.dialogue import Dialogue, RowError
from knover.data.parsing.names import Names, names_for
from knover.data.record import Record
from knover.data.remarks import Remarks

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
    allows_no_rows: bool = False
    """A file with only a header is not an error, as an earlier step of a pipeline may have selected nothing."""
    allows_open_end: bool = False
    """A conversation that ends with the user's turn gives a row without a reply."""
    teachable_replies: Callable[[Dialogue], Iterable[int]] | None = None
    """For training that learns a conversation in one pass: which of a row's context turns the row can teach."""
    joins_table_rows: bool = False
    """That pass also covers a table's rows. Knover's models take those one by one, as they do numerical data."""
    abilities: frozenset[str] = EVERYTHING_BUT_MEDIA
    """What the model, or the format to be written, can take. A conversation ends before anything else."""
    skips_bad_replies: bool = False
    """A reply that is marked as bad gives no row. Otherwise its row has the label 0."""
    uses_rejected: bool = False
    """The task has a use for the rejected reply of a preference pair."""
    takes_references: bool = False
    """A record with several good replies gives one row, and they are its references. Otherwise each gives a row."""
    needs_preferences: str = ""
    """For a task that learns from rated replies only: a sentence that tells the user what the data must have."""
    keeps_every_conversation: bool = False
    """A conversation with nothing to learn gives one row without a reply, so that it can be written again."""
    keeps_label_text: bool = False
    """A table's label also goes into `Dialogue.fields` as it is, so that the name of a class can be written again."""
    field_names: str = ""
    role_names: str = ""
    task_columns: tuple[str, ...] = ()
    """The task's own columns, whose raw text goes into `Dialogue.fields`."""
    has_replies: bool = True
    """If not, as for a classifier, a record gives one row, and all its turns are the context."""
    needs_labels: bool = True
    """Otherwise a label that is not 0 or 1, such as an emotion, does no harm."""
    bos_id: int = -1

    @property
    def names(self) -> Names:
        return names_for(self.field_names, self.role_names, self.task_columns)


class DataFormat(ABC, Generic[Row]):
    """One file. Finding rows and parsing them are separate, so that resuming passes over rows cheaply."""

    abilities: frozenset[str] = frozenset({THOUGHT_IN_TEXT})
    """Which of the things that are named in conversation.py the format can write."""
    holds_marks = False
    """Whether it can write a weight, a label and a rejected version for any reply."""

    def __init__(self, file: DataFile, reading: Reading, remarks: Remarks) -> None:
        self.file = file
        self.reading = reading
        self.remarks = remarks
        self.conversations_read = 0

    @classmethod
    def recognises(cls, start: str) -> bool:
        """Whether data_format=raw should take a file that starts so for this format."""
        return False

    def resolved(self) -> "DataFormat[Any]":
        """The format that reads this file: itself, unless a table's header calls for another."""
        return self

    @abstractmethod
    def inspect(self, findings: Findings) -> set[str]:
        """Which of src, tgt, knowledge, label and the task's columns the file has, from a quick look at its start."""

    @abstractmethod
    def rows(self) -> Iterator[tuple[int, Row | RowError]]:
        """Each row with its line number. A bad one is its error, so that reading can go on."""

    @abstractmethod
    def parse(self, row: Row) -> Dialogue | Record:
        """Raises RowError."""

    @classmethod
    def lines(cls, rows: Iterable[Dialogue]) -> Iterator[str]:
        """A file of these rows, for the formats that can be written."""
        raise NotImplementedError
