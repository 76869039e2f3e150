"""Each expert's share of its layer's tokens, in the log and in TensorBoard."""

import logging

from knover.training.callbacks.tensorboard import TensorBoard
from knover.training.step import StepResult
from knover.training.trainer import Callback, Trainer

logger = logging.getLogger(__name__)


class ExpertLoad(Callback):
    def __init__(self, trainer: Trainer, board: TensorBoard | None) -> None:
        super().__init__(trainer)
        self._board = board if self.options.monitor.log_expert_load_to_tensorboard else None

    def after_step(self, result: StepResult) -> None:
        if self.state.step % self.options.run.log_steps:
            return
        for layer, load in result.expert_loads.items():
            shares = (load / load.sum()).tolist()
            if self.options.monitor.print_expert_load:
                listed = " ".join(f"{share:.1%}" for share in shares)
                logger.info(f"[experts] step: {self.state.step}, layer {layer}: {listed}")
            if self._board:
                self._board.write(f"expert_load_{layer}", {str(expert): share for expert, share in enumerate(shares)})
