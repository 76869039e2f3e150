"""One optimiser step: forward and backward over its batches, then clipping and the update, or a skip."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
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
    grad_norms: dict[str, float]
    """Of each weight, before clipping."""
    global_norm: float
    tokens: int
    padded_tokens: int
    skipped: str | None
    """OVERFLOW, NOT_FINITE or SPIKE, if the weights were not updated."""
    totals: Totals

    @property
    def expert_loads(self) -> dict[int, Ints]:
        return self.totals.expert_loads


class Stepper:
    def __init__(self, task: Task[Any, Any], schedule: ScheduleOptions) -> None:
        options = task.options.step
        self.optimizer = Optimizer(task.model, options, task.ranks)
        self.average: WeightAverage | None = None
        if options.average_decay:
            self.average = WeightAverage(self.optimizer.parameters, options.average_decay)
        self.schedule = schedule
        self._grad_sum = GradientSum(task.model, task.loss, task.ranks)
        self._balancer = Balancer(task.model)
        self._task = task
        self._ranks = task.ranks
        self._options = task.options

    def __call__(self, batches: Sequence[TaskBatch], state: TrainingState, num_padding: int = 0) -> StepResult:
        """Take the step after `state.step`, with this rank's batches. Every rank gets the same result.

        The last `num_padding` batches count for nothing. They run so that all ranks make the same collective calls.
        """
        num_real = len(batches) - num_padding
        counts = self._count_over_ranks(batches[:num_real])
        loss_scale = state.loss_scale or 1.0
        self._task.begin_step(batches, num_real)
        totals = self._forward_backward(batches, num_real, counts, loss_scale, state.step)
        grads = self._grad_sum.take()
        grad_norms = {name: norm / loss_scale for name, norm in self.optimizer.norms(grads).items()}

        # Every rank uses rank 0's norms, so that rounding cannot make one skip a step that another takes.
        by_rank = self._ranks.gather_data((totals, grad_norms))
        totals, grad_norms = by_rank[0]
        for other_totals, _ in by_rank[1:]:
            totals.merge(other_totals)
        global_norm = math.hypot(*grad_norms.values())
        metrics = self._task.metrics(totals) | imbalance(totals.expert_loads)

        lr = learning_rate(self.schedule, state.step + 1 - state.schedule_origin)
        skipped = self._reason_to_skip(metrics["loss"], global_norm, state)
        if not skipped:
            max_norm = self._options.step.max_grad_norm
            clip_factor = max_norm / global_norm if 0 < max_norm < global_norm else 1.0
            self.optimizer.step(lr, grads, grad_scale=clip_factor / loss_scale)
            self._balancer.update_biases(totals.expert_loads)
            if self.average:
                self.average.update()
        return StepResult(metrics, lr, grad_norms, global_norm, counts["tokens"], counts["padded"], skipped, totals)

    def _count_over_ranks(self, batches: Sequence[TaskBatch]) -> Counter[str]:
        """The labels, examples and tokens of the whole step."""
        own: Counter[str] = Counter()
        for batch in batches:
            own.update(batch.counts)
            own.update(tokens=len(batch.sequences.token_ids), padded=batch.sequences.padded_size)
        return sum(self._ranks.gather_data(own), Counter())

    def _forward_backward(
        self, batches: Sequence[TaskBatch], num_real: int, counts: Counter[str], loss_scale: float, step: int
    ) -> Totals:
        """Each summed loss is divided by the whole step's count, so all ranks' batches act as one large batch."""
        totals = Totals()
        self._task.model.train()
        for index, batch in enumerate(batches):
            is_real, is_last = index < num_real, index == len(batches) - 1
            # Dropout depends on the batch's place in the step, and not on which rank has the batch.
            global_index = self._ranks.data_index + index * self._ranks.degrees.data
            paddle.seed(derive_seed(self._options.run.random_seed, "dropout", step, global_index) % 2**31)
            factor = loss_scale * self._grad_sum.loss_factor if is_real else 0.0
            with self._grad_sum.batch(is_last):
                with self._task.precision.autocast(), self._balancer.recording():
                    terms = self._grad_sum.loss(batch)
                balance_terms, expert_loads = self._balancer.take(batch.counts["examples"])
                terms |= balance_terms
                losses = [
                    term.total * (factor * term.weight / counts[term.per]) for term in terms.values() if term.weight
                ]
                if is_last:
                    self._ranks.barrier()  # this backward pass all-reduces, and gloo waits only 30 s for a slow rank
                with self._task.precision.backward_pass():
                    paddle.add_n(losses).backward()
            if is_real:
                totals.add(terms, batch.counts)
                totals.add_loads(expert_loads)
        return totals

    def _reason_to_skip(self, loss: float, global_norm: float, state: TrainingState) -> str | None:
        """This also updates the float16 loss scale in `state`."""
        is_finite = math.isfinite(loss) and math.isfinite(global_norm)
        lower_scale_may_help = adapt_loss_scale(state, self._options.precision, overflowed=not is_finite)
        if lower_scale_may_help and math.isfinite(loss):
            return OVERFLOW
        if not is_finite:
            return NOT_FINITE
        options = self._options.step
        if options.watches_for_spikes and global_norm > options.global_norm_spike_threshold:
            return SPIKE
        return None
