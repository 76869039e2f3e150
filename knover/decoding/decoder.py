"""Searches that share their forward passes. One may join or leave at any step."""

from collections.abc import Iterable

from knover.data.batch import as_ints
from knover.decoding.prompts import Encoded, PromptEncoder
from knover.decoding.search import Search
from knover.decoding.session import Session


class Decoder:
    def __init__(self, encoder: PromptEncoder) -> None:
        self._encoder = encoder
        self._session: Session | None = None
        self._searches: list[Search] = []
        self._arrivals: list[Encoded] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._searches)

    def add(self, search: Search, prompts: Iterable[Encoded]) -> None:
        self._arrivals += list(prompts)
        self._searches.append(search)

    def step(self) -> None:
        """One more token for every live hypothesis."""
        session = self._admit()
        parents, tokens, first = [], [], 0
        for search in self._searches:
            end = first + search.num_rows
            if search.live:
                search.step(session.logits[first:end])
            parents += [first + hypothesis.parent_row for hypothesis in search.live]
            tokens += [hypothesis.token_ids[-1] for hypothesis in search.live]
            first = end
        self._searches = [search for search in self._searches if search.live]
        if self._searches:
            session.advance(as_ints(parents), as_ints(tokens))
        else:
            self._session = None

    def run_to_the_end(self) -> None:
        while self.is_busy:
            self.step()

    def _admit(self) -> Session:
        """All the arrivals at once, since that moves the cache."""
        arrivals, self._arrivals = self._arrivals, []
        if self._session is None:
            self._session = Session(self._encoder, arrivals)
        elif arrivals:
            self._session.add(arrivals)
        return self._session
