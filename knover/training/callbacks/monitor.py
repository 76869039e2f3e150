"""Norms of single parameters, of their gradients and of their optimiser state."""

import logging
import re
from collections.abc import Callable

from knover.common.errors import UserError, some_of
from knover.training.callbacks.tensorboard import TensorBoard
from knover.training.step import StepResult
from knover.training.trainer import Callback, Trainer

logger = logging.getLogger(__name__)


class NormMonitor(Callback):
    def __init__(self, trainer: Trainer, board: TensorBoard | None) -> None:
        super().__init__(trainer)
        options = self.options.monitor
        self._board = board
        parameters = trainer.stepper.optimizer.parameters
        self._ranks = trainer.task.ranks
        all_names = self._ranks.merge(dict.fromkeys(parameters))  # a rank may hold only some of the weights
        self._names = {
            name for name in all_names if bool(re.search(options.monitor_target, name)) != options.monitor_invert
        }
        if not self._names:
            raise UserError(f"monitor_target selects no parameter. Their names are like {some_of(all_names)}.")
        self._watched = {name: parameter for name, parameter in parameters.items() if name in self._names}

    def after_step(self, result: StepResult) -> None:
        options = self.options.monitor
        if self.state.step % options.monitor_step_interval:
            return
        grad_norms = {name: norm for name, norm in result.grad_norms.items() if name in self._names}
        self._record("grad_norm", options.local_norm_format, lambda: grad_norms)
        self._record(
            "weight_norm", options.weight_state_format, lambda: self.trainer.stepper.optimizer.norms(self._watched)
        )
        self._record("optimizer_norm", options.optimizer_state_format, self._moment_norms)

    def _moment_norms(self) -> dict[str, float]:
        optimizer = self.trainer.stepper.optimizer
        norms = {}
        for kind in ("moment1", "moment2"):
            moments = {name: moment for name, moment in optimizer.slots(kind) if name in self._watched}
            for name, norm in optimizer.norms(moments).items():
                norms[f"{name}/{kind}"] = norm
        return norms

    def _record(self, group: str, destinations: str, measure: Callable[[], dict[str, float]]) -> None:
        destinations = destinations or ("tensorboard" if self._board else "log")
        if destinations == "none":
            return
        values = self._ranks.merge(measure())
        if "log" in destinations:
            logger.info(
                f"[{group}][{self.state.step}] " + ", ".join(f"{name}: {norm:.4g}" for name, norm in values.items())
            )
        if self._board and "tensorboard" in destinations:
            self._board.write(group, values)
