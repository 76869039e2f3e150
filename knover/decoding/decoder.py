"""Continuous batching: searches share their forward passes, and one may join or leave at any step."""

from collections.abc import Iterable

from knover.backends.base import Logits
from knover.common.steps import Steps, run_to_end
from knover.data.batch import as_ints
from knover.decoding.prompts import Encoded, PromptEncoder
from knover.decoding.search import Search
from knover.decoding.session import Session


class Decoder:
    def __init__(self, encoder: PromptEncoder) -> None:
        self._encoder = encoder
        self._session = Session(encoder)
        self._searches: list[Search] = []
        self._new_prompts: list[Encoded] = []
        self._first_sequences: dict[Search, int] = {}
        """For each search of the current step, where its sequences start in the session."""

    @property
    def is_busy(self) -> bool:
        return bool(self._searches)

    def add(self, search: Search, prompts: Iterable[Encoded]) -> None:
        self._new_prompts += list(prompts)
        self._searches.append(search)

    def step(self) -> None:
        """Extend every live hypothesis by one token, or by more where prompt lookup has guessed them."""
        for search, logits in run_to_end(self.logits_in_steps()):
            search.step(logits)
        run_to_end(self.advance_in_steps())

    def run_to_the_end(self) -> None:
        while self.is_busy:
            self.step()

    def logits_in_steps(self) -> Steps[list[tuple[Search, Logits]]]:
        """The first half of `step`: each live search, with the logits that it must now be given."""
        searches, prompts, self._new_prompts = list(self._searches), self._new_prompts, []  # more may come meanwhile
        if prompts:
            yield from self._session.add_in_steps(prompts)
        self._first_sequences, found, first = {}, [], 0
        for search in searches:
            self._first_sequences[search] = first
            if search.live:
                found.append((search, self._session.logits[first : first + search.num_sequences]))
            first += search.num_sequences
        return found

    def advance_in_steps(self) -> Steps[None]:
        """The second half: feed the chosen tokens to the model. It takes at least one step."""
        parents, tokens = [], []
        for search, first in self._first_sequences.items():
            parents += [first + hypothesis.parent for hypothesis in search.live]
            tokens += [hypothesis.token_ids[-1] for hypothesis in search.live]
        self._searches = [search for search in self._searches if search.live]
        if parents:
            limits = self._session.guess_limits(as_ints(parents))
            guesses = [token_ids for search in self._first_sequences for token_ids in search.prepare_pass(limits)]
            yield from self._session.advance_in_steps(as_ints(parents), as_ints(tokens), guesses)
        else:
            self._session.end()
            self._session = Session(self._encoder)
            yield 0
