"""A live request, and its reply while that is being decoded."""

from dataclasses import dataclass, field
from typing import NamedTuple

from knover.config.decoding_options import DecodingOptions
from knover.data.dataset import Example
from knover.data.dialogue import Dialogue, Source
from knover.decoding.ranking import Candidate
from knover.decoding.reply_text import Reply, ReplyText
from knover.decoding.search import Search
from knover.decoding.token_logprobs import TokenLogprob


@dataclass(frozen=True)
class Request:
    dialogue: Dialogue
    """If it has a reply, that is the start which the model continues."""
    decoding: DecodingOptions
    stop: tuple[str, ...] = ()
    """In place of the option `stop`."""
    data_id: int = 0
    """Part of the seed: another number gives other samples."""
    raw_prompt: str | tuple[int, ...] | None = None
    """Text or token ids to continue, with no chat template. The dialogue is then not used."""
    template_variables: str = ""
    """A JSON object, which outranks chat_template_kwargs."""
    needs_whole_turn: bool = False
    """Refuse a last turn that does not fit, where it would otherwise be cut."""


class CallDelta(NamedTuple):
    position: int
    """Which of the reply's calls it adds to."""
    name: str
    """Only in a call's first delta."""
    arguments: str


class ReplyDelta(NamedTuple):
    """What a reply has gained since the last delta."""

    text: str
    reasoning: str
    tool_calls: list[CallDelta]
    logprobs: tuple[TokenLogprob, ...]


@dataclass
class Draft:
    request: Request
    example: Example
    cuts: list[str]
    """What was cut from the input to fit the length limits."""
    search: Search
    text: ReplyText
    cache_tokens: int
    """An estimate of how much of the cache it needs."""
    has_one_candidate: bool
    """Then the text so far is certain to start the reply, and can be streamed."""
    notes: list[str] = field(default_factory=list)
    """Sentences about whatever else in the request could not be honoured."""
    _streamed: Reply = field(default_factory=Reply)

    @property
    def is_done(self) -> bool:
        return not self.search.live

    @property
    def sources(self) -> list[Source] | None:
        """The passages that the model was given, best first. None without documents."""
        dialogue = self.example.dialogue
        return None if dialogue is None or dialogue.sources is None else list(dialogue.sources)

    def fresh_text(self, winner: Candidate | None = None) -> str:
        """The text since the last call. Once the winner is known, that is the rest of the reply."""
        return self.delta(winner).text

    def delta(self, winner: Candidate | None = None) -> ReplyDelta:
        """As `fresh_text`, with the reasoning, the calls and the log-probabilities."""
        before = now = self._streamed
        if winner:
            now = Reply(winner.text, winner.reasoning, winner.tool_calls, winner.logprobs)
        elif self.has_one_candidate and self.search.live:
            now = self.text.so_far(self.search.live[0])

        calls = []
        for position, call in enumerate(now.tool_calls):
            if position >= len(before.tool_calls):
                calls.append(CallDelta(position, call.name, call.arguments))
            elif arguments := call.arguments[len(before.tool_calls[position].arguments) :]:
                calls.append(CallDelta(position, "", arguments))
        text, logprobs = now.text[len(before.text) :], now.logprobs[len(before.logprobs) :]
        self._streamed = now._replace(text=before.text + text, logprobs=before.logprobs + logprobs)
        return ReplyDelta(text, now.reasoning[len(before.reasoning) :], calls, logprobs)
