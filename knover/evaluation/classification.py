"""Metrics of rows that have a true and a predicted label."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from knover.evaluation.rows import Row
from knover.evaluation.statistics import Statistic, Sums, mean

_CONFUSIONS_SHOWN = 10


class Confusion(NamedTuple):
    true_label: str
    predicted_label: str
    rows: int
    share: float
    """Of the rows that have this true label."""
    example: str
    """The last turn of the first such row."""


def has_labels(row: Row) -> bool:
    return row.predicted_label is not None


def macro_f1(true_positives: Sums, predicted: Sums, labelled: Sums) -> float:
    """The mean F1 of the classes that are labelled or predicted at least once. Each argument is [classes]."""
    occurs = predicted + labelled > 0
    return float(np.mean(2 * true_positives[occurs] / (predicted + labelled)[occurs]))


def label_statistics(rows: Sequence[Row], predictions: Sequence[str] | None = None) -> dict[str, Statistic]:
    """Accuracy and macro F1 of the rows' own predicted labels, or of `predictions` in their place."""
    truths = [str(row.true_label) for row in rows]
    if predictions is None:
        predictions = [str(row.predicted_label) for row in rows]
    classes, indices = np.unique([*truths, *predictions], return_inverse=True)
    labelled, predicted = (_one_hot(half, len(classes)) for half in np.split(indices, 2))  # [rows, classes] each
    counts = np.hstack([predicted & labelled, predicted, labelled])
    return {
        "accuracy": mean(truth == prediction for truth, prediction in zip(truths, predictions, strict=True)),
        "macro_f1": Statistic(counts, lambda sums: macro_f1(*np.split(sums, 3))),
    }


def _one_hot(indices: NDArray[np.intp], classes: int) -> NDArray[np.bool_]:
    one_hot: NDArray[np.bool_] = indices[:, None] == np.arange(classes)
    return one_hot


def majority_statistics(rows: Sequence[Row]) -> dict[str, Statistic]:
    """Of always answering with the label that is commonest in these rows."""
    [(commonest, _)] = Counter(str(row.true_label) for row in rows).most_common(1)
    return label_statistics(rows, [commonest] * len(rows))


def commonest_confusions(rows: Sequence[Row]) -> list[Confusion]:
    rows = list(filter(has_labels, rows))
    rows_by_label = Counter(row.true_label for row in rows)
    counts: Counter[tuple[str, str]] = Counter()
    examples: dict[tuple[str, str], str] = {}
    for row in rows:
        if row.true_label != row.predicted_label:
            pair = str(row.true_label), str(row.predicted_label)
            counts[pair] += 1
            examples.setdefault(pair, row.context[-1] if row.context else "")
    return [
        Confusion(*pair, count, count / rows_by_label[pair[0]], examples[pair])
        for pair, count in counts.most_common(_CONFUSIONS_SHOWN)
    ]
