"""Continuous batching: searches share their forward passes, and one may join or leave at any step."""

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
        self._new_prompts: list[Encoded] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._searches)

    def add(self, search: Search, prompts: Iterable[Encoded]) -> None:
        self._new_prompts += list(prompts)
        self._searches.append(search)

    def step(self) -> None:
        """Extend every live hypothesis by one token."""
        session = self._admit()
        parents, tokens, first = [], [], 0
        for search in self._searches:
            end = first + search.num_sequences
            if search.live:
                search.step(session.logits[first:end])
            parents += [first + hypothesis.parent for hypothesis in search.live]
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
        """Add all the new prompts to the session at once, since each addition copies the cache."""
        prompts, self._new_prompts = self._new_prompts, []
        if self._session is None:
            self._session = Session(self._encoder, prompts)
        elif prompts:
            self._session.add(prompts)
        return self._session
