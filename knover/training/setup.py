"""Putting a trainer together: its state, its schedule and its callbacks."""

import logging
from collections.abc import Mapping
from typing import Any

from knover.checkpoint.base import Checkpoint, Reference
from knover.checkpoint.store import CheckpointStore
from knover.common.errors import counted
from knover.config.stages import plan_stages
from knover.data.dataset import DataSet
from knover.parallel.pipeline import Pipeline
from knover.tasks.base import Task
from knover.training.callbacks.data_watch import DataWatch
from knover.training.callbacks.expert_load import ExpertLoad
from knover.training.callbacks.guard import SkipGuard
from knover.training.callbacks.metrics_file import MetricsFile
from knover.training.callbacks.monitor import NormMonitor
from knover.training.callbacks.profile import Profile
from knover.training.callbacks.progress import Progress
from knover.training.callbacks.saving import Saving
from knover.training.callbacks.signals import StopOnSignal
from knover.training.callbacks.task_warnings import TaskWarnings
from knover.training.callbacks.tensorboard import TensorBoard
from knover.training.callbacks.validation import Validation
from knover.training.data_position import adopt_data
from knover.training.recompute import enable_recompute, report_offloading
from knover.training.run_length import RunLength
from knover.training.schedule import fitted_to, needs_run_length
from knover.training.state import TrainingState
from knover.training.step import Stepper
from knover.training.trainer import Callback, Trainer

logger = logging.getLogger(__name__)


def build_trainer(task: Task[Any, Any], data: DataSet, resumed: Checkpoint | None) -> Trainer:
    """`resumed` is the checkpoint whose optimiser state and progress the run takes over."""
    options, data_ranks = task.options, task.ranks.degrees.data
    if options.step.activation_offloading:
        report_offloading(options.step)
    if options.step.use_recompute or options.step.recompute_attention or options.step.activation_offloading:
        for transformer in task.model.transformers():
            enable_recompute(transformer, options.step)
    if options.monitor.print_struct:
        logger.info("\n".join(f"{name} {list(weight.shape)}" for name, weight in task.model.named_parameters()))
    task.begin_training(data)
    stepper = Stepper(task, options.schedule, _pipeline(task))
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
    length = RunLength(stream, state, options, data_ranks)
    if needs_run_length(options.schedule):
        total_steps = length.total_steps()
        stepper.schedule = fitted_to(options.schedule, total_steps)
        logger.info(f"The run has {counted(total_steps, 'step')}, {stepper.schedule.warmup_steps:,} of them warm-up.")
    task.options = task.options.replace(**length.intervals())
    trainer = Trainer(task, stream, stepper, state)
    if options.loop.num_epochs % 1:
        trainer.last_step = state.schedule_origin + length.total_steps()
    return trainer


def _pipeline(task: Task[Any, Any]) -> Pipeline | None:
    ranks = task.ranks
    if ranks.degrees.pp == 1:
        return None
    stages = plan_stages(task.model.config, ranks.degrees.pp, task.options.parallel.layers_per_stage)
    models = [task.model, task.reference.model] if task.reference else [task.model]
    return Pipeline(models, stages[ranks.pp_index], ranks)


def make_callbacks(
    trainer: Trainer,
    validation_sets: Mapping[str, DataSet],
    store: CheckpointStore,
    lora_base: Reference | None,
    continues_in_place: bool,
) -> list[Callback]:
    """The order matters: the trainer calls them in this order at each event."""
    monitor = trainer.task.options.monitor
    writes = trainer.task.ranks.is_first
    board = TensorBoard(trainer) if monitor.tensorboard_dir and writes else None
    data_paths = [path for data in (trainer.stream.data, *validation_sets.values()) for path in data.paths]
    in_order = [
        StopOnSignal(trainer),
        DataWatch(trainer, data_paths) if writes else None,
        MetricsFile(trainer, continues_in_place) if writes else None,
        board,
        Profile(trainer) if monitor.profile and writes else None,
        Progress(trainer),
        NormMonitor(trainer, board) if monitor.monitor_on else None,
        ExpertLoad(trainer, board),
        TaskWarnings(trainer),
        SkipGuard(trainer),
        Validation(trainer, validation_sets) if validation_sets else None,
        Saving(trainer, store, lora_base),
    ]
    return [callback for callback in in_order if callback]
