"""What a route asks the scheduler to generate, and the events that it gets back.

A request is pickled for the other ranks. Its methods run on the decoding thread.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from knover.common.errors import UserError
from knover.data.builders.base import LAST_TURN_CUT, explain_cut
from knover.data.dialogue import NoRoomError, RowError, UnusableError
from knover.decoding.draft import Draft, Request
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


Event = Started | Delta | Finished


@dataclass(frozen=True)
class GenerationRequest:
    requests: Sequence[Request]
    """One for each choice."""
    streams: bool = False
    wants_candidates: bool = False
    needs_whole_turn: bool = False
    """Refuse a last turn that would be cut."""
    uses_partner: bool = False
    """Ask the model of partner_init_params."""

    def started(self, drafts: Sequence[Draft]) -> Started:
        """The first event, from every choice's draft, before any is decoded. Raises APIError to refuse the request."""
        first = drafts[0]
        if self.needs_whole_turn and LAST_TURN_CUT in first.cuts:
            message = "The last message does not fit the model's context (max_src_len). Shorten it."
            raise APIError(400, "context_length_exceeded", message, "messages")
        return Started(len(first.example.record), list(map(explain_cut, first.cuts)))

    def progress(self, choice: int, draft: Draft, candidates: list[Candidate]) -> list[Event]:
        """The events after a decoding step. `candidates` is empty until the last call, where it has the best first."""
        events: list[Event] = []
        if self.streams and (text := draft.fresh_text(candidates[0] if candidates else None)):
            events.append(Delta(choice, text))
        if candidates:
            events.append(Finished(choice, candidates))
        return events


def api_error(error: APIError | RowError | UserError) -> APIError:
    """What the client is told when its own input is at fault."""
    if isinstance(error, APIError):
        return error
    if isinstance(error, UserError):
        return APIError(400, "invalid_value", str(error))
    code = "context_length_exceeded" if isinstance(error, NoRoomError) else "invalid_value"
    param = "messages" if isinstance(error, UnusableError) else None
    return APIError(400, code, f"The model cannot take this input: {error}", param)
