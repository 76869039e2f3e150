"""One reply that someone is waiting for."""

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
    """Another number gives other samples."""


@dataclass
class Draft:
    request: Request
    example: Example
    cuts: list[str]
    """What the input lost to the budgets."""
    search: Search
    text: ReplyText
    cells: int
    """About how much of the cache it needs."""
    is_alone: bool
    """It has one candidate, so what is written so far will be the reply."""
    _given: int = 0

    @property
    def is_done(self) -> bool:
        return not self.search.live

    def fresh_text(self, winner: Candidate | None = None) -> str:
        """What has not been given out yet. With the winner, that is the rest of the reply."""
        if winner:
            text = winner.text
        else:
            text = self.text.settled(self.search.live[0].token_ids) if self.is_alone and self.search.live else ""
        fresh = text[self._given :]
        self._given += len(fresh)
        return fresh
