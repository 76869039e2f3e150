"""An inverted index with BM25 weights. bm25s builds it, and it is kept as plain arrays, so that it can be cached."""

import json
import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

Scores = NDArray[np.float32]
"""One for each item of an index."""


@dataclass(frozen=True)
class LexicalIndex:
    """The items that have term t are `items[starts[t] : starts[t + 1]]`, and `weights` has its BM25 score in each."""

    size: int
    vocabulary: dict[str, int]
    starts: NDArray[np.int64]
    items: NDArray[np.int32]
    weights: Scores

    @classmethod
    def build(cls, terms_by_item: Iterable[Iterable[str]], only_idf: bool = False) -> "LexicalIndex":
        """With `only_idf`, a term's weight does not depend on how often it occurs, or on the item's length."""
        import bm25s  # slow to import

        logging.getLogger("bm25s").setLevel(logging.NOTSET)  # it turns its own debug lines on
        vocabulary: dict[str, int] = {}
        ids = [[vocabulary.setdefault(term, len(vocabulary)) for term in terms] for terms in terms_by_item]
        if not vocabulary:
            return cls(len(ids), {}, np.zeros(1, np.int64), np.empty(0, np.int32), np.empty(0, np.float32))
        model = bm25s.BM25(k1=0.0 if only_idf else 1.2, b=0.75, method="lucene")
        model.index((ids, vocabulary), create_empty_token=False, show_progress=False)
        matrix = model.scores
        return cls(len(ids), vocabulary, matrix["indptr"].astype(np.int64), matrix["indices"], matrix["data"])

    def to_bytes(self) -> bytes:
        header = np.frombuffer(json.dumps([self.size, self.vocabulary]).encode(), np.uint8)
        arrays: dict[str, NDArray[Any]]
        arrays = {"header": header, "starts": self.starts, "items": self.items, "weights": self.weights}
        return bytes(safetensors.numpy.save(arrays))

    @classmethod
    def from_bytes(cls, content: bytes) -> "LexicalIndex":
        arrays = safetensors.numpy.load(content)
        size, vocabulary = json.loads(arrays.pop("header").tobytes())
        return cls(size, vocabulary, **arrays)

    def scores(self, terms: Iterable[str]) -> Scores:
        """BM25. A term that the query repeats counts once."""
        scores = np.zeros(self.size, np.float32)
        for term in sorted(set(terms)):  # in one order, so that every rank rounds alike
            span = self._span(term)
            scores[self.items[span]] += self.weights[span]
        return scores

    def coverage(self, terms: Iterable[str]) -> Scores:
        """The share of these terms that each item has, with each term weighted by its rarity."""
        covered, total = np.zeros(self.size, np.float32), 0.0
        for term in sorted(set(terms)):
            items = self.items[self._span(term)]
            frequency = max(len(items), 1)
            idf = math.log(1 + (self.size - frequency + 0.5) / (frequency + 0.5))
            covered[items] += idf
            total += idf
        return covered / np.float32(total or 1)

    def totals(self) -> Scores:
        """Each item's score for a query of all its own terms."""
        return np.bincount(self.items, self.weights, self.size).astype(np.float32)

    def count_with_all(self, terms: Sequence[str]) -> int:
        """How many items have every one of the terms."""
        if not terms:
            return self.size
        rarest_first = sorted((self.items[self._span(term)] for term in set(terms)), key=len)
        return len(reduce(lambda found, items: found[np.isin(found, items)], rarest_first))

    def _span(self, term: str) -> slice:
        index = self.vocabulary.get(term)
        return slice(0) if index is None else slice(self.starts[index], self.starts[index + 1])


def best_first(scores: Scores, count: int) -> NDArray[np.int64]:
    """The indices of the highest scores. Of equal ones, the earlier comes first."""
    candidates = np.arange(len(scores))
    if count < len(scores):
        candidates = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return candidates[np.argsort(-scores[candidates], kind="stable")[:count]]
