"""Everything that is computed from the passages before the first search."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from knover.common.errors import counted
from knover.common.progress import progress_bar
from knover.data.batching import chunks, spread
from knover.retrieval.base import Encoder, Vectors, unit_vectors
from knover.retrieval.cache import IndexCache, key_of
from knover.retrieval.lexical import LexicalIndex, Scores
from knover.retrieval.passages import Passage
from knover.retrieval.subjects import Subjects, title_names
from knover.retrieval.terms import name_grams, terms_of

logger = logging.getLogger(__name__)

_PASSAGES_PER_WRITE = 256
"""An interrupted job loses no more than these."""
_PASSAGES_PER_READ = 4096
_PASSAGES_FOR_BASELINE = 2000
# Sentences that have nothing to do with most documents. They show what cosine an encoder gives to unrelated texts.
_UNRELATED = (
    "The heron stood in the shallows until dusk.",
    "Who won the chess final last winter?",
    "My grandmother knitted this scarf.",
    "Why do volcanoes erupt?",
    "He forgot the second verse of the song.",
    "What is the square root of two?",
    "The treaty ended a war of thirty years.",
    "I had a strange dream last night.",
)


class DenseIndex:
    def __init__(self, encoder: Encoder, vectors: Vectors) -> None:
        """`vectors` has a row for each passage, of length 1 if the encoder uses the cosine."""
        self.encoder = encoder
        self.vectors = vectors
        self._baseline = 0.0
        if encoder.uses_cosine:
            some = vectors[:: max(len(vectors) // _PASSAGES_FOR_BASELINE, 1)]
            self._baseline = float((some @ unit_vectors(encoder.embed(_UNRELATED, "query")).T).mean())

    def similarities(self, query: Vectors) -> Scores:
        """Of each passage to one query vector, on a scale that means the same for every encoder.

        0 is unrelated. With the cosine, 1 is the same text: E5's raw cosines, for one, are all above 0.7.
        A dot product has no such end, so it is measured in standard deviations, of which ten count as 1.
        """
        if self.encoder.uses_cosine:
            cosines: Scores = self.vectors @ unit_vectors(query)
            return (cosines - np.float32(self._baseline)) / np.float32(max(1 - self._baseline, 1e-6))
        products: Scores = self.vectors @ query
        standardised: Scores = (products - products.mean()) / np.float32(max(10 * products.std(), 1e-12))
        return standardised


@dataclass(frozen=True)
class Index:
    passages: Sequence[Passage]
    lexical: LexicalIndex
    subjects: Subjects
    dense: DenseIndex | None

    @cached_property
    def by_id(self) -> dict[str, list[int]]:
        """The passages that a row's document_ids can name: by their id, or all those of a file."""
        found: dict[str, list[int]] = {}
        for index, passage in enumerate(self.passages):
            for name in dict.fromkeys((passage.id, passage.file)):
                found.setdefault(name, []).append(index)
        return found


def build_index(passages: Sequence[Passage], encoder: Encoder | None, cache: IndexCache) -> Index:
    texts = [passage.titled_text for passage in passages]
    members = title_names(passages)
    lexical = _lexical_index("terms", texts, terms_of, cache, only_idf=False)
    names = _lexical_index("titles", list(members), lambda title: sorted(name_grams(title)), cache, only_idf=True)
    dense = DenseIndex(encoder, _vectors(texts, encoder, cache)) if encoder else None
    return Index(passages, lexical, Subjects(members, names, lexical), dense)


def sample_texts(passages: Sequence[Passage]) -> list[str]:
    """Enough to tell the documents' language."""
    return [passage.text for passage in spread(passages, 200)]


def _lexical_index(
    kind: str, texts: Sequence[str], terms: Callable[[str], Iterable[str]], cache: IndexCache, only_idf: bool
) -> LexicalIndex:
    """A term's weight depends on all the texts, so any change builds this anew. It is quick beside embedding."""
    key = key_of(kind, len(texts), hashlib.sha256("\0".join(texts).encode()).digest())
    if stored := cache.get([key]):
        return LexicalIndex.from_bytes(stored[key])
    index = LexicalIndex.build(map(terms, progress_bar(f"index {kind}", texts, unit="text")), only_idf)
    cache.put([(key, index.to_bytes())])
    return index


def _vectors(texts: Sequence[str], encoder: Encoder, cache: IndexCache) -> Vectors:
    """Each text is embedded once for an encoder, whichever file or folder it turns up in."""
    vectors = np.empty((len(texts), encoder.embed(_UNRELATED[:1]).shape[1]), np.float32)
    keys = [key_of("vector", encoder.fingerprint, text) for text in texts]
    missing = []
    for indices in chunks(range(len(texts)), _PASSAGES_PER_READ):
        stored = cache.get([keys[index] for index in indices])
        for index in indices:
            if keys[index] in stored:
                vectors[index] = np.frombuffer(stored[keys[index]], "<f4")
            else:
                missing.append(index)
    if missing:
        logger.info(f"Embedding {counted(len(missing), 'new passage')}, once, into {cache.path}.")
    missing.sort(key=lambda index: len(texts[index]))  # a batch of similar lengths needs little padding
    with progress_bar("embed passages", total=len(missing), unit="passage") as bar:
        for indices in chunks(missing, _PASSAGES_PER_WRITE):
            fresh = encoder.embed([texts[index] for index in indices], "passage")
            vectors[indices] = unit_vectors(fresh) if encoder.uses_cosine else fresh
            cache.put((keys[index], vectors[index].astype("<f4").tobytes()) for index in indices)
            bar.update(len(indices))
    return vectors
