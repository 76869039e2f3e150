"""Signals, from the start of a job to the end of its process."""

import math
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from knover.common.errors import Interrupted

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# A rank may get one signal twice: from its supervisor, and as part of a process group. A person is slower to repeat it.
SECONDS_OF_ECHO = 1.0


@contextmanager
def handling_signals(process_exits: bool) -> Iterator[None]:
    """Inside the block, SIGTERM raises Interrupted. A job may set its own handlers, and need not restore them.

    If the process exits after the block, signals are ignored from then on. Unloading Paddle takes a while, and
    a signal during that time would replace the job's exit status with its own.
    """
    handlers_before = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    interrupted_at = -math.inf

    def interrupt(number: int, _frame: object) -> None:
        nonlocal interrupted_at
        if time.monotonic() - interrupted_at > SECONDS_OF_ECHO:  # an echo must not cut the clean-up short
            interrupted_at = time.monotonic()
            raise Interrupted(number)

    signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        for number, handler in handlers_before.items():
            signal.signal(number, signal.SIG_IGN if process_exits else handler)


def ending_quietly_on_a_closed_pipe(work: Callable[[], int]) -> int:
    """The exit status of `work`, or that of SIGPIPE if the reader of standard output has gone, as `head` does."""
    try:
        status = work()
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or flushing at exit fails again
        return 128 + signal.SIGPIPE
    return status
