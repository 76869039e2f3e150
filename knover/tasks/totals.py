"""Sums and counts, divided once at the end, so that no figure depends on the batch size."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from knover.data.batch import Ints
from knover.evaluation.statistics import perplexity
from knover.models.base import Term


class Totals:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.row_losses: dict[int, float] = {}
        """In evaluation: lm_loss, summed over each row's reply."""
        self.expert_loads: dict[int, Ints] = {}
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._kinds: dict[str, tuple[str, float]] = {}

    def add(self, terms: Mapping[str, Term], counts: Mapping[str, int]) -> None:
        self.counts.update(counts)
        for name, term in terms.items():
            self._sums[name] += float(term.total)
            self._kinds[name] = term.per, term.weight

    def add_loads(self, loads: Mapping[int, Ints]) -> None:
        self.expert_loads |= {layer: load + self.expert_loads.get(layer, 0) for layer, load in loads.items()}

    def merge(self, other: "Totals") -> None:
        self.counts.update(other.counts)
        self.row_losses |= other.row_losses
        self.add_loads(other.expert_loads)
        self._kinds |= other._kinds
        for name, value in other._sums.items():
            self._sums[name] += value

    def metrics(self) -> dict[str, float]:
        means = {name: self._sums[name] / self.counts[per] for name, (per, _) in self._kinds.items()}
        metrics = {"loss": sum(weight * means[name] for name, (_, weight) in self._kinds.items() if weight)}
        for name, mean in means.items():
            metrics[name] = mean
            if name == "lm_loss":
                metrics["ppl"] = perplexity(mean)
        return metrics


def format_metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name}: {value:.4f}" for name, value in metrics.items())
