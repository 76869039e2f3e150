"""TensorBoard events."""

import logging
import os
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from knover.common.writing import explaining_write_errors
from knover.training.trainer import Callback

logger = logging.getLogger(__name__)

_TIMERS = {"tokens_per_second", "seconds_per_step", "peak_memory_mb", "seconds_left"}


class TensorBoard(Callback):
    """Writes in the training thread: SummaryWriter blocks for ever once its own thread has met a full disk."""

    def on_start(self, resources: ExitStack) -> None:
        from tensorboardX.event_file_writer import EventsWriter  # slow to import, and most runs do without
        from tensorboardX.proto import event_pb2

        options = self.options.monitor
        self._left_out = {"skipped"}
        if not options.log_timers_to_tensorboard:
            self._left_out |= _TIMERS
        if not options.log_loss_scale_to_tensorboard:
            self._left_out.add("loss_scale")
        self._event = event_pb2.Event
        folder = Path(options.tensorboard_dir)
        with explaining_write_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
            self._writer: Any = EventsWriter(str(folder / "events"), f".{os.getpid()}.{time.time_ns()}")
        # This makes TensorBoard forget the steps that a resumed run takes again.
        restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._queue = [self._event(wall_time=time.time(), step=self.state.step + 1, session_log=restart)]
        resources.callback(self._flush, and_close=True)

    def on_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        self.write(split, {name: value for name, value in metrics.items() if name not in self._left_out})

    def write(self, group: str, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            summary = {"value": [{"tag": f"{group}/{name}", "simple_value": value}]}
            self._queue.append(self._event(wall_time=time.time(), step=self.state.step, summary=summary))
        if len(self._queue) >= self.options.monitor.tensorboard_queue_size:
            self._flush()

    def _flush(self, and_close: bool = False) -> None:
        events, self._queue = self._queue, []
        if self._writer is None:
            return
        try:
            for event in events:
                self._writer.write_event(event)
            self._writer.flush()
            if and_close:
                self._writer.close()
        except OSError as error:
            self._writer = None
            logger.warning(f"tensorboard_dir cannot be written ({error.strerror}). Training goes on without it.")
