"""Similarity in meaning: the cosine between a reply's vector and that of its nearest reference."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from knover.data.batching import chunks
from knover.evaluation.baselines import PERSON, trivial_replies
from knover.evaluation.rows import Row

Embed = Callable[[list[str]], NDArray[np.float32]]
"""From texts to vectors of length 1, [texts, size]."""

_ROWS_AT_ONCE = 512


def measure_similarity(rows: Sequence[Row], embed: Embed, model_name: str) -> None:
    """Fill in the similarity of each row's reply, of its candidates and of the baselines."""
    rows = [row for row in rows if row.response is not None]
    trivial = trivial_replies(rows) if rows else {}
    for indices in chunks(range(len(rows)), _ROWS_AT_ONCE):
        replies = {
            index: {"response": rows[index].response or ""} | {name: own[index] for name, own in trivial.items()}
            for index in indices
        }
        texts = []
        for index in indices:
            row = rows[index]
            texts += [*row.references, *replies[index].values(), *(item["response"] for item in row.candidates)]
        distinct = list(dict.fromkeys(texts))
        vectors = dict(zip(distinct, embed(distinct), strict=True))
        for index in indices:
            _fill_in(rows[index], replies[index], vectors)
            rows[index].similarity_model = model_name


def _fill_in(row: Row, replies: dict[str, str], vectors: dict[str, NDArray[np.float32]]) -> None:
    def nearest(text: str, references: Sequence[str]) -> float:
        return max(round(float(vectors[text] @ vectors[reference]), 5) for reference in references)

    row.similarities = {name: nearest(text, row.references) for name, text in replies.items()}
    if row.other_references:
        row.similarities[PERSON] = nearest(row.reference, row.other_references)
    for candidate in row.candidates:
        candidate["similarity"] = nearest(candidate["response"], row.references)
