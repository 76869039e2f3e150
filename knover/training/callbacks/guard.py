"""Reporting skipped steps, and giving up when there are too many in a row."""

import logging

from knover.common.errors import UserError
from knover.training.step import NOT_FINITE, OVERFLOW, SPIKE, StepResult
from knover.training.trainer import Callback

logger = logging.getLogger(__name__)


class SkipGuard(Callback):
    """Giving up saves nothing: a run that has diverged must not replace its last good checkpoint."""

    def after_step(self, result: StepResult) -> None:
        state, options = self.state, self.options.step
        if not result.skipped:
            state.nonfinite_in_a_row = state.spikes_in_a_row = 0
            return
        if result.skipped == OVERFLOW:
            logger.info(f"Step {state.step} is skipped: float16 overflowed. The loss scale is {state.loss_scale:g}.")
            return
        figures = f"loss {result.metrics['loss']:.4g}, gradient norm {result.global_norm:.4g}"
        logger.warning(f"Step {state.step} is skipped ({result.skipped}): {figures}.")
        state.nonfinite_in_a_row += result.skipped == NOT_FINITE
        state.spikes_in_a_row += result.skipped == SPIKE
        if state.nonfinite_in_a_row >= (1 if options.check_for_nan_in_loss_and_grad else options.max_nonfinite_steps):
            option = (
                "check_for_nan_in_loss_and_grad" if options.check_for_nan_in_loss_and_grad else "max_nonfinite_steps"
            )
            raise UserError(
                f"Stopped at step {state.step}: the loss or the gradient was not finite for "
                f"{state.nonfinite_in_a_row} step(s) in a row ({option}). None of them reached the weights. "
                "Lower learning_rate or raise warmup_steps, and resume from the last checkpoint."
            )
        may_skip = options.use_skip_data_by_global_norm
        if state.spikes_in_a_row >= (options.global_norm_spike_count_threshold if may_skip else 1):
            option = "global_norm_spike_count_threshold" if may_skip else "check_for_global_norm"
            raise UserError(
                f"Stopped at step {state.step}: the gradient norm was above global_norm_spike_threshold="
                f"{options.global_norm_spike_threshold:g} for {state.spikes_in_a_row} step(s) in a row ({option}). "
                "Raise the threshold or lower learning_rate, and resume."
            )
