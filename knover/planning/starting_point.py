"""Which checkpoint a job starts from, and whether it may write where it was told to."""

import os
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from knover.checkpoint.base import Checkpoint
from knover.checkpoint.opening import open_checkpoint, with_its_base
from knover.checkpoint.store import CheckpointStore
from knover.common.errors import Findings, UserError, some_of
from knover.common.lock import FolderLock
from knover.config.jobs import EVALUATE, FILE_JOBS, TRAIN
from knover.config.options import Options
from knover.config.settings import COMMAND_LINE
from knover.config.sources import Sources
from knover.planning.job_spec import Needs, job_spec
from knover.runtime import rank_environment


@dataclass(frozen=True)
class StartingPoint:
    checkpoint: Checkpoint | None = None
    resumes: bool = False
    """The optimiser and the progress are loaded too, not just the weights."""
    continues_in_place: bool = False
    """The checkpoint is in save_path, so what is there belongs to this run."""


def is_owner(options: Options) -> bool:
    """Of all the job's processes, this is the one that may change save_path."""
    rank = rank_environment.rank() if rank_environment.is_launched() else options.parallel.node_rank
    return rank == 0 and not options.run.dry_run


def find_starting_point(options: Options, sources: Sources, lock: FolderLock, findings: Findings) -> StartingPoint:
    if options.run.inspect_data:  # nothing is written, so save_path may be busy or full
        is_named = options.model.init_params or options.model.init_checkpoint
        return StartingPoint(_named_checkpoint(options, findings) if is_named else None)
    store = CheckpointStore(Path(options.run.save_path))
    if options.job.does(FILE_JOBS) and store.root.exists():
        if not store.root.is_dir():
            raise UserError(f"save_path: {store.root} is a file. Name a folder.")
        if is_owner(options):
            lock.acquire(store.root)
    if not options.job.does(TRAIN):
        return StartingPoint(_named_checkpoint(options, findings))

    if store.root.exists() and is_owner(options):
        store.recover()
    # An init_checkpoint on the command line outranks a resume_training that is only in the conf.
    typed = {name for name, origin in options.origins.items() if origin == COMMAND_LINE}
    is_outranked = "init_checkpoint" in typed and "resume_training" not in typed
    seeks_newest = options.saving.resume_training and not is_outranked
    if seeks_newest and (newest := store.newest_sound(findings)):
        if options.model.init_checkpoint:
            findings.notes.append(f"init_checkpoint does not apply: resume_training found {newest}.")
        return StartingPoint(with_its_base(newest, options.lora.lora_base), resumes=True, continues_in_place=True)
    checkpoint = _named_checkpoint(options, findings)
    resumes = checkpoint is not None and not options.model.init_params
    if checkpoint and resumes and not checkpoint.can_resume:
        findings.problems.append(f"init_checkpoint: {checkpoint} holds weights only. Set init_params instead.")
    is_inside = checkpoint is not None and checkpoint.path.resolve().parent == store.root.resolve()
    in_place = is_inside and resumes
    names = some_of(folder.name for folder in store.folders())
    earlier_run = f"save_path: {store.root} has the checkpoints of an earlier run ({names})."
    if in_place:
        findings.notes.append(f"The run in {store.root} goes on from {checkpoint}, and replaces what came after it.")
    elif is_inside and options.saving.overwrite_save_path:
        findings.problems.append(
            f"overwrite_save_path would delete {checkpoint}, which the run starts from. Choose another save_path. "
            + _command_for_a_new_folder(options, sources)
        )
    elif is_inside:
        findings.problems.append(
            f"{earlier_run} This run starts from {checkpoint}, so it is a new stage, and needs another save_path. "
            + _command_for_a_new_folder(options, sources)
        )
    elif names and seeks_newest:
        findings.problems.append(
            f"{earlier_run} None can be resumed. Choose another save_path, or one as init_checkpoint."
        )
    elif names and not options.saving.overwrite_save_path:
        findings.problems.append(
            f"{earlier_run} Set resume_training=true to continue it. "
            "To start a new run or the next stage, set overwrite_save_path=true to delete them, or choose another "
            f"save_path. {_command_for_a_new_folder(options, sources)}"
        )
    elif seeks_newest and not resumes:
        findings.notes.append(f"resume_training: {store.root} has nothing to resume, so this is a new run.")
    return StartingPoint(checkpoint, resumes, in_place)


def _command_for_a_new_folder(options: Options, sources: Sources) -> str:
    """PLATO-2's three confs share save_path and log_dir, so each stage after the first needs these changed."""
    stem = os.path.relpath(options.run.save_path)
    if Path(stem).name in ("", ".."):
        stem = os.path.join(stem, "output")
    stem += f"_{options.model.model or 'next'}"
    names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
    changes = {"save_path": next(name for name in names if not os.path.lexists(name))}
    if options.run.log_dir:
        changes["log_dir"] = os.path.join(changes["save_path"], "log")
    return sources.command_with(**changes)


def _named_checkpoint(options: Options, findings: Findings) -> Checkpoint | None:
    named = [name for name in ("init_params", "init_checkpoint") if options[name]]
    if len(named) == 2:
        findings.warnings.append("init_checkpoint is not used, because init_params wins. To resume, unset init_params.")
    if named:
        return open_checkpoint(named[0], options[named[0]], options.lora.lora_base)
    if job_spec(options).needs == Needs.TRAINED_MODEL:
        findings.problems.append(f"init_params is required: {options.job.name} needs trained weights.")
    elif options.job.does(EVALUATE):
        findings.warnings.append("init_params is not set, so the model that is evaluated has random weights.")
    return None
