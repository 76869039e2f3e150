"""How options find the jobs that they apply to. An option names kinds of job, and a job says which kinds it is."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any


class JobKind(Flag):
    TRAIN = auto()
    EVALUATE = auto()
    INFER = auto()
    """Writes a prediction for each row of a file."""
    LIVE = auto()
    """Answers turns as they come, from a person, a client or a model."""
    MODEL = auto()
    """Builds a model."""
    RANKS = auto()
    """Can run as several processes."""
    CHECKPOINT = auto()
    """Reads init_params."""
    TOKENIZER = auto()
    RECORDS = auto()
    """Turns dialogues into token ids, within budgets."""
    DATA = auto()
    """Reads data files in any format."""
    ANY = auto()
    """Every job is of this kind."""


NO_JOB = JobKind(0)
EVERY_JOB = JobKind.ANY
TRAIN, EVALUATE, INFER, LIVE_JOBS = JobKind.TRAIN, JobKind.EVALUATE, JobKind.INFER, JobKind.LIVE
MODEL_JOBS, RANK_JOBS, CHECKPOINT_JOBS = JobKind.MODEL, JobKind.RANKS, JobKind.CHECKPOINT
TOKENIZER_JOBS, RECORD_JOBS, DATA_JOBS = JobKind.TOKENIZER, JobKind.RECORDS, JobKind.DATA
SCORED_JOBS = TRAIN | EVALUATE
FILE_JOBS = TRAIN | EVALUATE | INFER
REPLY_JOBS = INFER | LIVE_JOBS

BUILDS_A_MODEL = MODEL_JOBS | CHECKPOINT_JOBS | TOKENIZER_JOBS | RECORD_JOBS
"""The kinds that every job with a model is of."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """What decides which options a job takes. planning/job_spec.py has the rest of a job's description."""

    name: str
    summary: str = ""
    """One sentence, for --help."""
    kinds: JobKind = NO_JOB
    options: tuple[type, ...] = ()
    """Dataclasses with options of its own."""
    also_takes: tuple[str, ...] = ()
    """Single options that its kinds do not bring."""
    never_takes: tuple[str, ...] = ()
    args_variable: str = "infer_args"
    """The conf variable that holds further flags for it."""
    secret_variable: str = ""
    """An option that it reads from the environment even without a conf, so that no command line shows the value."""
    continues_conversations: bool = False
    """A context usually begins with the one before it, so the keys and values of that one are worth keeping."""

    def does(self, kinds: JobKind) -> bool:
        """Whether the job is of at least one of these kinds."""
        return bool((self.kinds | EVERY_JOB) & kinds)


JOBS: dict[str, Any] = {}
"""The JobSpec of each name. knover/commands/table.py fills it."""
RUN_MODES: list[str] = []
"""The names of those that a command line or a conf can start."""


def all_jobs() -> Mapping[str, Any]:
    """After this call, the options of every job, model and task are known too."""
    importlib.import_module("knover.commands.table")
    return JOBS
