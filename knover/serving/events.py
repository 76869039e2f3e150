"""What passes between the HTTP thread and the thread that decodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from knover.decoding.draft import Request
from knover.decoding.ranking import Candidate
from knover.serving.errors import APIError


class Started(NamedTuple):
    prompt_tokens: int
    notes: list[str]


class Delta(NamedTuple):
    choice: int
    text: str


class Finished(NamedTuple):
    choice: int
    candidates: list[Candidate]


Event = Started | Delta | Finished | APIError


class GenerationRequest(NamedTuple):
    requests: Sequence[Request]
    """One for each choice."""
    streams: bool = False
    wants_candidates: bool = False
    needs_whole_turn: bool = False
    """Refuse a last turn that would be cut."""


@dataclass(eq=False)
class ScheduledRequest:
    generation: GenerationRequest
    send: Callable[[Event], object] = lambda event: None
    is_cancelled: bool = False
