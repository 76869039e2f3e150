"""TensorBoard events."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from knover.common.writing import explaining_write_errors
from knover.training.trainer import Callback

_TIMERS = {"tokens_per_second", "seconds_per_step", "peak_memory_mb", "seconds_left"}


class TensorBoard(Callback):
    def on_start(self, resources: ExitStack) -> None:
        from tensorboardX import SummaryWriter  # slow to import, and most runs do without

        options = self.options.monitor
        self._left_out = {"skipped"}
        self._left_out |= set() if options.log_timers_to_tensorboard else _TIMERS
        self._left_out |= set() if options.log_loss_scale_to_tensorboard else {"loss_scale"}
        with explaining_write_errors(Path(options.tensorboard_dir)):
            # purge_step makes TensorBoard forget the steps that a resumed run takes again.
            self._writer = resources.enter_context(
                SummaryWriter(
                    options.tensorboard_dir, purge_step=self.state.step + 1, max_queue=options.tensorboard_queue_size
                )
            )

    def on_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        self.write(split, {name: value for name, value in metrics.items() if name not in self._left_out})

    def write(self, group: str, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(f"{group}/{name}", value, self.state.step)
