"""The training job."""

import logging
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from knover.checkpoint.store import CheckpointStore
from knover.commands.resolved_conf import write_resolved_conf
from knover.common.errors import Interrupted, UserError
from knover.config.jobs import BUILDS_A_MODEL, DATA_JOBS, RANK_JOBS, TRAIN
from knover.data.files import deciding_tag
from knover.planning.job_spec import JobSpec, Needs
from knover.planning.plan import Plan
from knover.planning.training_checks import declared_metrics
from knover.tasks.totals import Totals

if TYPE_CHECKING:
    from knover.training.trainer import Trainer

logger = logging.getLogger(__name__)


def run(plan: Plan) -> None:
    from knover.training.setup import make_callbacks

    options, start = plan.options, plan.start
    trainer = trainer_for(plan)
    store = CheckpointStore(Path(options.run.save_path))
    lora_base = start.checkpoint.reference() if start.checkpoint and options.lora.lora_rank else None
    trainer.callbacks = make_callbacks(trainer, plan.validation_sets, store, lora_base, start.continues_in_place)
    _check_validation(plan, trainer)
    ranks, state = trainer.task.ranks, trainer.state
    if any(other != (state.step, state.data_signature) for other in ranks.gather((state.step, state.data_signature))):
        raise UserError("The ranks start from different checkpoints or data. Put both where every machine sees them.")
    if ranks.is_first:
        if options.saving.overwrite_save_path and not start.continues_in_place:
            for folder in store.folders():
                logger.info(f"Deleting {folder}, as overwrite_save_path asks.")
                store.delete(folder)
        write_resolved_conf(plan, state.step if start.continues_in_place else None)
    trainer.run()
    if trainer.stopped_by:
        raise Interrupted(trainer.stopped_by)


def trainer_for(plan: Plan) -> "Trainer":
    from knover.commands.building import build_task
    from knover.training.setup import build_trainer

    return build_trainer(build_task(plan), plan.data, plan.start.checkpoint if plan.start.resumes else None)


def _check_validation(plan: Plan, trainer: "Trainer") -> None:
    """A bad row or an unknown metric should stop the job now, and not at the first validation."""
    for data in plan.validation_sets.values():
        for _ in trainer.task.stream(data, shuffled=False):
            pass
    name = plan.options.loop.eval_metric.removeprefix("-")
    if plan.validation_sets and name not in declared_metrics(plan.options):  # a plugin's, which only running it shows
        task, totals = trainer.task, Totals()
        data = plan.validation_sets[deciding_tag(plan.validation_sets)]
        task.evaluate(islice(task.stream(data, shuffled=False), 1), totals)
        metrics = task.metrics(totals)
        if name not in metrics:
            raise UserError(f"eval_metric: this model has no metric {name!r}, only {', '.join(metrics)}.")


SPEC = JobSpec(
    name="train",
    summary="Train a model. Checkpoints and metrics.jsonl go to save_path.",
    run=run,
    needs=Needs.MODEL,
    kinds=BUILDS_A_MODEL | RANK_JOBS | DATA_JOBS | TRAIN,
    args_variable="train_args",
    data_option="train_file",
)
