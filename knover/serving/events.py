"""What a route asks the scheduler to generate, and the events that it gets back.

A request is pickled for the other ranks. Its methods run on the decoding thread.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from knover.common.errors import UserError
from knover.data.builders.base import explain_cut
from knover.data.dialogue import NoRoomError, RowError, Source, UnusableError
from knover.decoding.controls import ControlError
from knover.decoding.draft import Draft, ReplyDelta, Request
from knover.decoding.ranking import Candidate
from knover.serving.errors import APIError


class Started(NamedTuple):
    prompt_tokens: int
    """Of all the prompts, each counted once however many choices it has."""
    notes: list[str]
    sources: list[Source] | None = None
    """None without documents."""

    def extra_fields(self) -> dict[str, Any]:
        """What the routes add to their answers, beyond the fields of the API that they follow."""
        fields: dict[str, Any] = {"notes": self.notes} if self.notes else {}
        if self.sources is not None:
            fields["sources"] = self.sources
        return fields


class Delta(NamedTuple):
    choice: int
    gained: ReplyDelta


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
    uses_partner: bool = False
    """Ask the model of partner_init_params."""

    def started(self, drafts: Sequence[Draft]) -> Started:
        """The first event, from every choice's draft, before any is decoded."""
        prompts = [draft for draft in drafts if draft.request.data_id == 0]
        notes = [note for draft in prompts for note in (*map(explain_cut, draft.cuts), *draft.notes)]
        prompt_tokens = sum(len(draft.example.record) for draft in prompts)
        return Started(prompt_tokens, list(dict.fromkeys(notes)), drafts[0].sources)

    def progress(self, choice: int, draft: Draft, candidates: list[Candidate]) -> list[Event]:
        """The events after a decoding step. `candidates` is empty until the last call, where it has the best first."""
        events: list[Event] = []
        if self.streams and any(gained := draft.delta(candidates[0] if candidates else None)):
            events.append(Delta(choice, gained))
        if candidates:
            events.append(Finished(choice, candidates))
        return events


def api_error(error: APIError | RowError | UserError) -> APIError:
    """What the client is told when its own input is at fault."""
    if isinstance(error, APIError):
        return error
    if isinstance(error, UserError):
        return APIError(400, "invalid_value", str(error))
    if isinstance(error, ControlError):
        return APIError(400, "invalid_value", str(error), error.name)
    code = "context_length_exceeded" if isinstance(error, NoRoomError) else "invalid_value"
    param = "messages" if isinstance(error, UnusableError | NoRoomError) else None
    return APIError(400, code, f"The model cannot take this input: {error}", param)
