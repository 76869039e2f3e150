"""A Chrome trace of a range of steps."""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import paddle.profiler

from knover.common.writing import explaining_write_errors
from knover.training.step import StepResult
from knover.training.trainer import Callback

logger = logging.getLogger(__name__)


class Profile(Callback):
    _profiler: Any = None
    _first_step: int | None = None

    def on_start(self, resources: ExitStack) -> None:
        self._folder = Path(self.options.monitor.profile_output or Path(self.options.run.save_path) / "profile")
        with explaining_write_errors(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
        resources.callback(self._finish)

    def before_step(self) -> None:
        options, step = self.options.monitor, self.state.step + 1
        if self._first_step is None and options.profile_start_step <= step <= options.profile_stop_step:
            self._first_step = step
            self._profiler = paddle.profiler.Profiler(on_trace_ready=self._export)
            self._profiler.start()

    def after_step(self, result: StepResult) -> None:
        if self._profiler and self.state.step < self.options.monitor.profile_stop_step:
            self._profiler.step()
        else:
            self._finish()

    def on_end(self) -> None:
        if self._first_step is None:
            logger.warning(
                "There is no trace: no step of this run was between profile_start_step and profile_stop_step."
            )

    def _finish(self) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler:
            profiler.stop()

    def _export(self, profiler: Any) -> None:
        path = self._folder / f"steps_{self._first_step}_to_{self.state.step}.json"
        profiler.export(str(path), "json")
        logger.info(f"Wrote the trace {path}. Open it in Perfetto or chrome://tracing.")
