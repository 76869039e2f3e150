"""Every metric as a statistic of rows. They come in families, each of which needs something of a row."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from knover.evaluation.classification import has_labels, label_statistics
from knover.evaluation.latents import different_replies, has_latent_values
from knover.evaluation.rows import DISTRACTORS, Row
from knover.evaluation.statistics import Bootstrap, Estimate, Statistic, mean, perplexity, ratio
from knover.evaluation.text_metrics import diversity, knowledge_f1, overlap

LOWER_IS_BETTER = frozenset({"bits_per_byte", "marginal_bits_per_byte", "ppl", "repetition_rate", "unfinished_rate"})
NEITHER_IS_BETTER = frozenset({"length", "copied_rate"})

Statistics = dict[str, Statistic]
Estimates = dict[str, Estimate]


class Family(NamedTuple):
    """Metrics that need the same things of a row. `has` tells whether a row has them."""

    has: Callable[[Row], bool]
    statistics: Callable[[Sequence[Row]], Statistics]


def bits_per_byte(rows: Sequence[Row], nats: Callable[[Row], float | None] = lambda row: row.nats) -> Statistic:
    return ratio(((nats(row) or 0.0) / math.log(2), row.bytes) for row in rows)


def likelihood(rows: Sequence[Row]) -> Statistics:
    return {
        "bits_per_byte": bits_per_byte(rows),
        "ppl": ratio(((row.nats or 0.0, row.tokens) for row in rows), perplexity),
    }


def of_texts(rows: Sequence[Row], texts: Sequence[str]) -> Statistics:
    """The text metrics of any replies to these rows: a model's, or a baseline's."""
    return overlap(texts, [row.references for row in rows]) | without_references(rows, texts)


def without_references(rows: Sequence[Row], texts: Sequence[str]) -> Statistics:
    found = diversity(texts)
    if any(row.knowledge for row in rows):
        found["knowledge_f1"] = knowledge_f1(texts, [row.knowledge for row in rows])
    return found


def generation(rows: Sequence[Row]) -> Statistics:
    found = of_texts(rows, [row.response or "" for row in rows])
    if all(row.is_unfinished is not None for row in rows):
        found["unfinished_rate"] = mean(bool(row.is_unfinished) for row in rows)
    if all(row.overlaps for row in rows):
        found["copied_rate"] = mean(row.overlaps["response"] for row in rows)
    return found


def ranking(rows: Sequence[Row]) -> Statistics:
    """A tie counts against the right reply, so a constant score gains nothing."""
    has_wrong_rows = any(row.label == 0 for row in rows)
    pairs = [  # as many wrong as right, unless the file has its own
        [(row.label != 0, row.pair_score or 0.0)]
        + [(False, score) for score in row.distractor_scores[:1] if not has_wrong_rows]
        for row in rows
    ]
    found = {
        "accuracy": ratio((sum((score > 0.5) == is_right for is_right, score in own), len(own)) for own in pairs),
        "auc": _area_under_curve(pairs),
    }
    is_ranked = [len(row.distractor_scores) == DISTRACTORS for row in rows]
    if any(is_ranked):
        ranks = [1 + sum(not score < (row.pair_score or 0.0) for score in row.distractor_scores) for row in rows]
        found["r10_at_1"] = ratio((counts * (rank == 1), counts) for rank, counts in zip(ranks, is_ranked, strict=True))
        found["mrr"] = ratio((counts / rank, counts) for rank, counts in zip(ranks, is_ranked, strict=True))
    return found


def _area_under_curve(pairs: Sequence[Sequence[tuple[bool, float]]]) -> Statistic:
    """As sums of DeLong's placements: the share of the other class that each pair is on the right side of."""
    owners, is_right, scores = map(
        np.array, zip(*((owner, *pair) for owner, own in enumerate(pairs) for pair in own), strict=True)
    )
    if is_right.all() or not is_right.any():
        return ratio([(0, 0)] * len(pairs))
    columns = []
    for members, sign in ((is_right, 1), (~is_right, -1)):
        own, others = sign * scores[members], np.sort(sign * scores[~members])
        beaten = (np.searchsorted(others, own, "left") + np.searchsorted(others, own, "right")) / (2 * len(others))
        columns += [np.bincount(owners[members], weights, len(pairs)) for weights in (beaten, np.ones(len(own)))]
    area = columns[0].sum() / columns[1].sum()
    return Statistic(
        np.stack(columns, axis=1).astype(np.float64),
        lambda sums: float(sums[0] / sums[1] + sums[2] / sums[3] - area) if sums[1] and sums[3] else math.nan,
    )


def retrieval(rows: Sequence[Row]) -> Statistics:
    """A rank of 0 means that the search did not find the row's document."""
    ranks = [row.document_rank or math.inf for row in rows]
    found = {
        "recall_at_1": mean(rank <= 1 for rank in ranks),
        "recall_at_5": mean(rank <= 5 for rank in ranks),
        "retrieval_mrr": mean(1 / rank for rank in ranks),
    }
    if all(row.has_document is not None for row in rows):
        found["source_recall"] = mean(bool(row.has_document) for row in rows)
    return found


def _share_positive(margins_by_row: Iterable[Sequence[float]]) -> Statistic:
    return ratio((sum(margin > 0 for margin in margins), len(margins)) for margins in margins_by_row)


FAMILIES = {
    "likelihood": Family(lambda row: row.nats is not None, likelihood),
    "marginal_likelihood": Family(
        lambda row: row.marginal_nats is not None,
        lambda rows: {"marginal_bits_per_byte": bits_per_byte(rows, lambda row: row.marginal_nats)},
    ),
    "generation": Family(lambda row: row.response is not None, generation),
    "meaning": Family(
        lambda row: bool(row.similarities),
        lambda rows: {"similarity": mean(row.similarities["response"] for row in rows)},
    ),
    "latent_values": Family(has_latent_values, lambda rows: {"different_replies": mean(map(different_replies, rows))}),
    "ranking": Family(lambda row: row.pair_score is not None, ranking),
    "pairs": Family(
        lambda row: bool(row.pair_margins),
        lambda rows: {"pair_accuracy": _share_positive(row.pair_margins for row in rows)},
    ),
    "rewards": Family(
        lambda row: bool(row.reward_margins),
        lambda rows: {"reward_accuracy": _share_positive(row.reward_margins for row in rows)},
    ),
    "retrieval": Family(lambda row: row.document_rank is not None, retrieval),
    "classification": Family(has_labels, label_statistics),
}


def estimate_each(rows: Sequence[Row], statistics: Statistics) -> Estimates:
    bootstrap = Bootstrap([row.dialogue for row in rows])
    return {name: bootstrap.estimate(statistic) for name, statistic in statistics.items()}


def measure(rows: Sequence[Row]) -> Estimates:
    """Every metric for which some of these rows have what it needs."""
    found: Estimates = {}
    for family in FAMILIES.values():
        if members := list(filter(family.has, rows)):
            found |= estimate_each(members, family.statistics(members))
    return found
