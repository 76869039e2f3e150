"""A corpus in memory, for the tools that rewrite one."""

import logging
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from knover.common.errors import UserError
from knover.common.registry import DATA_FORMATS
from knover.common.writing import replacing
from knover.config.schema import option
from knover.data.dataset import dialogue_of
from knover.data.dialogue import Dialogue
from knover.data.formats.base import Reading
from knover.data.increments import Increment, content_of, increments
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
        choices=("tsv", "csv", "messages", "sharegpt", "alpaca", "parlai", "convai2", "dailydialog"),
    )


def read_corpus(plan: ToolPlan) -> Iterator[tuple[Hashable, Dialogue]]:
    """Each row after its source."""
    reader = RowReader(plan.paths, reading_of(plan.options))
    for row in reader.read(lambda _, row: row):
        yield reader.source, row
    reader.report()


def turns_of(reader: RowReader, tokenizer: Tokenizer | None = None) -> Iterator[Increment]:
    """The turns that each row adds, as text. Tokenized and numerical data need the tokenizer."""

    def as_dialogue(_: int, row: Any) -> Any:
        return dialogue_of(row, tokenizer) if tokenizer and not isinstance(row, Dialogue) else row

    yield from increments(reader.read(as_dialogue), tokenizer.text_of if tokenizer else content_of)
    reader.report()


def write_corpus(rows: Sequence[Dialogue], data_format: str, path: Path) -> None:
    """Then read it back, and say if the format could not hold the rows as they were."""
    with replacing(path) as file:
        file.writelines(f"{line}\n" for line in DATA_FORMATS.load(data_format).lines(rows))
    if not path.is_file():
        return
    reader = RowReader([path], Reading(data_format, use_role=True, skip_bad_rows=True), is_quiet=True)
    try:
        written = Counter(reader.read(lambda _, row: _essence(row)))
    except UserError:
        written = Counter()
    given = Counter(map(_essence, rows))
    if lost := (given - written).total():
        logger.warning(
            f"{path}: {lost:,} of the {len(rows):,} rows do not read back as they were. "
            f"{data_format} may have no place for their line breaks, knowledge, roles or labels, "
            "or their replies are the user's: for those, set reply_turns=all."
        )
    if data_format not in ("messages", "sharegpt") and any(not turn.is_learnt for row in rows for turn in row.context):
        logger.warning(f"{path} cannot mark replies of weight 0. Train a chat model on it with last_turn_only=true.")
    if added := max(written.total() - given.total(), 0):
        logger.warning(
            f"{path} gives {added:,} more rows than its source, since {data_format} cannot mark a turn as context."
        )


def _essence(row: Dialogue) -> int:
    parts = (row.context, [row.reply], [item for item in row.background() if item.content])
    return hash((row.label, *(tuple((turn.content, turn.role_id) for turn in part if turn) for part in parts)))
