"""A dialogue as text, whatever file or keyboard it came from."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

TURN_SEPARATOR = "[SEP]"
ROLE_MARK = "\x01"


class RowError(Exception):
    """Something is wrong with one row. Whoever knows the file and the line adds them."""


class Turn(NamedTuple):
    text: str
    role: int | None = None
    is_tokenized: bool = False
    """`text` is pieces separated by spaces."""


def split_turns(text: str) -> list[str]:
    return [turn.strip() for turn in text.split(TURN_SEPARATOR)]


@dataclass(frozen=True, slots=True)
class Dialogue:
    context: tuple[Turn, ...]
    reply: Turn | None = None
    knowledge: tuple[Turn, ...] | None = None
    """None is no knowledge column; an empty cell is one empty item."""
    label: int | None = None


def chat_dialogue(turns: Iterable[str], persona: str) -> Dialogue:
    return Dialogue(tuple(map(Turn, turns)), knowledge=tuple(map(Turn, split_turns(persona))) if persona else None)
