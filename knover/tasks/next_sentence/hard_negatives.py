"""Wrong replies that are harder to tell from the right one than a random reply is."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from knover.data.dataset import Example
from knover.data.record import Record

Ids = list[int]

_CANDIDATES_COMPARED = 16
_LATER_TURNS = 4


class NegativeSampler:
    """Draws wrong replies for the examples of one pool. It never draws a reply that is right for the same context."""

    def __init__(self, pool: Sequence[Example], eos_id: int, rng: np.random.Generator) -> None:
        self._pool = pool
        self._eos_id = eos_id
        self._rng = rng
        self._replies = [example.record.reply_ids for example in pool]
        self._right_replies: dict[tuple[int, ...], set[tuple[int, ...]]] = defaultdict(set)
        for example, reply in zip(pool, self._replies, strict=True):
            if example.label != 0:
                self._right_replies[example.record.prompt_ids].add(tuple(reply))

    def draw(self, index: int, kinds: Sequence[str], count: int) -> list[Ids]:
        """Up to `count` different replies for one example. The kinds take turns, and a random reply fills any gap."""
        record, first_kind = self._pool[index].record, int(self._rng.integers(len(kinds)))
        taken, negatives = set(self._right_replies[record.prompt_ids]), []
        for number in range(count):
            kind = kinds[(first_kind + number) % len(kinds)]
            candidates = []
            if kind == "similar":
                candidates = self._similar_replies(record)
            elif kind == "dialogue":
                candidates = self._other_turns(index)
            candidates += self._some_of(self._replies)
            negative = next((reply for reply in candidates if tuple(reply) not in taken), None)
            if negative:
                taken.add(tuple(negative))
                negatives.append(negative)
        return negatives

    def _some_of(self, replies: Sequence[Ids]) -> list[Ids]:
        """A few, in random order."""
        size = min(_CANDIDATES_COMPARED, len(replies))
        return [replies[index] for index in self._rng.choice(len(replies), size, replace=False)]

    def _other_turns(self, index: int) -> list[Ids]:
        """The context's own turns, and the replies of the next rows if those carry on the same dialogue."""
        turns = [[*turn, self._eos_id] for turn in self._pool[index].record.context_turns(self._eos_id) if turn]
        for later in range(index + 1, min(index + 1 + _LATER_TURNS, len(self._pool))):
            last_turns = self._pool[later].record.context_turns(self._eos_id)[-2:]
            if self._replies[later - 1][:-1] not in last_turns:
                break
            turns.append(self._replies[later])
        return self._some_of(turns)

    def _similar_replies(self, record: Record) -> list[Ids]:
        """Replies that have one of the context's rarer tokens. Those that share the most with it come first."""
        context = {token for turn in record.context_turns(self._eos_id) for token in turn}
        idf = {token: self._idf(token) for token in sorted(context) if len(self._replies_with.get(token, ())) > 1}
        weights = np.array(list(idf.values())) ** 2
        if not weights.any():
            return []
        chosen_token = self._rng.choice(list(idf), p=weights / weights.sum())

        def overlap(reply: Ids) -> float:
            return sum(idf.get(token, 0.0) for token in set(reply)) / math.sqrt(len(reply))

        return sorted(self._some_of(self._replies_with[chosen_token]), key=overlap, reverse=True)

    def _idf(self, token: int) -> float:
        return math.log(len(self._replies) / len(self._replies_with[token]))

    @cached_property
    def _replies_with(self) -> dict[int, list[Ids]]:
        """An inverted index: each token, and the pool's replies that have it."""
        index = defaultdict(list)
        for reply in self._replies:
            for token in set(reply):
                index[token].append(reply)
        return dict(index)
