"""What every entry point does: plan the job, then run it, and turn its end into an exit status."""

import codecs
import importlib
import io
import logging
import os
import re
import signal
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from knover.common.errors import USER_ERROR_STATUS, Findings, Interrupted, UserError
from knover.common.lock import FolderLock
from knover.common.signals import handling_signals
from knover.config.describe import help_text
from knover.config.schema import ANALYSES, CHATS, CONVERT, EXPAND, FILE_JOBS, MODEL_JOBS, TEXT_TOOLS, TOOLS
from knover.config.sources import Sources, choose_job, read_sources
from knover.launch.logs import log_to_folder, log_to_terminal, logger
from knover.launch.supervisor import Supervisor, follow_the_supervisor
from knover.planning.plan import Plan, ToolPlan, make_plan, make_tool_plan
from knover.planning.plugins import import_plugins
from knover.planning.rank_plan import needs_supervisor
from knover.planning.starting_point import is_owner
from knover.runtime import device, rank_environment

_MOST_MESSAGES = 30
_LOST_CONNECTION = re.compile("gloo/transport|TCP (receive|send) error")


def main(job: str, summary: str, arguments: Sequence[str] | None = None) -> int:
    is_whole_process = arguments is None
    arguments = sys.argv[1:] if arguments is None else arguments
    if {"-h", "--help"} & set(arguments):
        print(help_text(job, f"python -m knover.{'scripts' if job in MODEL_JOBS else 'tools'}.{job}", summary))
        return 0
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            is_ascii = codecs.lookup(stream.encoding).name == "ascii"  # a locale that was never set
            stream.reconfigure(encoding="utf-8" if is_ascii else None, errors="replace")
    log_to_terminal(keep_stdout_free=job in CHATS | TOOLS | CONVERT)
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
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or flushing at exit fails again
        return 128 + signal.SIGPIPE
    except Exception as error:
        if rank_environment.world_size() > 1 and _LOST_CONNECTION.search(str(error)):
            logger.error(f"Rank {rank_environment.rank()} lost its connection to another: {str(error).strip()}")
            return rank_environment.PEER_LOST_STATUS
        logger.exception("The job failed.")
        return 1
    finally:
        lock.release()


def main_by_run_mode(summary: str) -> int:
    return main(choose_job(sys.argv[1:], os.environ), summary)


def _run(job: str, arguments: Sequence[str], lock: FolderLock) -> int:
    if rank_environment.is_launched():
        rank_environment.remove_environment_dumps()
        follow_the_supervisor()
    findings = Findings()
    try:
        sources = read_sources(job, arguments, os.environ, findings)
        import_plugins(sources)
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
        importlib.import_module("knover.commands.dry_run").run(plan, sources)
        return 0
    if plan.options.run.inspect_data:
        job = "inspect_data"
    if job in MODEL_JOBS and not sources.last("plugins"):  # they have started it
        device.start()
    importlib.import_module(f"knover.commands.{job}").run(plan)
    return 0


def _prepare(job: str, sources: Sources, lock: FolderLock, findings: Findings) -> Plan | ToolPlan:
    if job in TEXT_TOOLS | EXPAND | ANALYSES:
        return make_tool_plan(job, sources, findings)
    plan = make_plan(job, sources, lock, findings)
    run = plan.options.run
    if job in FILE_JOBS and not run.inspect_data and is_owner(plan.options):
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
