"""What an evaluation finds out about each row, and the file that keeps it."""

import json
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from knover.common.errors import UserError
from knover.common.reading import TextFile
from knover.common.writing import metrics_json, replacing
from knover.data.dialogue import Dialogue
from knover.data.groups import Groups
from knover.data.message import Message

ROWS_FILE = "evaluation_rows.jsonl"
FORMAT_VERSION = 1
DISTRACTORS = 9
"""How many wrong replies a reranker ranks the right one among."""


@dataclass
class Row:
    """None, or empty, is not measured. docs/formats.md explains the fields."""

    data_id: int
    context: list[str]
    reference: str
    knowledge: list[str] = field(default_factory=list)
    label: int | None = None
    dialogue: int = 0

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

    pair_score: float | None = None
    distractor_scores: list[float] = field(default_factory=list)

    overlaps: dict[str, bool] = field(default_factory=dict)

    @classmethod
    def of(
        cls, data_id: int, dialogue: Dialogue, text_of: Callable[[Message], str] = lambda turn: turn.content
    ) -> "Row":
        return cls(
            data_id,
            list(map(text_of, dialogue.context)),
            text_of(dialogue.reply) if dialogue.reply else "",
            [text_of(item) for item in dialogue.background() if item.content],
            dialogue.label,
        )

    @property
    def turns(self) -> tuple[str, ...]:
        return (*self.context, self.reference)

    def take_candidates(self, best_first: list[dict[str, Any]]) -> None:
        self.response = best_first[0]["response"]
        self.is_unfinished = best_first[0].get("demoted") == "unfinished"
        self.candidates = [
            {name: value for name, value in candidate.items() if name != "response_token_ids"}
            for candidate in best_first
        ]


def number_dialogues(rows: Sequence[Row], sources: Sequence[Hashable]) -> None:
    """Rows are of one dialogue if they have one source, or one carries on from another, next to it or not."""
    groups = Groups(len(rows))
    by_turns = {row.turns: index for index, row in enumerate(rows)}
    for index, row in enumerate(rows):
        if index and (sources[index] == sources[index - 1] or _follows(row, rows[index - 1])):
            groups.join(index, index - 1)
        elif len(row.context) > 1:
            context = tuple(row.context)
            groups.join(index, by_turns.get(context, by_turns.get(context[:-1], index)))
    for number, members in enumerate(groups.members()):
        for index in members:
            rows[index].dialogue = number


def _follows(row: Row, before: Row) -> bool:
    if row.label is not None and row.context == before.context:  # right and wrong replies to one context
        return True
    if len(row.context) == len(before.context) == 1:  # a file that keeps only the last turn
        return row.context[0] == before.reference
    return any(before.turns[-2:] == pair for pair in pairwise(row.context[-3:]))


def write_rows(rows: Sequence[Row], folder: Path) -> None:
    with replacing(folder / ROWS_FILE) as file:
        file.write(json.dumps({"format_version": FORMAT_VERSION, "rows": len(rows)}) + "\n")
        for row in rows:
            file.write(metrics_json({name: value for name, value in vars(row).items() if _is_known(name, value)}))
            file.write("\n")


def _is_known(name: str, value: object) -> bool:
    return name == "context" or value not in (None, [], {})


def read_rows(path: Path) -> list[Row]:
    header: dict[str, Any] | None = None
    rows = []
    for number, line in TextFile(path):
        if not line.strip():
            continue
        try:
            content = json.loads(line)
            if header is None:
                header = {"rows": content["rows"]}
                if content["format_version"] > FORMAT_VERSION:
                    raise UserError(f"{path} was written by a newer knover. Upgrade to read it.")
            else:
                rows.append(Row(**_restored(content)))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise UserError(f"{path}, line {number}: not what an evaluation writes. Evaluate again.") from None
    if not header or len(rows) != header["rows"]:
        raise UserError(f"{path} is not whole: it has {len(rows):,} rows. Copy it again, or evaluate again.")
    return rows


def _restored(value: Any) -> Any:
    """A figure that was not finite is stored as null."""
    if isinstance(value, dict):
        return {name: _restored(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_restored, value))
    return math.nan if value is None else value
