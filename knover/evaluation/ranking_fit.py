"""Fitting the weights of ranking_score to the candidates that an evaluation saved."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from knover.config.score_weights import SCORES
from knover.evaluation.questions import Candidate, Changes, best_candidate, changes, of_candidates, quality
from knover.evaluation.rows import Row

FOLDS = 5

_RIDGE = 0.01
_SHOWN = ("similarity", "f1", "distinct_2", "length")


def shared_scores(rows: Sequence[Row]) -> list[str]:
    return [name for name in SCORES if all(name in item for row in rows for item in row.candidates)]


def fit_weights(rows: Sequence[Row], names: Sequence[str]) -> dict[str, float]:
    """Ridge regression of a candidate's quality on its scores. The largest weight is scaled to 1.

    Both are taken relative to the other candidates of the row, since only those compete.
    """
    table = np.concatenate([_centred(row, names) for row in rows])  # [candidates, scores + 1]
    spread = table[:, :-1].std(axis=0)
    spread[spread < 1e-9] = np.inf  # a score that never differs gets the weight 0
    scores, qualities = table[:, :-1] / spread, table[:, -1]
    weights = np.linalg.solve(scores.T @ scores + _RIDGE * len(table) * np.eye(len(names)), scores.T @ qualities)
    weights /= spread
    if not weights.any():
        return {"decode_score": 1.0}
    return dict(zip(names, np.round(weights / np.abs(weights).max(), 4).tolist(), strict=True))


def held_out_choices(rows: Sequence[Row], names: Sequence[str]) -> dict[str, Changes]:
    """Each single score, and the fitted mix, against decode_score. A row's weights come from other dialogues."""
    _, dialogues = np.unique([row.dialogue for row in rows], return_inverse=True)
    folds = dialogues % FOLDS
    weights = [
        fit_weights([row for row, own in zip(rows, folds, strict=True) if own != fold], names) for fold in range(FOLDS)
    ]
    chosen = {name: [_choose(row, {name: 1.0}) for row in rows] for name in names}
    chosen["the fitted weights"] = [_choose(row, weights[fold]) for row, fold in zip(rows, folds, strict=True)]
    found = {way: of_candidates(rows, candidates) for way, candidates in chosen.items()}
    usual = {name: found["decode_score"][name] for name in _SHOWN if name in found["decode_score"]}
    return {way: changes(rows, usual, statistics) for way, statistics in found.items()}


def _choose(row: Row, weights: Mapping[str, float]) -> Candidate:
    return best_candidate(row, [sum(weights[name] * item[name] for name in weights) for item in row.candidates])


def _centred(row: Row, names: Sequence[str]) -> NDArray[np.float64]:
    """[candidates that could win, scores + 1]. The last column is the quality."""
    candidates = [item for item in row.candidates if not item.get("demoted")] or row.candidates
    table = np.array([[*(item[name] for name in names), quality(row, item)] for item in candidates], np.float64)
    centred: NDArray[np.float64] = table - table.mean(axis=0)
    return centred
