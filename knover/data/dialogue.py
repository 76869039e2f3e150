"""A dialogue as text, whatever file or keyboard it came from."""

from dataclasses import dataclass
from typing import NamedTuple

TURN_SEPARATOR = "[SEP]"
ROLE_MARK = "\x01"


class RowError(Exception):
    """Something is wrong with one row. Whoever knows the file and the line adds them."""


class NoRoomError(RowError):
    """What cannot be cut is already longer than the budget."""


class Turn(NamedTuple):
    text: str
    role: int | None = None
    is_tokenized: bool = False
    """`text` is pieces separated by spaces."""
    is_learnt: bool = True
    """False for an assistant's turn that its file excludes from training."""


def split_turns(text: str) -> list[str]:
    return [turn.strip() for turn in text.split(TURN_SEPARATOR)]


@dataclass(frozen=True, slots=True)
class Dialogue:
    context: tuple[Turn, ...]
    reply: Turn | None = None
    knowledge: tuple[Turn, ...] | None = None
    """None is no knowledge column; an empty cell is one empty item."""
    label: int | None = None
    system: str = ""
    pinned: int = 0
    """The first context turns, which stay when later ones no longer fit."""

    def background(self) -> tuple[Turn, ...]:
        """For a model or a format without a system turn: its lines, then the knowledge."""
        lines = (Turn(line.strip()) for line in self.system.split("\n") if line.strip())
        return (*lines, *(self.knowledge or ()))
