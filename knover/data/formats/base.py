"""What a data format provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Generic, TypeVar

from knover.common.errors import Findings
from knover.common.reading import TextFile
from knover.data.dialogue import Dialogue
from knover.data.record import Record
from knover.data.tokenizers.base import Tokenizer

Row = TypeVar("Row")


class DataFormat(ABC, Generic[Row]):
    """Finding rows and parsing them are separate, so that resuming passes over rows cheaply."""

    def __init__(self, use_role: bool) -> None:
        self.use_role = use_role

    @abstractmethod
    def inspect(self, path: Path, findings: Findings) -> set[str]:
        """Which of src, tgt, knowledge and label the file has, from a quick look at its start."""

    @abstractmethod
    def rows(self, file: TextFile) -> Iterator[tuple[int, Row]]:
        """Each row with its line number."""

    @abstractmethod
    def parse(self, row: Row, tokenizer: Tokenizer) -> Dialogue | Record:
        """Raises RowError."""
