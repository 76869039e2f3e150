"""The task's own warnings about how training goes, such as that Plato's latent values collapse."""

import logging

from knover.tasks.totals import Totals
from knover.training.step import StepResult
from knover.training.trainer import Callback, Trainer

logger = logging.getLogger(__name__)

_STEPS_JUDGED = 200
_FEWEST_STEPS = 20


class TaskWarnings(Callback):
    """Asks after every 200 steps and at the end, and stops asking once it has warned."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._totals, self._steps = Totals(), 0
        self._has_warned = False

    def after_step(self, result: StepResult) -> None:
        if result.skipped or self._has_warned:
            return
        self._totals.merge(result.totals)
        self._steps += 1
        if self._steps == _STEPS_JUDGED:
            self._ask()

    def on_end(self) -> None:
        if self._steps >= _FEWEST_STEPS and not self.trainer.is_cut_short:
            self._ask()

    def _ask(self) -> None:
        for warning in self.trainer.task.training_warnings(self._totals):
            logger.warning(warning)
            self._has_warned = True
        self._totals, self._steps = Totals(), 0
