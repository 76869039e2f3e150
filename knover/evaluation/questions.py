"""Would a trivial reply do as well? Is the context used? What does ranking buy? Is B better than A?"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from knover.common.seeds import derive_seed, random_stream
from knover.data.words import consensus
from knover.evaluation.classification import has_labels, majority_statistics
from knover.evaluation.metrics import (
    FAMILIES,
    Estimates,
    Statistics,
    bits_per_byte,
    estimate_each,
    of_texts,
    without_references,
)
from knover.evaluation.rows import Row, row_hashes
from knover.evaluation.statistics import Estimate, difference, mean
from knover.evaluation.text_metrics import f1, unspaced_language

GENERIC_REPLIES = {
    None: "I'm not sure. What do you think I should do about it?",
    "zh": "我不太清楚，你知道这个是什么吗？",
    "ja": "よくわかりません。どうしたらいいと思いますか？",
    "th": "ไม่แน่ใจ คุณคิดว่าฉันควรทำอย่างไรดี",
}

_JUDGE_A_CHOICE = ("f1", "bleu", "chrf", "distinct_2", "length")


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


def from_other_dialogues(rows: Sequence[Row], seed: object) -> list[int]:
    """For each row, the index of one from another dialogue, if there is another."""
    order = sorted(range(len(rows)), key=lambda index: (derive_seed(seed, rows[index].dialogue), index))
    sizes = Counter(row.dialogue for row in rows)
    shift = max(sizes.values()) if len(sizes) > 1 else 1
    partners = {index: order[(place + shift) % len(rows)] for place, index in enumerate(order)}
    return [partners[index] for index in range(len(rows))]


def baselines(rows: Sequence[Row]) -> dict[str, Estimates]:
    """The metrics of trivial answers to the same rows, by the name of each baseline."""
    if labelled := list(filter(has_labels, rows)):
        return {"majority_label": estimate_each(labelled, majority_statistics(labelled))}
    rows = list(filter(FAMILIES["generation"].has, rows))
    if not rows:
        return {}
    references = [row.reference for row in rows]
    own = without_references(rows, references)
    if rows[0].overlaps:
        own["copied_rate"] = mean(row.overlaps["reference"] for row in rows)
    statistics = {
        "generic_reply": of_texts(rows, [GENERIC_REPLIES[unspaced_language(references)]] * len(rows)),
        "random_reference": of_texts(rows, [references[index] for index in from_other_dialogues(rows, "baseline")]),
        "references": own,
    }
    return {name: estimate_each(rows, found) for name, found in statistics.items()}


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
    ways: dict[str, Callable[[Row], str]] = {
        "decode_score": lambda row: _best(row, [item["decode_score"] for item in row.candidates]),
        "random": lambda row: random_stream("choice", row.data_id).choice(sorted(_texts(row))).item(),
        "nsp_score": lambda row: _best(row, [item["nsp_score"] for item in row.candidates]),
        "consensus_score": lambda row: _best(row, consensus(_texts(row))),
        "oracle": lambda row: max(_texts(row), key=lambda text: f1(text, row.reference)),
    }
    if not all("nsp_score" in item for row in rows for item in row.candidates):
        del ways["nsp_score"]
    found = {name: of_texts(rows, list(map(choose, rows))) for name, choose in ways.items()}
    usual = {name: found["decode_score"][name] for name in _JUDGE_A_CHOICE}
    return {name: changes(rows, usual, statistics) for name, statistics in found.items()}


def _texts(row: Row) -> list[str]:
    return [candidate["response"] for candidate in row.candidates]


def _best(row: Row, scores: Sequence[float]) -> str:
    """As the engine chooses: a demoted candidate wins only where all are."""
    scored: list[tuple[Mapping[str, Any], float]] = list(zip(row.candidates, scores, strict=True))
    return str(max(scored, key=lambda pair: (not pair[0].get("demoted"), pair[1]))[0]["response"])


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
    return found
