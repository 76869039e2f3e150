"""One step: gradients from its batches, then an update unless they are unfit."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import paddle

from knover.common.seeds import derive_seed
from knover.config.training_options import ScheduleOptions
from knover.data.batch import Ints
from knover.parallel.gradients import GradientSum
from knover.tasks.base import Task, TaskBatch
from knover.tasks.totals import Totals
from knover.training.average import WeightAverage
from knover.training.balancing import Balancer, imbalance
from knover.training.loss_scale import adapt_loss_scale
from knover.training.optimizer import Optimizer
from knover.training.schedule import learning_rate
from knover.training.state import TrainingState

OVERFLOW, NOT_FINITE, SPIKE = "overflow", "not finite", "spike"


@dataclass(frozen=True)
class StepResult:
    metrics: dict[str, float]
    learning_rate: float
    gradient_norms: dict[str, float]
    """Before clipping."""
    global_norm: float
    tokens: int
    padded_tokens: int
    skipped: str | None
    """Why the weights were left as they were."""
    expert_loads: dict[int, Ints]


class Stepper:
    def __init__(self, task: Task[Any, Any], schedule: ScheduleOptions) -> None:
        options = task.options.step
        self.optimizer = Optimizer(task.model, options, task.ranks)
        self.average = (
            WeightAverage(self.optimizer.parameters, options.average_decay) if options.average_decay else None
        )
        self.schedule = schedule
        self._gradients = GradientSum(task.model, task.loss, task.ranks)
        self._balancer = Balancer(task.model)
        self._task = task
        self._ranks = task.ranks
        self._options = task.options

    def __call__(self, batches: Sequence[TaskBatch], state: TrainingState, spares: int = 0) -> StepResult:
        """Take the step after `state.step`, with this rank's batches. Every rank gets the same result."""
        counted = batches[: len(batches) - spares]
        sizes: Counter[str] = Counter()
        for batch_sizes in chain(*self._ranks.gather_data([_sizes(batch) for batch in counted])):
            sizes.update(batch_sizes)
        scale = state.loss_scale or 1.0
        totals = self._backpropagate(batches, len(counted), sizes, scale, state.step)
        gradients = self._gradients.take()
        gradient_norms = {name: norm / scale for name, norm in self.optimizer.norms(gradients).items()}
        # The first rank's norms serve all, so that rounding cannot make one skip a step that another takes.
        (totals, gradient_norms), *others = self._ranks.gather_data((totals, gradient_norms))
        for other, _ in others:
            totals.merge(other)
        loads = totals.expert_loads
        metrics, global_norm = self._task.metrics(totals) | imbalance(loads), math.hypot(*gradient_norms.values())

        rate = learning_rate(self.schedule, state.step + 1 - state.schedule_origin)
        skipped = self._objection(metrics["loss"], global_norm, state)
        if not skipped:
            limit = self._options.step.max_grad_norm
            self.optimizer.step(rate, gradients, (limit / max(global_norm, limit) if limit else 1.0) / scale)
            self._balancer.move_biases(loads)
            if self.average:
                self.average.update()
        return StepResult(metrics, rate, gradient_norms, global_norm, sizes["tokens"], sizes["padded"], skipped, loads)

    def _backpropagate(
        self, batches: Sequence[TaskBatch], counted: int, sizes: Counter[str], scale: float, step: int
    ) -> Totals:
        """Every sum is divided by the whole step's count, so the batches of all ranks add up to one large batch."""
        totals = Totals()
        self._task.model.train()
        for number, batch in enumerate(batches):
            place = self._ranks.data_index + number * self._ranks.degrees.data  # among the step's batches
            paddle.seed(derive_seed(self._options.run.random_seed, "dropout", step, place) % 2**31)
            factor = scale * self._gradients.loss_factor * (number < counted)
            with self._gradients.batch(is_last=number == len(batches) - 1):
                with self._task.precision.autocast(), self._balancer.listening():
                    terms = self._gradients.loss(batch)
                balance_terms, loads = self._balancer.take(batch.counts["examples"])
                terms |= balance_terms
                parts = [
                    term.total * (factor * term.weight / sizes[term.per]) for term in terms.values() if term.weight
                ]
                if number == len(batches) - 1:
                    self._ranks.barrier()  # the sums start in this pass
                paddle.add_n(parts).backward()
            if number < counted:
                totals.add(terms, batch.counts)
                totals.add_loads(loads)
        return totals

    def _objection(self, loss: float, global_norm: float, state: TrainingState) -> str | None:
        is_finite = math.isfinite(loss) and math.isfinite(global_norm)
        if adapt_loss_scale(state, self._options.precision, overflowed=not is_finite) and math.isfinite(loss):
            return OVERFLOW
        if not is_finite:
            return NOT_FINITE
        options = self._options.step
        return SPIKE if options.watches_for_spikes and global_norm > options.global_norm_spike_threshold else None


def _sizes(batch: TaskBatch) -> dict[str, int]:
    return {**batch.counts, "tokens": len(batch.sequences.token_ids), "padded": batch.sequences.padded_size}
