"""Sums and counts, divided once at the end, so that no figure depends on the batch size."""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from knover.data.batch import Ints

if TYPE_CHECKING:
    from knover.models.base import Term


class Totals:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.sums: dict[str, Any] = {}
        """Each term's total: a number, or an array for a term that has no `per`."""
        self.results: list[tuple[int, Any]] = []
        """In evaluation: each example's data_id, and what the task keeps about it. A row may give several examples."""
        self.expert_loads: dict[int, Ints] = {}
        self._divisors: dict[str, str] = {}
        self._weights: dict[str, float] = {}

    def add(self, terms: Mapping[str, "Term"], counts: Mapping[str, int]) -> None:
        self.counts.update(counts)
        for name, term in terms.items():
            if term.per:
                self.sums[name] = self.sums.get(name, 0.0) + float(term.total)
                self._divisors[name], self._weights[name] = term.per, term.weight
            else:
                self.sums[name] = self.sums.get(name, 0.0) + np.asarray(term.total, np.float64)

    def add_loads(self, loads: Mapping[int, Ints]) -> None:
        for layer, load in loads.items():
            self.expert_loads[layer] = load + self.expert_loads.get(layer, 0)

    def merge(self, other: "Totals") -> None:
        self.counts.update(other.counts)
        self.results += other.results
        self.add_loads(other.expert_loads)
        self._divisors |= other._divisors
        self._weights |= other._weights
        for name, value in other.sums.items():
            self.sums[name] = self.sums.get(name, 0.0) + value

    def means(self) -> dict[str, float]:
        """Each term's sum over its count, after `loss`, which is their weighted sum."""
        means = {name: self.sums[name] / self.counts[divisor] for name, divisor in self._divisors.items()}
        loss = sum(weight * means[name] for name, weight in self._weights.items() if weight)
        return {"loss": loss, **means}


def format_metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name}: {value:.4f}" for name, value in metrics.items())
