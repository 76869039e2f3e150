"""The results of an evaluation for each row, and the file that stores them."""

import json
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, islice, pairwise
from pathlib import Path
from typing import Any

from knover.common.errors import UserError, counted
from knover.common.reading import TextFile
from knover.common.writing import metrics_json, replacing
from knover.data.dialogue import Dialogue
from knover.data.groups import Groups
from knover.data.increments import CurrentTurns, Increment, TextOf, common_length, content_of, increment_of
from knover.data.prefix import Prefix

ROWS_FILE = "evaluation_rows.jsonl"
FORMAT_VERSION = 2
DISTRACTORS = 9
"""How many wrong replies a reranker ranks the right one among."""

_MOST_TURNS_COPIED = 64
_MOST_CHARACTERS_REPEATED = 1000


@dataclass
class Row:
    """A field that is None or empty was not measured. docs/formats.md explains the fields."""

    data_id: int
    context: Sequence[str]
    reference: str
    knowledge: list[str] = field(default_factory=list)
    label: int | None = None
    dialogue: int = 0
    other_references: list[str] = field(default_factory=list)

    nats: float | None = None
    tokens: int = 0
    bytes: int = 0
    is_cut: bool | None = None
    is_lossy: bool | None = None
    has_latent: bool | None = None
    marginal_nats: float | None = None
    altered_nats: dict[str, float] = field(default_factory=dict)

    response: str | None = None
    is_unfinished: bool | None = None
    candidates: list[dict[str, Any]] = field(default_factory=list)
    similarity_model: str | None = None
    similarities: dict[str, float] = field(default_factory=dict)

    pair_score: float | None = None
    distractor_scores: list[float] = field(default_factory=list)

    pair_margins: list[float] = field(default_factory=list)
    reward_margins: list[float] = field(default_factory=list)

    true_label: str | None = None
    predicted_label: str | None = None

    sources: list[dict[str, Any]] = field(default_factory=list)
    document_rank: int | None = None
    has_document: bool | None = None

    overlaps: dict[str, bool] = field(default_factory=dict)

    @property
    def references(self) -> list[str]:
        return [self.reference, *self.other_references]

    def take_candidates(self, best_first: list[dict[str, Any]]) -> None:
        self.response = best_first[0]["response"]
        self.is_unfinished = best_first[0].get("demoted") == "unfinished"
        self.candidates = [dict(candidate) for candidate in best_first]
        for candidate in self.candidates:
            if isinstance(token_ids := candidate.pop("response_token_ids", None), list | tuple):
                candidate["length"] = len(token_ids)


class RowMaker:
    """Makes the rows of a file, in order. The rows of a long dialogue share one list of turns."""

    def __init__(self, text_of: TextOf = content_of) -> None:
        self._text_of = text_of
        self._before: Dialogue | None = None
        self._turns: list[str] = []
        self._knowledge: list[str] = []

    def make(self, data_id: int, dialogue: Dialogue) -> Row:
        before, self._before = self._before, dialogue
        self._turns = _extended(self._turns, increment_of(dialogue, before, self._text_of))
        if not before or before.system != dialogue.system or before.knowledge != dialogue.knowledge:
            self._knowledge = [self._text_of(item) for item in dialogue.background() if item.content]
        length = len(dialogue.context)
        reference = self._turns[length] if len(self._turns) > length else ""
        row = Row(data_id, _first_turns(self._turns, length), reference, self._knowledge, dialogue.label)
        if dialogue.conversation:
            row.other_references = list(dialogue.conversation.references_of(dialogue))
        return row


def _extended(turns: list[str], increment: Increment) -> list[str]:
    """Earlier rows are views of `turns`, so it may grow but not otherwise change."""
    if increment.kept < len(turns):
        turns = turns[: increment.kept]
    turns += increment.added
    return turns


def _first_turns(turns: list[str], length: int) -> Sequence[str]:
    return turns[:length] if length <= _MOST_TURNS_COPIED else Prefix(turns, length)


def row_increments(rows: Iterable[Row]) -> Iterator[Increment]:
    """What each row adds to the one before it. An empty reference does not count as a turn."""
    before = Row(0, [], "")
    for row in rows:
        context, earlier = row.context, before.context
        if isinstance(context, Prefix) and isinstance(earlier, Prefix) and context.whole is earlier.whole:
            kept = min(len(context), len(earlier) + bool(before.reference))
        else:
            kept = common_length(context, chain(earlier, filter(None, [before.reference])))
        yield Increment(kept, [*context[kept:], *filter(None, [row.reference])])
        before = row


def row_hashes(rows: Iterable[Row], normalise: Callable[[str], str] = str) -> Iterator[list[int]]:
    """For each row, hashes of its turns without the last two, without the last one, and in full."""
    current = CurrentTurns(normalise)
    for increment in row_increments(rows):
        current.advance(increment)
        yield current.hashes[-3:]


def number_dialogues(rows: Sequence[Row], sources: Sequence[Hashable]) -> None:
    """Rows belong to one dialogue if they have the same source, or if one continues another anywhere in the file."""
    groups = Groups(len(rows))
    hashes = list(row_hashes(rows))
    index_by_hash = {own[-1]: index for index, own in enumerate(hashes)}
    for index, row in enumerate(rows):
        if index and (sources[index] == sources[index - 1] or _continues(row, rows[index - 1])):
            groups.join(index, index - 1)
        elif len(row.context) > 1:
            two_turns_shorter, one_turn_shorter, _ = hashes[index]
            groups.join(index, index_by_hash.get(one_turn_shorter, index_by_hash.get(two_turns_shorter, index)))
    for number, members in enumerate(groups.members()):
        for index in members:
            rows[index].dialogue = number


def _continues(row: Row, before: Row) -> bool:
    """By the last turns alone, since some files drop the oldest ones."""
    if row.label is not None and row.context == before.context:  # right and wrong replies to one context
        return True
    if len(row.context) == len(before.context) == 1:  # a file that keeps only the last turn
        return row.context[0] == before.reference
    return bool(before.context) and (before.context[-1], before.reference) in pairwise(row.context[-3:])


def write_rows(rows: Sequence[Row], folder: Path) -> None:
    """Long text that the previous row has too is not written again, or the file would grow quadratically."""
    with replacing(folder / ROWS_FILE) as file:
        file.write(json.dumps({"format_version": FORMAT_VERSION, "rows": len(rows)}) + "\n")
        previous_knowledge = None
        for row, increment in zip(rows, row_increments(rows), strict=True):
            content = {name: value for name, value in vars(row).items() if value not in (None, [], {})}
            if _is_long(islice(row.context, increment.kept)):
                del content["context"]
                content |= {"turns_from_previous": increment.kept, "further_context": row.context[increment.kept :]}
            else:
                content["context"] = list(row.context)
            if row.knowledge == previous_knowledge and _is_long(row.knowledge):
                del content["knowledge"]
                content["knowledge_from_previous"] = True
            previous_knowledge = row.knowledge
            file.write(metrics_json(content) + "\n")


def _is_long(texts: Iterable[str]) -> bool:
    return any(total > _MOST_CHARACTERS_REPEATED for total in accumulate(len(text) + 1 for text in texts))


def read_rows(path: Path) -> list[Row]:
    """Version 1 is version 2 without the fields that refer to the previous row."""
    header: dict[str, Any] | None = None
    rows: list[Row] = []
    turns: list[str] = []
    for number, line in TextFile(path):
        if not line.strip():
            continue
        try:
            content = _restore_nan(json.loads(line))
            if header is None:
                header = {"rows": content["rows"]}
                if content["format_version"] > FORMAT_VERSION:
                    raise UserError(f"{path} was written by a newer knover. Upgrade to read it.")
                continue
            kept = content.pop("turns_from_previous", 0)
            context = content.pop("further_context" if kept else "context")
            if not 0 <= kept <= len(turns) or not isinstance(context, list):
                raise ValueError
            if content.pop("knowledge_from_previous", False):
                content["knowledge"] = rows[-1].knowledge
            turns = _extended(turns, Increment(kept, [*context, *filter(None, [content["reference"]])]))
            rows.append(Row(context=_first_turns(turns, kept + len(context)), **content))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise UserError(f"{path}, line {number}: not what an evaluation writes. Evaluate again.") from None
    if not header or len(rows) != header["rows"]:
        raise UserError(f"{path} is not whole: it has {counted(len(rows), 'row')}. Copy it again, or evaluate again.")
    return rows


def _restore_nan(value: Any) -> Any:
    """A number that was not finite is stored as null."""
    if isinstance(value, dict):
        return {name: _restore_nan(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_restore_nan, value))
    return math.nan if value is None else value
