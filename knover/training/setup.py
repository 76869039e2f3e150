"""Putting a trainer together: its state, its schedule and its callbacks."""

import logging
import math
from collections.abc import Mapping
from itertools import islice
from typing import Any

from knover.checkpoint.base import Checkpoint, Reference
from knover.checkpoint.store import CheckpointStore
from knover.common.progress import progress_bar
from knover.config.options import Options
from knover.data.dataset import DataSet
from knover.data.stream import BatchStream, Position
from knover.tasks.base import Task
from knover.training.callbacks.expert_load import ExpertLoad
from knover.training.callbacks.guard import SkipGuard
from knover.training.callbacks.metrics_file import MetricsFile
from knover.training.callbacks.monitor import NormMonitor
from knover.training.callbacks.profile import Profile
from knover.training.callbacks.progress import Progress
from knover.training.callbacks.saving import Saving
from knover.training.callbacks.signals import StopOnSignal
from knover.training.callbacks.tensorboard import TensorBoard
from knover.training.callbacks.validation import Validation
from knover.training.data_position import adopt_data
from knover.training.recompute import enable_recompute
from knover.training.schedule import fitted_to, needs_run_length
from knover.training.state import TrainingState
from knover.training.step import Stepper
from knover.training.trainer import Callback, Trainer

logger = logging.getLogger(__name__)


def build_trainer(task: Task[Any, Any], data: DataSet, resumed: Checkpoint | None) -> Trainer:
    """`resumed` is the checkpoint whose optimiser state and progress the run takes over."""
    options, data_ranks = task.options, task.ranks.degrees.data
    if options.step.use_recompute or options.step.recompute_attention:
        enable_recompute(task.model.transformer, options.step)
    if options.monitor.print_struct:
        logger.info("\n".join(f"{name} {list(weight.shape)}" for name, weight in task.model.named_parameters()))
    stepper = Stepper(task, options.schedule)
    logger.info(f"Optimiser state: {stepper.optimizer.state_bytes() / 2**20:,.2f} MB on this rank.")
    state = TrainingState(step=options.loop.start_step, schedule_origin=options.loop.start_step)
    if resumed:
        resumed.verify(for_resuming=True)
        stepper.optimizer.restore(resumed)
        state = state.updated_from(resumed.training_state())
        logger.info(f"Resuming from {resumed.path}, after step {state.step}.")
    if task.precision.dtype != "float16":
        state.loss_scale = None
    elif not state.loss_scale:
        state.loss_scale = options.precision.amp_loss_scaling
    adopt_data(state, data.paths, options)
    stream = task.stream(data, shuffled=True)
    if needs_run_length(options.schedule):
        updates = _count_updates(stream, state, options, data_ranks)
        stepper.schedule = fitted_to(options.schedule, updates)
        logger.info(f"The run has {updates:,} steps, {stepper.schedule.warmup_steps:,} of them warm-up.")
    for per_epoch, interval in (("evals_per_epoch", "validation_steps"), ("saves_per_epoch", "save_steps")):
        if options[per_epoch] and not options.why_unused(per_epoch):
            steps = math.ceil(_steps_per_epoch(stream, state, options, data_ranks) / options[per_epoch])
            task.options = task.options.replace(**{interval: steps})
            logger.info(f"{per_epoch}={options[per_epoch]} makes {interval}={steps}.")
    return Trainer(task, stream, stepper, state)


def make_callbacks(
    trainer: Trainer,
    validation_sets: Mapping[str, DataSet],
    store: CheckpointStore,
    lora_base: Reference | None,
    continues_in_place: bool,
) -> list[Callback]:
    """In the order in which they are told of each event."""
    monitor = trainer.task.options.monitor
    writes = trainer.task.ranks.is_first
    board = TensorBoard(trainer) if monitor.tensorboard_dir and writes else None
    in_order = [
        StopOnSignal(trainer),
        MetricsFile(trainer, continues_in_place) if writes else None,
        board,
        Profile(trainer) if monitor.profile and writes else None,
        Progress(trainer),
        NormMonitor(trainer, board) if monitor.monitor_on else None,
        ExpertLoad(trainer, board),
        SkipGuard(trainer),
        Validation(trainer, validation_sets) if validation_sets else None,
        Saving(trainer, store, lora_base),
    ]
    return [callback for callback in in_order if callback]


def _count_updates(stream: BatchStream, state: TrainingState, options: Options, data_ranks: int) -> int:
    loop = options.loop
    most = loop.max_steps - state.schedule_origin if loop.max_steps else None
    if most and not loop.num_epochs:
        return most
    per_epoch = _steps_per_epoch(stream, state, options, data_ranks, most)
    if state.steps_per_epoch != per_epoch:  # the steps so far were of another size, or on other data
        position, left = state.position, per_epoch
        if position != Position(position.epoch):
            accumulated = options.step.gradient_accumulation_steps * data_ranks
            is_counted = state.batches_per_epoch is not None  # or `most` ends the run, and the data may be vast
            batches = islice(stream.epoch(position), None if is_counted else per_epoch * accumulated)
            left = math.ceil(sum(1 for _ in batches) / accumulated)
        state.extra_updates = state.step - state.schedule_origin + left - position.epoch * per_epoch
        state.steps_per_epoch = per_epoch
    updates = loop.num_epochs * per_epoch + state.extra_updates
    return min(updates, most or updates)


def _steps_per_epoch(
    stream: BatchStream, state: TrainingState, options: Options, data_ranks: int, most: int | None = None
) -> int:
    """Batches are counted on the first epoch, once: a checkpoint keeps the count. Counting stops at `most` steps."""
    accumulated = options.step.gradient_accumulation_steps * data_ranks
    if state.batches_per_epoch is None:
        limit = most and most * accumulated
        with progress_bar("counting batches", islice(stream, limit)) as batches:
            count = sum(1 for _ in batches)
        if most and count == limit:
            return most
        state.batches_per_epoch = count
    return math.ceil(state.batches_per_epoch / accumulated)
