"""A data file, and the container that its records are stored in."""

import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Literal

from knover.common.errors import UserError
from knover.common.reading import TextFile
from knover.data.selection import SelectedPath, selection_of

Container = Literal["text", "json", "parquet", "arrow", "xlsx"]

_BINARY_CONTAINERS: dict[bytes, Container] = {
    b"PAR1": "parquet",
    b"ARROW1": "arrow",
    b"\xff\xff\xff\xff": "arrow",  # the streaming form, which the datasets library saves
    b"PK\x03\x04": "xlsx",
}
_START_LENGTH = 1 << 16
_JSON_START = re.compile(r"""^\s*(\{\s*(["'“}]|$)|\[\s*([\[{"\]]|$))""", re.MULTILINE)
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}


class DataFile(TextFile):
    """Iterating over it gives lines of text. `knover.data.records` reads the records of any container."""

    def __init__(self, path: Path, encoding: str = "") -> None:
        super().__init__(path, encoding)
        self.selection = selection_of(path)
        self.place: Callable[[int], str] = "line {}".format
        """Where a record is, for a message, from the number that came with it. Its reader may replace this."""

    @cached_property
    def container(self) -> Container:
        """How the records are stored. The content decides, since names are often wrong or missing."""
        try:
            with self.path.open("rb") as file:
                first_bytes = file.read(8)
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror}. Check the path.") from None
        for magic, container in _BINARY_CONTAINERS.items():
            if first_bytes.startswith(magic):
                return container
        if _JSON_START.match(self.start) or (self.has_json_name and _JSON_START.search(self.start)):
            return "json"
        return "text"

    @property
    def has_json_name(self) -> bool:
        return Path(self.path.name.lower().removesuffix(".gz")).suffix in _JSON_SUFFIXES

    @cached_property
    def start(self) -> str:
        """The first text of the file, without leading white space."""
        blocks = (block.lstrip() for block in self.blocks(_START_LENGTH))
        return next(filter(None, blocks), "")

    def sibling(self, path: Path) -> "DataFile":
        """Another file of the same source, without the slice."""
        return DataFile(SelectedPath.of(path, self.selection._replace(start="", stop="")), self._encoding or "")

    def note_progress(self, share: float) -> None:
        """Set `bytes_read`, for a reader that does not go through the text."""
        self._position = int(share * self.path.stat().st_size)
