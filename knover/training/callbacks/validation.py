"""Validating, keeping track of the best result, and stopping early."""

import logging
import math
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from itertools import takewhile

from knover.common.errors import UserError
from knover.common.progress import progress_bar
from knover.data.dataset import DataSet
from knover.data.digests import contents_digest, upgrade_digest
from knover.data.files import deciding_tag
from knover.tasks.totals import Totals, format_metrics
from knover.training.step import StepResult
from knover.training.trainer import Callback, Trainer

logger = logging.getLogger(__name__)


class Validation(Callback):
    def __init__(self, trainer: Trainer, sets: Mapping[str, DataSet]) -> None:
        super().__init__(trainer)
        self._sets = sets
        self._deciding_tag = deciding_tag(sets)

    def on_start(self, resources: ExitStack) -> None:
        state = self.state
        deciding, metric = self._sets[self._deciding_tag], self.options.loop.eval_metric
        data = contents_digest(deciding.paths)
        if deciding.keeps:
            data += f" held out: {self.options['val_set_size']}"
        if deciding.sample is not None:
            data += f" sampled: {deciding.most_rows}"
        if state.best_on:
            digest, space, rest = state.best_on.partition(" ")
            state.best_on = upgrade_digest(digest, deciding.paths) + space + rest
        if state.best_of != metric or state.best_on not in ("", data):
            if state.best_metric is not None:
                logger.warning("eval_metric or the validation rows changed, so the search for best starts again.")
            state.best_metric = state.best_step = state.best_on_schedule = None
            state.validations_since_best = 0
        state.best_of, state.best_on = metric, data
        self._validate_if_owed()

    def after_step(self, result: StepResult) -> None:
        steps, epochs = self.options.loop.validation_steps, self.options.loop.eval_epoch_interval
        epoch_has_ended = self.state.position.epoch > self.trainer.epoch
        is_due_by_steps = steps > 0 and self.state.step % steps == 0
        is_due_by_epochs = epochs > 0 and epoch_has_ended and self.trainer.epoch % epochs == 0
        self.state.owes_validation = is_due_by_steps or is_due_by_epochs
        self._validate_if_owed()

    def on_end(self) -> None:
        """Validate the final weights, which may become `best`. This does not count towards early stopping."""
        if self.state.validated_step != self.state.step:
            self._validate(counts_against_patience=False)
        if not self.state.validation_is_finite and not self.trainer.is_cut_short:
            advice = "Lower learning_rate, and resume: the last healthy checkpoint is kept."
            self.trainer.fail_after_saving(
                UserError(f"The run has diverged: its validation loss is not finite. {advice}")
            )

    def _validate_if_owed(self) -> None:
        if self.state.owes_validation:
            self._validate(counts_against_patience=True)
        if 0 < self.options.loop.early_stopping_patience <= self.state.validations_since_best:
            self.trainer.stop_reason = "early_stopping_patience is used up"

    def _validate(self, counts_against_patience: bool) -> None:
        average = self.trainer.stepper.average
        try:
            with average.applied() if average else nullcontext():
                results = {tag: self._evaluate(tag, data) for tag, data in self._sets.items()}
        except UserError as error:
            self.trainer.fail_after_saving(error)
        if self.trainer.is_cut_short:
            return  # the metrics are of part of the data, so a resumed run validates this step again
        state = self.state
        state.owes_validation, state.validated_step = False, state.step
        for tag, metrics in results.items():
            heading = f"Validation set {tag}:\n" if len(results) > 1 else ""
            logger.info(f"{heading}[Evaluation][{state.step}] {format_metrics(metrics)}")
            self.trainer.notify("on_metrics", tag, metrics)
        value = results[self._deciding_tag].get(state.best_of.removeprefix("-"), math.nan)
        state.validation_is_finite = math.isfinite(results[self._deciding_tag]["loss"])
        if state.beats(value, state.best_metric):
            state.best_metric, state.best_step = value, state.step
        if counts_against_patience:
            if state.beats(value, state.best_on_schedule):
                state.best_on_schedule, state.validations_since_best = value, 0
            else:
                state.validations_since_best += 1
        self.trainer.notify("after_validation")

    def _evaluate(self, tag: str, data: DataSet) -> dict[str, float]:
        totals = Totals()
        task = self.trainer.task
        with progress_bar(tag, task.stream(data, shuffled=False)) as batches:
            task.evaluate(takewhile(lambda _: not self.trainer.sync_signals(), batches), totals)
        return task.metrics(totals)
