"""Files as a stream of examples."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from knover.common.seeds import derive_seed
from knover.config.data_options import RecordOptions
from knover.config.model_config import ModelConfig
from knover.data.batching import sample
from knover.data.builders.base import RecordBuilder
from knover.data.builders.choice import make_builder
from knover.data.dialogue import Dialogue, RowError
from knover.data.formats.base import Reading
from knover.data.message import Message, alternating
from knover.data.record import CONTEXT_TYPE, KNOWLEDGE_TYPE, Record
from knover.data.rows import START, Cursor, RowReader, Rows
from knover.data.sharing import Sharing
from knover.data.tokenizers.base import Tokenizer

logger = logging.getLogger(__name__)

_IN_FRONT = "rows have a system turn or persona in front of their context (max_knowledge_len is 0)"


@dataclass(slots=True)
class Example:
    data_id: int
    record: Record
    dialogue: Dialogue | None = None
    """The text, uncut. Numerical data has none."""
    label: int | None = None
    wrong_reply_ids: list[int] | None = None
    """Another row's reply, for a model that learns to tell them apart."""
    seed_key: tuple[object, ...] = ()
    unplaced: Dialogue | None = None
    """A conversation's row as its file has it, before the system turn and the persona found their place."""
    rejected: tuple[Record, ...] = ()
    """For a task that compares replies: the same context with each worse reply. They stay in one batch."""

    @property
    def seed(self) -> int:
        """For whatever is random about this example, such as the tokens to mask."""
        return derive_seed(*self.seed_key)


@dataclass
class DataSet:
    paths: Sequence[Path]
    reading: Reading
    tokenizer: Tokenizer
    options: RecordOptions
    architecture: ModelConfig | None = None
    needs_replies: bool = False
    most_rows: int = 0
    """Above 0, the set is a sample of its files."""
    keeps: Callable[[Hashable], bool] | None = None
    """Where training and validation share their files: whether a row's source is this set's."""
    has_reported: bool = False
    warnings_given: set[str] = field(default_factory=set)
    make_builder: Callable[[Tokenizer, RecordOptions], RecordBuilder] = make_builder
    label_of: Callable[[Dialogue], int | None] = lambda dialogue: dialogue.label
    """The task's way to read a row's label. It may raise RowError."""
    keeps_text: bool = False
    """The task makes its batches from the rows' text, and not only from their records."""
    ground: Callable[[Dialogue, RecordBuilder], Dialogue] | None = None
    """Gives a row its passages and their sources. It is set once the documents are indexed, and may raise RowError."""

    @cached_property
    def sample(self) -> Container[int] | None:
        """The rows to use, or None for all."""
        if not self.most_rows:
            return None
        whole = Reader(dataclasses.replace(self, most_rows=0), self.paths, is_quiet=True)
        data_ids = [example.data_id for example in whole]
        return set(sample(data_ids, self.most_rows)) if len(data_ids) > self.most_rows else None

    def __iter__(self) -> Iterator[Example]:
        reader = Reader(self, self.paths)
        yield from reader
        reader.report()


class Reader:
    """One pass over a data set's files, from `start` on.

    With `sharing`, every rank gets all the examples and tokenizes only its share. All must then read equally far.
    """

    def __init__(
        self,
        data: DataSet,
        paths: Sequence[Path],
        start: Cursor = START,
        is_quiet: bool = False,
        sharing: Sharing | None = None,
    ) -> None:
        self.rows = RowReader(paths, data.reading, start, is_quiet or data.has_reported, sharing)
        self._data = data
        self._sharing = sharing
        self._builder = data.make_builder(data.tokenizer, data.options)
        # With sharing, `_builder` and `_remarks` count this rank's share of a chunk, which is then added to the totals.
        self._totals = data.make_builder(data.tokenizer, data.options) if sharing else self._builder
        self._remarks: Counter[str] = Counter() if sharing else self.rows.remarks

    @property
    def cursor(self) -> Cursor:
        return self.rows.cursor

    def __iter__(self) -> Iterator[Example]:
        if self._sharing:
            made = self.rows.read(_numbered, prepare=self._made_by_all_ranks)
        else:
            made = self.rows.read(lambda data_id, content: self._example(data_id, content, self.rows.source))
        examples, chosen = filter(None, made), self._data.sample
        return examples if chosen is None else (example for example in examples if example.data_id in chosen)

    def report(self) -> None:
        """Log, once for each data set, what was read, cut and left out."""
        if not self._data.has_reported:
            self._data.has_reported = True
            self._totals.inform(self.rows.name, "rows")
            self.rows.inform()
            self._totals.warn(self.rows.name, "rows", self._data.warnings_given)
            self.rows.warn(self._data.warnings_given)
            if self._data.sample is not None:
                logger.info(f"{self.rows.name}: only {self._data.most_rows:,} rows are scored (max_eval_rows).")

    def warn_so_far(self) -> None:
        """Give the warnings that the rows read so far call for, so that they come before training and not after it."""
        if not self._data.has_reported:
            self._totals.warn(self.rows.name, "rows read so far", self._data.warnings_given)
            self.rows.warn(self._data.warnings_given, prefix="so far, ")

    def _made_by_all_ranks(self, rows: Rows) -> Rows:
        """In each row's place, its example without a number, or its RowError."""
        assert self._sharing
        for (line, conversation_number, _), made in self._sharing.map(self._example_to_send, rows, self._add_up_counts):
            yield line, conversation_number, made

    def _example_to_send(self, row: tuple[int, int, Any]) -> Example | RowError | None:
        line, conversation_number, content = row
        if isinstance(content, RowError):
            return content
        try:
            example = self._example(0, content, self.rows.source_at(line, conversation_number))
        except RowError as error:
            return error
        if example and not self._data.keeps_text:
            example.dialogue = example.unplaced = None
        return example

    def _add_up_counts(self) -> None:
        assert self._sharing
        for counts, remarks in self._sharing.gather((self._builder.counts, self._remarks)):
            self._totals.add_counts(counts)
            self.rows.remarks.update(remarks)
        self._builder.clear_counts()
        self._remarks = Counter()

    def _example(self, data_id: int, content: Dialogue | Record, source: Hashable) -> Example | None:
        if isinstance(content, Dialogue):
            if self._data.keeps and not self._data.keeps(source):
                return None
            if self._data.ground:
                if not (self.rows.holds_conversations or self._data.options.max_knowledge_len):
                    content = dataclasses.replace(content, knowledge=None)  # a table's column is then left out
                content = self._data.ground(content, self._builder)
            is_placed = self.rows.holds_conversations or bool(content.sources)
            dialogue = self._builder.placed(content, stays=bool(content.sources)) if is_placed else content
            if len(dialogue.context) > len(content.context) and not content.sources:
                self._remarks[_IN_FRONT] += 1
            record = self._builder.build(dialogue)
            if self._data.reading.teachable_replies:
                record = self._builder.excluding_unlearnt(record, dialogue)
            example = Example(data_id, record, dialogue, self._data.label_of(content))
            example.unplaced = content if is_placed else None
            if self._data.reading.uses_rejected:
                example.rejected = self._rejected_records(dialogue, example.label)
        else:
            example = Example(data_id, content)
        if self._data.needs_replies and not example.record.reply_ids:
            raise RowError("expected a reply after the last BOS, found none.")
        # From plain text, a builder makes no id that the conf's checks have not allowed for.
        may_be_out_of_range = example.dialogue is None or example.dialogue.knowledge or example.record.role_ids
        if may_be_out_of_range and self._data.architecture:
            check_ids(example.record, self._data.architecture, self._data.tokenizer)
        self._builder.count(example.record)
        return example

    def _rejected_records(self, dialogue: Dialogue, label: int | None) -> tuple[Record, ...]:
        rejected = dialogue.reply.rejected if dialogue.reply else ()
        if not rejected:
            if label is None and self._data.reading.needs_preferences:
                self._remarks["replies are not rated, and are context only"] += 1
            return ()
        if len(rejected) > 1:
            self._remarks["pairs go on after their first differing reply, and only that one is compared"] += 1
        record = self._builder.build(dataclasses.replace(dialogue, reply=rejected[0]))
        self._builder.count(record)
        return (record,)


def _numbered(data_id: int, example: Example | None) -> Example | None:
    if example:
        example.data_id = data_id
    return example


def dialogue_of(record: Record, tokenizer: Tokenizer) -> Dialogue:
    """Numerical data has no text but what its ids spell."""

    def turns(type_id: int) -> tuple[Message, ...]:
        return tuple(tokenizer.turn_of(ids, role) for ids, role in record.turns_with_roles(type_id, tokenizer.eos_id))

    reply_ids = tokenizer.without_ending(tuple(record.reply_ids))
    reply = tokenizer.turn_of(reply_ids, record.role_ids[-1] if record.role_ids else None)
    return Dialogue(alternating(turns(CONTEXT_TYPE)), reply, turns(KNOWLEDGE_TYPE) or None)


def check_ids(record: Record, config: ModelConfig, tokenizer: Tokenizer) -> None:
    """Raise RowError for an id that the model has no embedding for."""
    for what, ids, size, source in (
        ("token id", record.token_ids, tokenizer.size, "the tokenizer's size"),
        ("type id", record.type_ids if config.type_vocab_size else None, config.type_vocab_size, "type_vocab_size"),
        ("position", record.pos_ids, config.max_position_embeddings, "max_position_embeddings"),
        ("role", record.role_ids, config.role_type_size, "role_type_size"),
    ):
        if ids and max(ids) >= size:
            raise RowError(f"expected each {what} to be below {size} ({source}), found {max(ids)}.")
