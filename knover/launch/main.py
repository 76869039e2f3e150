"""What every entry point does: plan the job, then run it, and turn its end into an exit status."""

import codecs
import importlib.util
import io
import logging
import os
import re
import signal
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from knover.commands import dry_run, inspect_data
from knover.commands.table import JOBS
from knover.common.errors import USER_ERROR_STATUS, Findings, Interrupted, UserError
from knover.common.lock import FolderLock
from knover.common.signals import ending_quietly_on_a_closed_pipe, handling_signals
from knover.config.describe import help_text
from knover.config.jobs import FILE_JOBS, MODEL_JOBS, REPLY_JOBS
from knover.config.sources import Sources
from knover.launch.logs import log_to_folder, log_to_terminal, logger
from knover.launch.supervisor import Supervisor, follow_the_supervisor
from knover.planning.job_spec import JobSpec, Needs
from knover.planning.plan import Plan, ToolPlan, make_plan, make_tool_plan
from knover.planning.plugins import read_with_plugins
from knover.planning.rank_plan import needs_supervisor
from knover.planning.sources import choose_job
from knover.planning.starting_point import is_owner
from knover.runtime import device, rank_environment

_MOST_MESSAGES = 30
_LOST_CONNECTION = re.compile("gloo/transport|TCP (receive|send) error")


def main(name: str, arguments: Sequence[str] | None = None) -> int:
    """Run the job of this name, and return its exit status."""
    return ending_quietly_on_a_closed_pipe(lambda: _main(JOBS[name], arguments))


def _main(job: JobSpec, arguments: Sequence[str] | None) -> int:
    is_whole_process = arguments is None
    arguments = sys.argv[1:] if arguments is None else arguments
    if {"-h", "--help"} & set(arguments):
        print(help_text(job, _usage(job), is_short="--help" not in arguments))
        return 0
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            is_ascii = codecs.lookup(stream.encoding).name == "ascii"  # a locale that was never set
            stream.reconfigure(encoding="utf-8" if is_ascii else None, errors="replace")
    log_to_terminal(keep_stdout_free=job.prints_result)
    lock = FolderLock()
    try:
        with handling_signals(process_exits=is_whole_process):
            return _run(job, arguments, lock)
    except UserError as error:
        _log_each(logging.ERROR, error.problems)
        return USER_ERROR_STATUS
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Interrupted as interruption:
        return 128 + interruption.signal_number
    except BrokenPipeError:
        raise
    except Exception as error:
        if rank_environment.world_size() > 1 and _LOST_CONNECTION.search(str(error)):
            logger.error(f"Rank {rank_environment.rank()} lost its connection to another: {str(error).strip()}")
            return rank_environment.PEER_LOST_STATUS
        logger.exception("The job failed.")
        return 1
    finally:
        lock.release()


def main_by_run_mode(arguments: Sequence[str] | None = None) -> int:
    return main(choose_job(sys.argv[1:] if arguments is None else arguments, os.environ), arguments)


def _usage(job: JobSpec) -> str:
    """Knover's jobs and tools can also be started as modules."""
    for package in ("knover.scripts", "knover.tools"):
        if importlib.util.find_spec(f"{package}.{job.name}"):
            return f"python -m {package}.{job.name}"
    return f"knover {job.name}"


def _run(job: JobSpec, arguments: Sequence[str], lock: FolderLock) -> int:
    if rank_environment.is_launched():
        rank_environment.remove_environment_dumps()
        follow_the_supervisor()
    findings = Findings()
    try:
        sources = read_with_plugins(job.name, arguments, os.environ, findings)
        plan = _prepare(job, sources, lock, findings)
    except UserError:
        _log_each(logging.WARNING, findings.warnings)
        raise
    if isinstance(plan, Plan) and needs_supervisor(plan.options):
        lock.release()  # the first rank takes it, and repeats the findings
        return Supervisor(plan, arguments).run()
    _log_each(logging.WARNING, findings.warnings)
    _log_each(logging.INFO, findings.notes)
    if plan.options.run.debug:
        logger.setLevel(logging.DEBUG)
    if plan.options.run.dry_run:
        dry_run.run(plan, sources)
        return 0
    if plan.options.run.inspect_data:
        assert isinstance(plan, Plan)
        inspect_data.run(plan)
        return 0
    if job.does(MODEL_JOBS) and not sources.last("plugins"):  # importing plugins has started Paddle already
        device.start(needs_paddle=not job.does(REPLY_JOBS))
    assert job.run
    job.run(plan)
    return 0


def _prepare(job: JobSpec, sources: Sources, lock: FolderLock, findings: Findings) -> Plan | ToolPlan:
    if job.needs == Needs.OPTIONS:
        return make_tool_plan(job.name, sources, findings)
    plan = make_plan(job.name, sources, lock, findings)
    run = plan.options.run
    if job.does(FILE_JOBS) and not run.inspect_data and is_owner(plan.options):
        lock.acquire(Path(run.save_path))
    if run.log_dir and not (run.inspect_data or run.dry_run) and not needs_supervisor(plan.options):
        log_to_folder(Path(run.log_dir), plan.start.continues_in_place or rank_environment.LIFELINE in os.environ)
    return plan


def _log_each(level: int, messages: Iterable[str]) -> None:
    distinct = list(dict.fromkeys(messages))
    for message in distinct[:_MOST_MESSAGES]:
        logger.log(level, message)
    if len(distinct) > _MOST_MESSAGES:
        logger.log(level, f"... and {len(distinct) - _MOST_MESSAGES} more.")
