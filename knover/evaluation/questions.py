"""Is the context used? What does ranking buy? Is B better than A?"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from knover.common.seeds import random_stream
from knover.data.words import consensus
from knover.evaluation.metrics import (
    FAMILIES,
    Statistics,
    bits_per_byte,
    estimate_each,
    of_texts,
)
from knover.evaluation.rows import Row, row_hashes
from knover.evaluation.statistics import Estimate, difference, mean
from knover.evaluation.text_metrics import best_f1

Candidate = Mapping[str, Any]

_JUDGE_A_CHOICE = ("similarity", "f1", "bleu", "chrf", "distinct_2", "length")


class Change(NamedTuple):
    before: float
    after: float
    difference: Estimate


Changes = dict[str, Change]


def changes(rows: Sequence[Row], before: Statistics, after: Statistics) -> Changes:
    paired = {name: difference(before[name], after[name]) for name in before if name in after}
    return {
        name: Change(before[name].value, after[name].value, estimate)
        for name, estimate in estimate_each(rows, paired).items()
    }


def context_use(rows: Sequence[Row]) -> Changes:
    """How bits_per_byte changes with each alteration of the input."""

    def change(kind: str) -> Change:
        members = [row for row in rows if kind in row.altered_nats]
        altered = bits_per_byte(members, lambda row: row.altered_nats[kind])
        return changes(members, {kind: bits_per_byte(members)}, {kind: altered})[kind]

    return {kind: change(kind) for kind in dict.fromkeys(kind for row in rows for kind in row.altered_nats)}


def selection(rows: Sequence[Row]) -> dict[str, Changes]:
    """Each way of choosing among the saved candidates, against choosing by decode_score."""
    if not any(len(row.candidates) > 1 for row in rows):
        return {}
    rows = [row for row in rows if row.candidates]
    ways: dict[str, Callable[[Row], Candidate]] = {
        "decode_score": lambda row: best_candidate(row, [item["decode_score"] for item in row.candidates]),
        "random": _random_candidate,
        "nsp_score": lambda row: best_candidate(row, [item["nsp_score"] for item in row.candidates]),
        "consensus_score": lambda row: best_candidate(row, consensus([item["response"] for item in row.candidates])),
        "oracle": lambda row: max(row.candidates, key=lambda item: quality(row, item)),
    }
    if not all("nsp_score" in item for row in rows for item in row.candidates):
        del ways["nsp_score"]
    found = {name: of_candidates(rows, list(map(choose, rows))) for name, choose in ways.items()}
    usual = {name: found["decode_score"][name] for name in _JUDGE_A_CHOICE if name in found["decode_score"]}
    return {name: changes(rows, usual, statistics) for name, statistics in found.items()}


def quality(row: Row, candidate: Candidate) -> float:
    """Its similarity to the references in meaning, if that was measured, and otherwise its F1."""
    if "similarity" in candidate:
        return float(candidate["similarity"])
    return best_f1(candidate["response"], row.references)


def of_candidates(rows: Sequence[Row], chosen: Sequence[Candidate]) -> Statistics:
    found = of_texts(rows, [candidate["response"] for candidate in chosen])
    if all("similarity" in candidate for candidate in chosen):
        found["similarity"] = mean(candidate["similarity"] for candidate in chosen)
    return found


def best_candidate(row: Row, scores: Sequence[float]) -> Candidate:
    """As the engine chooses: a demoted candidate wins only where all are."""
    return max(zip(row.candidates, scores, strict=True), key=lambda pair: (not pair[0].get("demoted"), pair[1]))[0]


def _random_candidate(row: Row) -> Candidate:
    in_order = sorted(row.candidates, key=lambda item: item["response"])
    return in_order[random_stream("choice", row.data_id).choice(len(in_order))]


def pair_rows(first: Sequence[Row], second: Sequence[Row]) -> list[tuple[Row, Row]]:
    """Match the rows of two runs by their text, so that the files may differ in format, in order and in other rows."""

    def keys(rows: Sequence[Row]) -> list[tuple[object, ...]]:
        hashes = row_hashes(rows, normalise=lambda turn: " ".join(turn.split()))
        return [(row.label, row.true_label, own[-1]) for row, own in zip(rows, hashes, strict=True)]

    waiting = defaultdict(list)
    for row, key in zip(reversed(second), reversed(keys(second)), strict=True):
        waiting[key].append(row)
    return [(row, waiting[key].pop()) for row, key in zip(first, keys(first), strict=True) if waiting[key]]


def compare(pairs: Sequence[tuple[Row, Row]]) -> Changes:
    found: Changes = {}
    same_text = [
        (first, second) for first, second in pairs if (first.bytes, first.is_cut) == (second.bytes, second.is_cut)
    ]
    for name, family in FAMILIES.items():
        if members := [
            pair for pair in (same_text if name.endswith("likelihood") else pairs) if all(map(family.has, pair))
        ]:
            first, second = zip(*members, strict=True)
            found |= changes(first, family.statistics(first), family.statistics(second))
    if any(first.tokens != second.tokens for first, second in same_text):  # a perplexity belongs to its tokenizer
        found.pop("ppl", None)
    # Each encoder has its own scale.
    if len({row.similarity_model for pair in pairs for row in pair if row.similarities}) > 1:
        found.pop("similarity", None)
    return found
