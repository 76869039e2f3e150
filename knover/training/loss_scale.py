"""float16 loses small gradients, so the loss is multiplied by a factor that adapts."""

from knover.config.job_options import PrecisionOptions
from knover.training.state import TrainingState

_LOWEST = 1.0


def adapt_loss_scale(state: TrainingState, options: PrecisionOptions, overflowed: bool) -> bool:
    """Update the scale after a step. True if the step overflowed and a lower scale may cure that."""
    if state.loss_scale is None or not options.use_dynamic_loss_scaling:
        return False
    if not overflowed:
        state.overflows_in_a_row = 0
        state.clean_steps += 1
        if state.clean_steps >= options.incr_every_n_steps:
            state.loss_scale *= 2
            state.clean_steps = 0
        return False

    can_be_lowered = state.loss_scale > _LOWEST
    state.clean_steps = 0
    state.overflows_in_a_row += 1
    if state.overflows_in_a_row >= options.decr_every_n_nan_or_inf:
        state.loss_scale = max(state.loss_scale / 2, _LOWEST)
        state.overflows_in_a_row = 0
    return can_be_lowered
