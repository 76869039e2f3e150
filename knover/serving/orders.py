"""What passes between the HTTP thread and the thread that decodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from knover.decoding.draft import Request
from knover.decoding.ranking import Candidate


class Refusal(Exception):
    """Becomes an HTTP error, in the shape of its route."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


class Started(NamedTuple):
    prompt_tokens: int
    notes: list[str]


class Piece(NamedTuple):
    choice: int
    text: str


class Finished(NamedTuple):
    choice: int
    candidates: list[Candidate]


Event = Started | Piece | Finished | Refusal


class Work(NamedTuple):
    requests: Sequence[Request]
    """One for each choice."""
    streams: bool = False
    wants_candidates: bool = False
    needs_whole_turn: bool = False
    """Refuse a last turn that would be cut."""


@dataclass(eq=False)
class Order:
    work: Work
    send: Callable[[Event], object] = lambda event: None
    is_cancelled: bool = False
