"""The log lines and the progress bar of training."""

import logging
import math
import time
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

from knover.common.progress import progress_bar
from knover.runtime.device import peak_memory_mb
from knover.tasks.totals import format_metrics
from knover.training.step import StepResult
from knover.training.trainer import Callback

logger = logging.getLogger(__name__)


class Progress(Callback):
    """A line has its own step's loss and norm, and the speed of the steps since the line before."""

    def on_start(self, resources: ExitStack) -> None:
        self._bar = resources.enter_context(
            progress_bar("train", total=self.options.loop.max_steps, initial=self.state.step)
        )
        self._first: tuple[float, int, float] | None = None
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
        figures: dict[str, Any] = {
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
            figures["loss_scale"] = self.state.loss_scale
        if result.skipped:
            figures["skipped"] = result.skipped
        logger.info(
            f"[train][{self.trainer.epoch}] progress: {self.trainer.share_of_epoch:.0%} step: {self.state.step}, "
            f"{format_metrics(result.metrics)}, lr: {result.learning_rate:.3e}, grad_norm: {result.global_norm:.3f}, "
            f"speed: {self._steps / self._seconds:.2f} steps/s, tokens/s: {figures['tokens_per_second']:.0f}, "
            f"padding: {figures['padding_share']:.0%}, memory: {figures['peak_memory_mb']:.0f} MB, "
            f"left: {timedelta(seconds=round(seconds_left)) if math.isfinite(seconds_left) else '?'}"
        )
        self.trainer.notify("on_metrics", "train", figures)

    def _seconds_left(self, step_seconds: float) -> float:
        """Until max_steps or num_epochs, whichever comes first, at the pace so far."""
        now, loop = time.monotonic(), self.options.loop
        epochs_done = self.trainer.epoch - 1 + self.trainer.share_of_epoch
        self._first = self._first or (now, self.state.step, epochs_done)
        began, first_step, first_epochs_done = self._first
        steps = self.state.step - first_step
        steps_left = loop.max_steps - self.state.step if loop.max_steps else math.inf
        if loop.num_epochs:
            updates = self.state.step - self.state.schedule_origin
            covered = (epochs_done - first_epochs_done) / steps if steps else epochs_done / updates
            steps_left = min(steps_left, (loop.num_epochs - epochs_done) / covered if covered > 0 else math.inf)
        return max(steps_left, 0) * ((now - began) / steps if steps else step_seconds)
