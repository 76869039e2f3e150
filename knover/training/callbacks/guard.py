"""Reporting skipped steps, and giving up when there are too many in a row."""

import logging

from knover.common.errors import UserError, counted
from knover.training.step import NOT_FINITE, OVERFLOW, SPIKE, StepResult
from knover.training.trainer import Callback

logger = logging.getLogger(__name__)


class SkipGuard(Callback):
    """Giving up saves nothing: a run that has diverged must not replace its last good checkpoint."""

    def after_step(self, result: StepResult) -> None:
        state = self.state
        if not result.skipped:
            state.nonfinite_in_a_row = state.spikes_in_a_row = 0
            return
        if result.skipped == OVERFLOW:
            logger.info(f"Step {state.step} is skipped: float16 overflowed. The loss scale is {state.loss_scale:g}.")
            return
        figures = f"loss {result.metrics['loss']:.4g}, gradient norm {result.global_norm:.4g}"
        logger.warning(f"Step {state.step} is skipped ({result.skipped}): {figures}.")
        if result.skipped == NOT_FINITE:
            state.nonfinite_in_a_row += 1
            self._check_nonfinite_steps()
        elif result.skipped == SPIKE:
            state.spikes_in_a_row += 1
            self._check_spikes()

    def _check_nonfinite_steps(self) -> None:
        state, options = self.state, self.options.step
        if options.check_for_nan_in_loss_and_grad:
            option, limit = "check_for_nan_in_loss_and_grad", 1
        else:
            option, limit = "max_nonfinite_steps", options.max_nonfinite_steps
        if state.nonfinite_in_a_row >= limit:
            raise UserError(
                f"Stopped at step {state.step}: the loss or the gradient was not finite for "
                f"{counted(state.nonfinite_in_a_row, 'step')} in a row ({option}). None of them reached the weights. "
                "Lower learning_rate or raise warmup_steps, and resume from the last checkpoint."
            )

    def _check_spikes(self) -> None:
        state, options = self.state, self.options.step
        if options.use_skip_data_by_global_norm:
            option, limit = "global_norm_spike_count_threshold", options.global_norm_spike_count_threshold
        else:
            option, limit = "check_for_global_norm", 1
        if state.spikes_in_a_row >= limit:
            raise UserError(
                f"Stopped at step {state.step}: the gradient norm was above global_norm_spike_threshold="
                f"{options.global_norm_spike_threshold:g} for {counted(state.spikes_in_a_row, 'step')} in a row "
                f"({option}). Raise the threshold or lower learning_rate, and resume."
            )
