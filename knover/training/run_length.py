"""The length of a run in steps, and the options that are given as a share of it or of an epoch."""

import logging
import math
from itertools import islice

from knover.common.progress import progress_bar
from knover.config.options import Options
from knover.data.stream import BatchStream, Position
from knover.training.state import TrainingState

logger = logging.getLogger(__name__)

# Each option, and the interval in steps that it sets.
_PER_EPOCH = {"evals_per_epoch": "validation_steps", "saves_per_epoch": "save_steps"}
_RATIOS = {
    "validation_steps_ratio": "validation_steps",
    "save_steps_ratio": "save_steps",
    "log_steps_ratio": "log_steps",
}


class RunLength:
    """Counting takes a pass over the data, so it is done on demand, and a checkpoint keeps the result in `state`."""

    def __init__(self, stream: BatchStream, state: TrainingState, options: Options, data_ranks: int) -> None:
        self._stream = stream
        self._state = state
        self._options = options
        self._batches_per_step = options.step.gradient_accumulation_steps * data_ranks

    def total_steps(self) -> int:
        """From the run's first step to its last, whether max_steps or num_epochs ends it."""
        loop, state = self._options.loop, self._state
        step_limit = loop.max_steps - state.schedule_origin if loop.max_steps else None
        if step_limit and not loop.num_epochs:
            return step_limit
        steps_per_epoch = self.steps_per_epoch(step_limit)
        if state.steps_per_epoch != steps_per_epoch:  # the steps so far were of another size, or on other data
            steps_at_end_of_epoch = state.step - state.schedule_origin + self._steps_left_in_epoch(steps_per_epoch)
            state.extra_updates = steps_at_end_of_epoch - state.position.epoch * steps_per_epoch
            state.steps_per_epoch = steps_per_epoch
        steps = _round_up(loop.num_epochs * steps_per_epoch) + state.extra_updates
        return min(steps, step_limit) if step_limit else steps

    def steps_per_epoch(self, step_limit: int | None = None) -> int:
        """As in the first epoch. Counting stops once `step_limit` is sure to end the run before num_epochs does."""
        state = self._state
        if state.batches_per_epoch is None:
            most_steps = step_limit and math.ceil(step_limit / min(self._options.loop.num_epochs, 1))
            most_batches = most_steps and most_steps * self._batches_per_step
            with progress_bar("counting batches", islice(self._stream, most_batches)) as batches:
                num_batches = sum(1 for _ in batches)
            if most_steps and num_batches == most_batches:
                return most_steps
            state.batches_per_epoch = num_batches
        return math.ceil(state.batches_per_epoch / self._batches_per_step)

    def intervals(self) -> dict[str, int]:
        """The values of validation_steps, save_steps and log_steps that other options ask for."""
        options, intervals = self._options, {}
        for name, interval in (_PER_EPOCH | _RATIOS).items():
            if not options[name] or options.why_unused(name):
                continue
            if name in _PER_EPOCH:
                intervals[interval] = _round_up(self.steps_per_epoch() / options[name])
            else:
                intervals[interval] = _round_up(self.total_steps() * options[name])
            logger.info(f"{name}={options[name]:g} makes {interval}={intervals[interval]}.")
        return intervals

    def _steps_left_in_epoch(self, steps_per_epoch: int) -> int:
        position = self._state.position
        if position == Position(position.epoch):
            return steps_per_epoch
        # An epoch that was not counted to its end is longer than the run, and may be vast.
        is_counted = self._state.batches_per_epoch is not None
        batches = islice(self._stream.epoch(position), None if is_counted else steps_per_epoch * self._batches_per_step)
        return math.ceil(sum(1 for _ in batches) / self._batches_per_step)


def _round_up(steps: float) -> int:
    """To at least 1. 0.07 x 100 is a little over 7 in floating point, and must not become 8."""
    return max(math.ceil(round(steps, 6)), 1)
