"""One step: gradients from its batches, then an update unless they are unfit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import paddle

from knover.common.seeds import derive_seed
from knover.config.training_options import ScheduleOptions
from knover.data.batch import Batch
from knover.tasks.base import Task
from knover.tasks.totals import Totals
from knover.training.average import WeightAverage
from knover.training.loss_scale import adapt_loss_scale
from knover.training.optimizer import Optimizer, norms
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


class Stepper:
    def __init__(self, task: Task[Any], schedule: ScheduleOptions) -> None:
        options = task.options.step
        self.optimizer = Optimizer(task.model, options)
        self.average = WeightAverage(task.model, options.average_decay) if options.average_decay else None
        self.schedule = schedule
        self._task = task
        self._options = task.options

    def __call__(self, batches: Sequence[Batch], state: TrainingState) -> StepResult:
        """Take the step after `state.step`."""
        paddle.seed(derive_seed(self._options.run.random_seed, "dropout", state.step) % 2**31)
        scale = state.loss_scale or 1.0
        metrics = self._backpropagate(batches, scale).metrics()
        gradient_norms = {name: norm / scale for name, norm in norms(self.optimizer.gradients()).items()}
        global_norm = math.hypot(*gradient_norms.values())

        rate = learning_rate(self.schedule, state.step + 1 - state.schedule_origin)
        skipped = self._objection(metrics["loss"], global_norm, state)
        if not skipped:
            limit = self._options.step.max_grad_norm
            self.optimizer.step(rate, gradient_factor=(limit / max(global_norm, limit) if limit else 1.0) / scale)
            if self.average:
                self.average.update()
        self.optimizer.clear_gradients()
        tokens = sum(len(batch.sequences.token_ids) for batch in batches)
        padded = sum(batch.sequences.padded_size for batch in batches)
        return StepResult(metrics, rate, gradient_norms, global_norm, tokens, padded, skipped)

    def _backpropagate(self, batches: Sequence[Batch], scale: float) -> Totals:
        """Every sum is divided by the whole step's count, so the batches add up to one large batch."""
        counts = {name: sum(batch.counts[name] for batch in batches) for name in batches[0].counts}
        totals = Totals()
        self._task.model.train()
        for batch in batches:
            with self._task.precision.autocast():
                terms = self._task.model(batch)
            parts = [term.total * (scale * term.weight / counts[term.per]) for term in terms.values() if term.weight]
            paddle.add_n(parts).backward()
            totals.add(terms, batch.counts)
        return totals

    def _objection(self, loss: float, global_norm: float, state: TrainingState) -> str | None:
        is_finite = math.isfinite(loss) and math.isfinite(global_norm)
        if adapt_loss_scale(state, self._options.precision, overflowed=not is_finite) and math.isfinite(loss):
            return OVERFLOW
        if not is_finite:
            return NOT_FINITE
        options = self._options.step
        return SPIKE if options.watches_for_spikes and global_norm > options.global_norm_spike_threshold else None
