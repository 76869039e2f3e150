"""The training loop. Everything that is not the step itself is a callback."""

import math
import signal
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from knover.common.errors import UserError
from knover.data.batching import chunks
from knover.data.prefetch import prefetched, prepared_ahead
from knover.data.stream import BatchStream, PlacedBatch, Position
from knover.tasks.base import Task, TaskBatch
from knover.training.state import TrainingState
from knover.training.step import Stepper, StepResult


class Callback:
    """At each event, the trainer calls its callbacks in the order of its list."""

    def __init__(self, trainer: "Trainer") -> None:
        self.trainer = trainer
        self.state = trainer.state
        self.options = trainer.task.options

    def on_start(self, resources: ExitStack) -> None:
        """What is entered into `resources` is closed when training ends, however it ends."""

    def before_step(self) -> None: ...

    def after_step(self, result: StepResult) -> None: ...

    def on_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        """Called with the metrics of a logged step (split `train`) or of a validation set."""

    def after_validation(self) -> None: ...

    def on_end(self) -> None:
        """Called when the loop ends between two steps, so the state can be saved even if `trainer.is_cut_short`."""


class _Step(NamedTuple):
    batches: list[TaskBatch]
    num_padding: int
    """How many of the batches, at their end, only keep this rank in step with the others."""
    last_batch: PlacedBatch
    """Of all ranks. It gives the position in the data after the step."""
    ends_epoch: bool


class Trainer:
    def __init__(self, task: Task[Any, Any], stream: BatchStream, stepper: Stepper, state: TrainingState) -> None:
        self.task = task
        self.stream = stream
        self.stepper = stepper
        self.state = state
        self.callbacks: list[Callback] = []
        self.epoch = state.position.epoch
        """The epoch of the last step. After an epoch's last step, `state.position` is in the next."""
        self.share_of_epoch = 0.0
        self.last_step: int | None = None
        """Set where num_epochs is a fraction, which ends the run within an epoch."""
        self.stop_reason: str | None = None
        self.is_cut_short = False
        """A signal or bad data is stopping the run: callbacks should save, and skip anything else that is slow."""
        self.signal_received: int | None = None
        """The signal that this rank has received. It takes effect at the next `sync_signals`."""
        self.stopped_by: int | None = None
        """The signal that stops the run, whichever rank received it."""
        self._error: UserError | None = None

    def run(self) -> None:
        with ExitStack() as resources:
            self.notify("on_start", resources)
            for step in resources.enter_context(closing(self._steps())):
                self.notify("before_step")
                result = self.stepper(step.batches, self.state, step.num_padding)
                self.sync_signals()
                self._advance(step.last_batch, step.ends_epoch)
                self.notify("after_step", result)
            self.notify("on_end")
            self.sync_signals()  # no rank leaves while the first is saving
        if self._error:
            raise self._error

    def sync_signals(self) -> bool:
        """Share any rank's signal with all, so that they stop at the same point. Returns `is_cut_short`."""
        signals = [number for number in self.task.ranks.gather(self.signal_received) if number]
        if signals and not self.stopped_by:
            self.stopped_by = signals[0]
            self.stop_reason = f"{signal.Signals(self.stopped_by).name} was received"
            self.is_cut_short = True
        return self.is_cut_short

    def fail_after_saving(self, error: UserError) -> None:
        self._error = self._error or error
        self.stop_reason = self.stop_reason or "see the error below"
        self.is_cut_short = True

    def notify(self, event: str, *details: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, event)(*details)

    def _advance(self, last: PlacedBatch, ends_epoch: bool) -> None:
        self.epoch = last.position_after.epoch
        self.share_of_epoch = 1.0 if ends_epoch else last.share_of_epoch
        self.state.step += 1
        self.state.position = Position(self.epoch + 1) if ends_epoch else last.position_after

    def _is_over(self) -> bool:
        self.sync_signals()
        loop = self.task.options.loop
        if not self.stop_reason and 0 < loop.max_steps <= self.state.step:
            self.stop_reason = f"max_steps={loop.max_steps} is reached"
        is_past_last_epoch = 0 < math.ceil(loop.num_epochs) < self.state.position.epoch
        is_at_last_step = self.last_step is not None and self.state.step >= self.last_step
        if not self.stop_reason and (is_past_last_epoch or is_at_last_step):
            self.stop_reason = f"num_epochs={loop.num_epochs:g} is reached"
        return self.stop_reason is not None

    def _steps(self) -> Generator[_Step, None, None]:
        try:
            while not self._is_over():
                position = self.state.position
                with closing(self._rest_of_epoch(position)) as steps:
                    for step in steps:
                        yield step
                        if self._is_over():
                            return
                if self.state.position == position:  # resumed past the end of data that has since shrunk
                    self.state.position = Position(position.epoch + 1)
        except UserError as error:
            self.fail_after_saving(error)

    def _rest_of_epoch(self, start: Position) -> Generator[_Step, None, None]:
        """Every rank gets the same stream, so its position does not depend on how many there are."""
        groups = self._batches_by_step(start)
        if self.task.ranks.degrees.ranks == 1:
            return prefetched(map(self._own_step, groups))
        return prepared_ahead(groups, self._own_step)  # reading talks to the other ranks, as only this thread may

    def _batches_by_step(self, start: Position) -> Iterator[tuple[list[PlacedBatch], bool]]:
        """All ranks' batches, and whether they end the epoch."""
        batches_per_step = self.task.options.step.gradient_accumulation_steps * self.task.ranks.degrees.data
        groups = chunks(self.stream.epoch(start), batches_per_step)
        upcoming = next(groups, None)  # reading one step ahead shows which step ends the epoch
        while upcoming:
            current, upcoming = upcoming, next(groups, None)
            yield current, upcoming is None

    def _own_step(self, group: tuple[list[PlacedBatch], bool]) -> _Step:
        of_all_ranks, ends_epoch = group
        own, num_padding = self.task.ranks.scatter(of_all_ranks)
        batches = [self.task.batch(placed.examples, for_training=True) for placed in own]
        return _Step(batches, num_padding, of_all_ranks[-1], ends_epoch)
