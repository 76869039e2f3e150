"""Reading a corpus and writing it again, for the data tools."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from knover.common.errors import UserError, counted
from knover.common.registry import DATA_FORMATS
from knover.common.writing import replacing
from knover.config.schema import option
from knover.data.dataset import dialogue_of
from knover.data.dialogue import Dialogue
from knover.data.formats.base import Reading
from knover.data.formats.tsv import TableFormat
from knover.data.increments import CurrentTurns, Increment, content_of, increment_of, increments
from knover.data.rows import RowReader
from knover.data.tokenizers.base import Tokenizer
from knover.planning.data_plan import reading_of
from knover.planning.plan import ToolPlan

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class WritingOptions:
    """Writing data"""

    output_format: str = option(
        "",
        "The format to write. Unset: convert_data goes by the output's suffix, and split_data keeps the input's.",
        choices=("tsv", "csv", "messages", "sharegpt", "alpaca", "parlai", "convai2", "dailydialog", "turns"),
    )


def read_corpus(
    plan: ToolPlan, output_format: str = "", keeps_reply_lists: bool = False
) -> Iterator[tuple[Hashable, Dialogue]]:
    """Each row after its source. With `output_format`, all that can be written in that format, and no more.

    With `keeps_reply_lists`, a record that lists several replies stays one row, if that format has a place for them.
    """
    reading = reading_of(plan.options)
    if output_format:
        reading = _for_writing(reading, output_format, keeps_reply_lists)
    reader = RowReader(plan.paths, reading)
    for row in reader.read(lambda _, row: row):
        yield reader.source, row
    reader.report()


def _for_writing(reading: Reading, data_format: str, keeps_reply_lists: bool) -> Reading:
    writer = DATA_FORMATS.load(data_format)
    return dataclasses.replace(
        reading,
        abilities=writer.abilities,
        keeps_every_conversation=writer.holds_marks,
        takes_references=keeps_reply_lists and writer.holds_marks,
        keeps_label_text=issubclass(writer, TableFormat),
    )


def turns_of(reader: RowReader, tokenizer: Tokenizer | None = None) -> Iterator[Increment]:
    """The turns that each row adds, as text. Tokenized and numerical data need the tokenizer."""

    def as_dialogue(_: int, row: Any) -> Any:
        return dialogue_of(row, tokenizer) if tokenizer and not isinstance(row, Dialogue) else row

    yield from increments(reader.read(as_dialogue), tokenizer.text_of if tokenizer else content_of)
    reader.report()


def write_corpus(rows: Iterable[Dialogue], data_format: str, path: Path) -> int:
    """Write the rows and return their number. Then read them back, and warn if the format could not hold them."""
    writer = DATA_FORMATS.load(data_format)
    given = _Fingerprints()
    with replacing(path) as file:
        file.writelines(f"{line}\n" for line in writer.lines(map(given.add, rows)))
    count = given.counts.total()
    if not path.is_file():  # a pipe cannot be read back
        return count

    written = _Fingerprints()
    reading = Reading(data_format, use_role=True, skip_bad_rows=True, needs_labels=False)
    reading = _for_writing(reading, data_format, keeps_reply_lists=True)
    with suppress(UserError):
        for row in RowReader([path], reading, is_quiet=True).read(lambda _, row: row):
            written.add(row)
    if lost := (given.counts - written.counts).total():
        logger.warning(
            f"{path}: reading it back changes {lost:,} of {counted(count, 'row')}. "
            f"{data_format} may have no place for their line breaks, knowledge, roles or labels, "
            "or their replies are the user's: for those, set reply_turns=all."
        )
    if given.has_unlearnt_replies and not writer.holds_marks:
        remedy = "Train a chat model on it with last_turn_only=true, or write" if reading.keeps_label_text else "Write"
        logger.warning(f"{path} cannot mark replies of weight 0. {remedy} messages instead.")
    if (added := written.counts.total() - count) > 0:
        logger.warning(
            f"{path} gives {added:,} more rows than its source, since {data_format} cannot mark a turn as context."
        )
    return count


class _Fingerprints:
    """A hash of each row, in time that is linear in a dialogue's length."""

    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()
        self.has_unlearnt_replies = False
        self._turns = CurrentTurns()
        self._last: Dialogue | None = None

    def add(self, row: Dialogue) -> Dialogue:
        increment = increment_of(row, self._last, lambda turn: f"{turn.role_id} {turn.content}")
        self._turns.advance(increment)
        self._last = row
        background = tuple(item.content for item in row.background() if item.content)
        self.counts[hash((self._turns.hashes[-1], row.label, background))] += 1
        if row.conversation and not all(turn.is_learnt for turn in row.context[increment.kept :]):
            self.has_unlearnt_replies = True
        return row
