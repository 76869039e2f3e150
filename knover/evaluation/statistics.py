"""Intervals by resampling whole dialogues, since the rows of one dialogue are not independent."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from knover.common.seeds import random_stream

Sums = NDArray[np.float64]

RESAMPLES = 1000
_PERCENTILES = (2.5, 97.5)
_RESAMPLES_AT_ONCE = 50


class Statistic(NamedTuple):
    """A metric as a function of sums over rows, so that a bootstrap resample costs one matrix product."""

    addends: NDArray[np.float64] | NDArray[np.bool_]
    """[rows, sums]: what each row adds to each sum."""
    of_sums: Callable[[Sums], float]

    @property
    def value(self) -> float:
        return self.of_sums(self.addends.sum(axis=0, dtype=np.float64))


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% confidence interval, which is NaN where there is only one dialogue."""

    value: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


def perplexity(mean_loss: float) -> float:
    try:
        return math.exp(mean_loss)
    except OverflowError:
        return math.inf


def ratio(pairs: Iterable[tuple[float, float]], then: Callable[[float], float] = float) -> Statistic:
    addends: Sums = np.array(list(pairs), np.float64).reshape(-1, 2)
    return Statistic(addends, lambda sums: then(sums[0] / sums[1]) if sums[1] else math.nan)


def mean(values: Iterable[float]) -> Statistic:
    return ratio((value, 1) for value in values)


def difference(first: Statistic, second: Statistic) -> Statistic:
    """The second less the first, on the same rows. Resampling it is the paired bootstrap."""
    split = first.addends.shape[1]
    return Statistic(
        np.hstack([first.addends, second.addends]).astype(np.float64),
        lambda sums: second.of_sums(sums[split:]) - first.of_sums(sums[:split]),
    )


class Bootstrap:
    def __init__(self, dialogues: Sequence[int]) -> None:
        """`dialogues` has the number of each row's dialogue."""
        names, self._owners = np.unique(dialogues, return_inverse=True)
        self._count = len(names)

    def estimate(self, statistic: Statistic) -> Estimate:
        if self._count < 2 or not math.isfinite(statistic.value):
            return Estimate(statistic.value, math.nan, math.nan)
        by_dialogue = np.stack([np.bincount(self._owners, column) for column in statistic.addends.T], axis=1)
        rng, values = random_stream("bootstrap"), []
        for _ in range(RESAMPLES // _RESAMPLES_AT_ONCE):
            picks = rng.integers(self._count, size=(_RESAMPLES_AT_ONCE, self._count))
            copies = np.array([np.bincount(row, minlength=self._count) for row in picks])
            values += list(map(statistic.of_sums, copies @ by_dialogue))
        low, high = np.percentile([value for value in values if math.isfinite(value)], _PERCENTILES)
        return Estimate(statistic.value, float(low), float(high))
