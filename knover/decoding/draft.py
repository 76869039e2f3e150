"""A live request, and its reply while that is being decoded."""

from dataclasses import dataclass

from knover.config.decoding_options import DecodingOptions
from knover.data.dataset import Example
from knover.data.dialogue import Dialogue
from knover.decoding.ranking import Candidate
from knover.decoding.reply_text import ReplyText
from knover.decoding.search import Search


@dataclass(frozen=True)
class Request:
    dialogue: Dialogue
    decoding: DecodingOptions
    stop: tuple[str, ...] = ()
    data_id: int = 0
    """Part of the seed: another number gives other samples."""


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
    _streamed_length: int = 0

    @property
    def is_done(self) -> bool:
        return not self.search.live

    def fresh_text(self, winner: Candidate | None = None) -> str:
        """The text since the last call. Once the winner is known, that is the rest of the reply."""
        if winner:
            text = winner.text
        elif self.has_one_candidate and self.search.live:
            text = self.text.settled(self.search.live[0].token_ids)
        else:
            text = ""
        fresh = text[self._streamed_length :]
        self._streamed_length += len(fresh)
        return fresh
