"""One optimiser step: forward and backward over its batches, then clipping and the update, or a skip."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import paddle
from paddle import Tensor

from knover.common.seeds import derive_seed
from knover.config.training_options import ScheduleOptions
from knover.data.batch import Ints
from knover.models.base import Term
from knover.parallel.gradients import GradientSum
from knover.parallel.pipeline import Pipeline
from knover.runtime import device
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
    def __init__(self, task: Task[Any, Any], schedule: ScheduleOptions, pipeline: Pipeline | None = None) -> None:
        options = task.options.step
        self.optimizer = Optimizer(task.model, options, task.ranks)
        self.average: WeightAverage | None = None
        if options.average_decay:
            self.average = WeightAverage(self.optimizer.parameters, options.average_decay)
        self.schedule = schedule
        loss = partial(pipeline.own_terms, task.loss) if pipeline else task.loss
        self._grad_sum = GradientSum(task.model, loss, task.ranks)
        self._balancer = Balancer(task.model, pipeline.stage.depths if pipeline else None)
        self._pipeline = pipeline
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
        if self._pipeline:
            self._pipeline.sum_tied_grads(grads)
        # Every rank uses the same rank's norm of a weight, so that rounding cannot make one skip a step alone.
        grad_norms = self._ranks.merge({name: norm / loss_scale for name, norm in self.optimizer.norms(grads).items()})
        totals = self._total_over_ranks(totals)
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

    def _total_over_ranks(self, own: Totals) -> Totals:
        if self._pipeline:
            *earlier_stages, own = self._ranks.gather_along("pp", own)
            for stage in earlier_stages:
                stage.counts.clear()  # the batches are the last stage's too
                own.merge(stage)
            own.expert_loads = dict(sorted(own.expert_loads.items()))
        totals, *others = self._ranks.gather_data(own)
        for other in others:
            totals.merge(other)
        return totals

    def _forward_backward(
        self, batches: Sequence[TaskBatch], num_real: int, counts: Counter[str], loss_scale: float, step: int
    ) -> Totals:
        """Each summed loss is divided by the whole step's count, so all ranks' batches act as one large batch."""
        totals, precision = Totals(), self._task.precision

        def weighted_loss(index: int) -> Tensor:
            batch, is_real = batches[index], index < num_real
            self._seed_dropout(step, index)
            with precision.autocast(), self._balancer.recording():
                terms = self._grad_sum.loss(batch)
            balance_terms, expert_loads = self._balancer.take(batch.counts["examples"])
            terms |= balance_terms
            if is_real:
                added.append(({name: _detached(term) for name, term in terms.items()}, batch.counts))
                totals.add_loads(expert_loads)
            factor = loss_scale * self._grad_sum.loss_factor if is_real else 0.0
            losses = [term.total * (factor * term.weight / counts[term.per]) for term in terms.values() if term.weight]
            return paddle.add_n(losses) if losses else paddle.zeros([])  # an early stage of a pipeline has none

        added: list[tuple[dict[str, Term], Mapping[str, int]]] = []
        self._task.model.train()
        if self._pipeline:
            with precision.backward_pass():
                self._pipeline.train([partial(self._loss, batch) for batch in batches], weighted_loss)
        else:
            for index in range(len(batches)):
                is_last = index == len(batches) - 1
                with self._grad_sum.batch(is_last):
                    loss = weighted_loss(index)
                    if is_last:
                        self._ranks.barrier()  # this backward pass all-reduces, and gloo waits only 30 s for a rank
                    with precision.backward_pass():
                        loss.backward()
        # Reading a sum waits for the device, so it comes after all the work has been queued.
        for terms, batch_counts in added:
            totals.add(terms, batch_counts)
        return totals

    def _seed_dropout(self, step: int, index: int) -> None:
        """The masks depend on the batch's place in the step, and not on which rank has the batch."""
        key = [step, self._ranks.data_index + index * self._ranks.degrees.data]
        if self._ranks.pp_index and device.is_gpu():  # on a CPU, a stage continues the draws of the one before
            key.append(self._ranks.pp_index)
        paddle.seed(derive_seed(self._options.run.random_seed, "dropout", *key) % 2**31)

    def _loss(self, batch: TaskBatch) -> dict[str, Term]:
        with self._task.precision.autocast():
            return self._task.loss(batch)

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


def _detached(term: Term) -> Term:
    """Without the graph, which would keep the batch's activations."""
    return Term(term.total.detach(), term.per, term.weight)
