"""What a conversation is about: the titles of the documents that it names, the latest first.

"Does it have a timer?" fits the FAQ of every product. Which one is meant was said some turns ago.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from knover.retrieval.lexical import LexicalIndex, Scores, best_first
from knover.retrieval.passages import Passage
from knover.retrieval.terms import name_grams, terms_of

_TITLES_PER_TURN = 8
# A turn with no more than the first share of a title does not name it, and one with the second surely does.
_LEAST_SHARE, _SURE_SHARE = 0.3, 0.9
_KEPT_AFTER_A_CHANGE = 0.02
"""What is left for the earlier subjects once another has been named."""
_DECAY_PER_TURN = 0.95
_ODDS = 10.0
"""That a question is about the subject that was named, against all the rest."""
_MOST_NARROWING = 200.0
"""Without this limit, a subject in a large collection would outweigh any question about something else."""
_REMEMBERED = 4096


class Subject(NamedTuple):
    title: str
    probability: float
    age: int
    """How many turns before the last one it was named."""


def title_names(passages: Sequence[Passage]) -> dict[str, list[int]]:
    """Each title, at any depth, with the passages below it. A question is no subject: the next turn asks another."""
    members = defaultdict(list)
    for index, passage in enumerate(passages):
        for title in passage.titles:
            if not title.endswith(("?", "？")):
                members[title].append(index)
    return members


class Subjects:
    def __init__(self, members: dict[str, list[int]], names: LexicalIndex, texts: LexicalIndex) -> None:
        """`names` indexes the `name_grams` of the titles in `members`, and `texts` the passages."""
        self._titles = list(members)
        self._members = members
        self._names = names
        self._texts = texts
        self._totals = np.maximum(names.totals(), 1e-6)
        self._distinctness = lru_cache(_REMEMBERED)(self._share_of_mentions)

    def of(self, turns: Sequence[str]) -> list[Subject]:
        """The probabilities add up to less than 1. The rest is that the conversation is about none of them."""
        subjects, unclaimed = [], 1.0
        for age, turn in enumerate(reversed(turns)):
            named = self._named_in(turn)
            if named:
                sureness, total = max(named.values()), sum(weight**2 for weight in named.values())
                for title, weight in named.items():
                    subjects.append(Subject(title, unclaimed * sureness * weight**2 / total, age))
                unclaimed *= max(1 - sureness, _KEPT_AFTER_A_CHANGE)
            unclaimed *= _DECAY_PER_TURN
        return subjects

    def lift(self, subjects: Sequence[Subject]) -> Scores:
        """For each passage, in nats, how much likelier the subjects make it than a passage below none of them."""
        probabilities: dict[str, float] = defaultdict(float)
        for title, probability, _ in subjects:
            probabilities[title] += probability
        lift = np.zeros(self._texts.size, np.float32)
        for title, probability in probabilities.items():
            members = self._members[title]
            narrowing = min(self._texts.size / len(members), _MOST_NARROWING)
            lift[members] = np.maximum(lift[members], math.sqrt(probability) * math.log1p(_ODDS * narrowing))
        return lift

    def _named_in(self, turn: str) -> dict[str, float]:
        """The titles that the turn may name, each with how sure that is, from 0 to 1."""
        matched = self._names.scores(name_grams(turn))
        shares = matched / self._totals
        # Of two titles that are named in full, such as Aero and Aero Mini, the longer explains more of the turn.
        evidence = np.where(shares > _LEAST_SHARE, matched * shares, 0).astype(np.float32)
        best = [index for index in best_first(evidence, _TITLES_PER_TURN) if evidence[index] > 0]
        named = {}
        for index in best:
            title = self._titles[index]
            fullness = min((shares[index] - _LEAST_SHARE) / (_SURE_SHARE - _LEAST_SHARE), 1.0)
            named[title] = float(fullness**2 * evidence[index] / evidence[best[0]] * self._distinctness(title))
        return named

    def _share_of_mentions(self, title: str) -> float:
        """Near 1 for a name. Near 0 for a title such as "Options", whose words are all over the documents."""
        mentions = self._texts.count_with_all(terms_of(title))
        return math.sqrt(min(len(self._members[title]) / max(mentions, 1), 1.0))
