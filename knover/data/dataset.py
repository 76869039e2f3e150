"""Files as a stream of examples."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from knover.common.errors import UserError, some_of
from knover.common.reading import TextFile
from knover.common.registry import DATA_FORMATS
from knover.config.architecture import Architecture
from knover.config.data_options import RecordOptions
from knover.data.builders.choice import make_builder
from knover.data.dialogue import Dialogue, RowError
from knover.data.formats.base import DataFormat
from knover.data.record import Record
from knover.data.tokenizers.base import Tokenizer

logger = logging.getLogger(__name__)

_HIGH_UNKNOWN_RATE = 0.05


class Cursor(NamedTuple):
    """Where the next row is."""

    file: int = 0
    row: int = 0
    data_id: int = 0


@dataclass(slots=True)
class Example:
    data_id: int
    record: Record
    dialogue: Dialogue | None = None
    """The text, uncut. Numerical data has none."""
    label: int | None = None
    wrong_reply_ids: list[int] | None = None
    """Another row's reply, for a model that learns to tell them apart."""
    seed: int = 0
    """For whatever is random about this example, such as the tokens to mask."""


class DataSet:
    def __init__(
        self,
        paths: Sequence[Path],
        data_format: str,
        tokenizer: Tokenizer,
        options: RecordOptions,
        architecture: Architecture | None = None,
        needs_replies: bool = False,
    ) -> None:
        self.paths = list(paths)
        self.format: DataFormat[Any] = DATA_FORMATS.load(data_format)(options.use_role)
        self.tokenizer = tokenizer
        self.options = options
        self.architecture = architecture
        self.needs_replies = needs_replies
        self.has_reported = False

    def __iter__(self) -> Iterator[Example]:
        reader = Reader(self, self.paths)
        yield from reader
        reader.report()

    @property
    def name(self) -> str:
        return some_of(map(str, self.paths), limit=2)


class Reader:
    """One pass over a data set's files, from `start` on."""

    def __init__(self, data: DataSet, paths: Sequence[Path], start: Cursor = Cursor()) -> None:  # noqa: B008
        self.cursor = start
        self._data = data
        self._files = [TextFile(path) for path in paths]
        self._sizes = [path.stat().st_size for path in paths]
        self._builder = make_builder(data.tokenizer, data.options)
        self._counts: Counter[str] = Counter()

    @property
    def share_read(self) -> float:
        index = self.cursor.file
        return (sum(self._sizes[:index]) + self._files[index].bytes_read) / max(sum(self._sizes), 1)

    def __iter__(self) -> Iterator[Example]:
        first_file, rows_done, data_id = self.cursor
        for index in range(first_file, len(self._files)):
            file = self._files[index]
            for line, row in islice(self._data.format.rows(file), rows_done, None):
                try:
                    example = self._example(data_id, self._data.format.parse(row, self._data.tokenizer))
                except RowError as error:
                    raise UserError(f"{file.path}, line {line}: {error}") from None
                rows_done += 1
                data_id += 1
                self.cursor = Cursor(index, rows_done, data_id)
                yield example
            rows_done = 0
        if not data_id:
            raise UserError(f"{self._data.name} has no rows. Check the path, or add some.")

    def report(self) -> None:
        """Log, once for each data set, what was read and what was cut."""
        if self._data.has_reported or not self._counts:
            return
        self._data.has_reported = True
        unknown_rate = self._counts["unknown"] / self._counts["tokens"]
        logger.info(
            f"{self._data.name}: read {self._counts['rows']:,} rows, {unknown_rate:.2%} unknown tokens; "
            f"{self._builder.describe_cuts()}."
        )
        if unknown_rate > _HIGH_UNKNOWN_RATE:
            logger.warning(
                f"{self._data.name}: {unknown_rate:.0%} of the tokens are unknown. Does the tokenizer suit it?"
            )

    def _example(self, data_id: int, content: Dialogue | Record) -> Example:
        if isinstance(content, Dialogue):
            example = Example(data_id, self._builder.build(content), content, content.label)
        else:
            example = Example(data_id, content)
        record = example.record
        if self._data.needs_replies and not record.reply_ids:
            raise RowError("expected a reply after the last BOS, found none.")
        if self._data.architecture:
            check_ids(record, self._data.architecture, self._data.tokenizer)
        self._counts["rows"] += 1
        self._counts["tokens"] += len(record)
        self._counts["unknown"] += record.token_ids.count(self._data.tokenizer.unk_id)
        return example


def check_ids(record: Record, shape: Architecture, tokenizer: Tokenizer) -> None:
    """Raise RowError for an id that the model has no embedding for."""
    for what, ids, size, source in (
        ("token id", record.token_ids, tokenizer.size, "the tokenizer's size"),
        ("type id", record.type_ids if shape.type_vocab_size else None, shape.type_vocab_size, "type_vocab_size"),
        ("position", record.pos_ids, shape.max_position_embeddings, "max_position_embeddings"),
        ("role", record.role_ids, shape.role_type_size, "role_type_size"),
    ):
        if ids and max(ids) >= size:
            raise RowError(f"expected each {what} to be below {size} ({source}), found {max(ids)}.")
