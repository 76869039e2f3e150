"""The learning rate of each update."""

import dataclasses
import math

from knover.config.training_options import FROM_THE_DATA, ScheduleOptions


def needs_run_length(options: ScheduleOptions) -> bool:
    decays_to_the_end = options.lr_scheduler in ("linear", "cosine") and options.max_decay_steps == FROM_THE_DATA
    return decays_to_the_end or options.warmup_ratio > 0


def fitted_to(options: ScheduleOptions, total_updates: int) -> ScheduleOptions:
    """The options with warmup_ratio and max_decay_steps=auto turned into steps."""
    warmup_steps = math.ceil(round(options.warmup_ratio * total_updates, 6)) or options.warmup_steps
    if options.warmup_ratio and options.max_warmup_steps:
        warmup_steps = min(warmup_steps, options.max_warmup_steps)
    max_decay_steps = total_updates if options.max_decay_steps == FROM_THE_DATA else options.max_decay_steps
    return dataclasses.replace(options, warmup_steps=warmup_steps, max_decay_steps=max_decay_steps)


def learning_rate(options: ScheduleOptions, update: int) -> float:
    """`update` counts from 1."""
    peak, warmup = options.learning_rate, options.warmup_steps
    if update <= warmup:
        return options.warmup_lr_init + (peak - options.warmup_lr_init) * update / warmup
    if options.lr_scheduler == "constant" or (options.lr_scheduler == "noam" and not warmup):
        return peak
    if options.lr_scheduler == "noam":
        return peak * math.sqrt(warmup / update)
    done = min((update - warmup) / max(options.max_decay_steps - warmup, 1), 1.0)
    left = 1 - done if options.lr_scheduler == "linear" else (1 + math.cos(math.pi * done)) / 2
    return options.min_learning_rate + (peak - options.min_learning_rate) * left
