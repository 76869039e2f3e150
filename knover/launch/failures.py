"""Explaining why a job's ranks ended, and choosing the job's exit status."""

import os
import signal
from pathlib import Path
from typing import NamedTuple

from knover.common.errors import USER_ERROR_STATUS
from knover.config.job_options import ParallelOptions
from knover.launch.logs import logger
from knover.runtime.rank_environment import PEER_LOST_STATUS

_LINES_SHOWN = 30
_BYTES_READ = 8192


class Failure(NamedTuple):
    rank: int
    status: int
    """The exit status, or minus the number of the signal that killed the rank."""
    last_lines: str
    """The end of the rank's log."""

    @property
    def stopped_on_request(self) -> bool:
        """The rank caught a signal, and left in good order with 128 plus the signal's number."""
        return self.status > 128


def likeliest_cause(failures: list[Failure]) -> Failure:
    """When one rank fails, the others fail too. Prefer a rank that had its own reason, and then one that was killed."""

    def order(failure: Failure) -> tuple[bool, bool]:
        # gloo's own thread aborts the process when it is the first to miss a rank.
        lost_a_peer = failure.status in (PEER_LOST_STATUS, -signal.SIGABRT)
        return lost_a_peer, failure.status > 0

    return min(failures, key=order)


def report_failure(cause: Failure, signal_received: int | None, options: ParallelOptions) -> int:
    """Log what the user has not seen yet, and return the job's exit status."""
    is_fault = cause.status in (1, USER_ERROR_STATUS, -signal.SIGKILL)
    if signal_received and not is_fault:
        return 128 + signal_received
    logs_to_this_terminal = cause.rank == 0 and options.node_rank == 0
    if cause.stopped_on_request or (logs_to_this_terminal and cause.status == USER_ERROR_STATUS):
        return cause.status

    who = "Paddle's launcher" if options.distributed_args else f"Rank {cause.rank}"
    if cause.status < 0:
        message = f"{who} was killed by {signal.Signals(-cause.status).name}, so all ranks were stopped."
        status = 128 - cause.status
    else:
        message = f"{who} failed with status {cause.status}, so all ranks were stopped."
        status = cause.status
    if cause.status == -signal.SIGKILL:
        message += " If nobody sent that, the machine ran out of memory."
    if cause.last_lines and not logs_to_this_terminal:
        message += f" Its log ends:\n{cause.last_lines}"
    logger.error(message)
    return status


def last_lines(log: Path) -> str:
    """The end of a log, indented; nothing if there is no log."""
    try:
        with log.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - _BYTES_READ, 0))
            lines = file.read(min(size, _BYTES_READ)).decode(errors="replace").splitlines()
    except OSError:
        return ""
    return "\n".join(f"    {line}" for line in lines[-_LINES_SHOWN:])
