"""The log lines and the progress bar of training."""

import logging
import math
import time
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, NamedTuple

from knover.common.progress import progress_bar
from knover.runtime.device import peak_memory_mb
from knover.tasks.totals import format_metrics
from knover.training.step import StepResult
from knover.training.trainer import Callback

logger = logging.getLogger(__name__)


class _Mark(NamedTuple):
    time: float
    step: int
    epochs_done: float


class Progress(Callback):
    """A line has its own step's loss and norm, and the speed of the steps since the line before."""

    def on_start(self, resources: ExitStack) -> None:
        self._last_step = self.trainer.last_step or self.options.loop.max_steps  # 0 where it is not known
        self._bar = resources.enter_context(progress_bar("train", total=self._last_step, initial=self.state.step))
        self._first: _Mark | None = None
        self._total_seconds, self._total_tokens = 0.0, 0
        self._has_warned = False
        self._start_window()

    def _start_window(self) -> None:
        self._seconds, self._steps, self._tokens, self._padded = 0.0, 0, 0, 0

    def before_step(self) -> None:
        self._step_began = time.monotonic()

    def after_step(self, result: StepResult) -> None:
        seconds = time.monotonic() - self._step_began
        self._seconds += seconds
        self._steps += 1
        self._tokens += result.tokens
        self._padded += result.padded_tokens
        self._total_seconds += seconds
        self._total_tokens += result.tokens
        schedule = self.trainer.stepper.schedule
        is_past_the_decay = self.state.step - self.state.schedule_origin > schedule.max_decay_steps
        if is_past_the_decay and schedule.learning_rate and not result.learning_rate and not self._has_warned:
            self._has_warned = True
            logger.warning("The learning rate has decayed to 0, so nothing more is learnt. Set max_decay_steps=auto.")
        seconds_left = self._seconds_left(seconds)
        self._bar.set_postfix_str(f"epoch {self.trainer.epoch}, loss {result.metrics['loss']:.3f}", refresh=False)
        self._bar.update()
        if self.state.step % self.options.run.log_steps == 0:
            self._publish(result, seconds_left)
            self._start_window()

    def on_end(self) -> None:
        self.trainer.stream.report()
        speed = f" It ran at {self._total_tokens / self._total_seconds:,.0f} tokens/s." if self._total_seconds else ""
        logger.info(f"Training ends at step {self.state.step}: {self.trainer.stop_reason}.{speed}")

    def _publish(self, result: StepResult, seconds_left: float) -> None:
        metrics: dict[str, Any] = {
            "epoch": self.trainer.epoch,
            **result.metrics,
            "lr": result.learning_rate,
            "grad_norm": result.global_norm,
            "tokens_per_second": self._tokens / self._seconds,
            "seconds_per_step": self._seconds / self._steps,
            "padding_share": 1 - self._tokens / self._padded,
            "peak_memory_mb": peak_memory_mb(),
            "seconds_left": seconds_left,
        }
        if self.state.loss_scale:
            metrics["loss_scale"] = self.state.loss_scale
        if result.skipped:
            metrics["skipped"] = result.skipped
        logger.info(
            f"[train][{self.trainer.epoch}] progress: {self._share_done():.0%} step: {self.state.step}, "
            f"{format_metrics(result.metrics)}, lr: {result.learning_rate:.3e}, grad_norm: {result.global_norm:.3f}, "
            f"speed: {self._steps / self._seconds:.2f} steps/s, tokens/s: {metrics['tokens_per_second']:.0f}, "
            f"padding: {metrics['padding_share']:.0%}, memory: {metrics['peak_memory_mb']:.0f} MB, "
            f"left: {timedelta(seconds=round(seconds_left)) if math.isfinite(seconds_left) else '?'}"
        )
        self.trainer.notify("on_metrics", "train", metrics)

    def _epochs_done(self) -> float:
        return self.trainer.epoch - 1 + self.trainer.share_of_epoch

    def _share_done(self) -> float:
        """Of the whole run, which ends at max_steps or num_epochs, whichever comes first."""
        origin, num_epochs = self.state.schedule_origin, self.options.loop.num_epochs
        share = 0.0
        if self._last_step:
            share = (self.state.step - origin) / (self._last_step - origin)
        if num_epochs and not self.trainer.last_step:
            share = max(share, self._epochs_done() / num_epochs)
        return share

    def _seconds_left(self, step_seconds: float) -> float:
        """At the pace since this process's first step, validation and saving included."""
        now, epochs_done = time.monotonic(), self._epochs_done()
        if self._first is None:
            self._first = _Mark(now, self.state.step, epochs_done)
        num_steps = self.state.step - self._first.step
        if num_steps:
            seconds_per_step = (now - self._first.time) / num_steps
            epochs_per_step = (epochs_done - self._first.epochs_done) / num_steps
        else:
            seconds_per_step = step_seconds
            epochs_per_step = epochs_done / (self.state.step - self.state.schedule_origin)

        steps_left = self._last_step - self.state.step if self._last_step else math.inf
        num_epochs = self.options.loop.num_epochs
        if num_epochs and epochs_per_step > 0:
            steps_left = min(steps_left, (num_epochs - epochs_done) / epochs_per_step)
        return max(steps_left, 0) * seconds_per_step
