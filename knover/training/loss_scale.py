"""float16 loses small gradients, so the loss is multiplied by a factor that adapts."""

from knover.config.job_options import PrecisionOptions
from knover.training.state import TrainingState

_LOWEST = 1.0


def adapt_loss_scale(state: TrainingState, options: PrecisionOptions, overflowed: bool) -> bool:
    """Update the scale after a step. True if the step overflowed and a lower scale may cure that."""
    if state.loss_scale is None or not options.use_dynamic_loss_scaling:
        return False
    is_curable = overflowed and state.loss_scale > _LOWEST
    state.overflows_in_a_row = state.overflows_in_a_row + 1 if overflowed else 0
    state.clean_steps = 0 if overflowed else state.clean_steps + 1
    if state.overflows_in_a_row >= options.decr_every_n_nan_or_inf:
        state.loss_scale, state.overflows_in_a_row = max(state.loss_scale / 2, _LOWEST), 0
    elif state.clean_steps >= options.incr_every_n_steps:
        state.loss_scale, state.clean_steps = state.loss_scale * 2, 0
    return is_curable
