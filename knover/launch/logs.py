"""The log: on the terminal, and in log_dir/workerlog.N."""

import logging
import os
import sys
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from knover.common.terminal import printable
from knover.common.writing import explaining_write_errors
from knover.runtime import rank_environment

logger = logging.getLogger("knover")

_STDERR_DESCRIPTOR = 2


class _Formatter(logging.Formatter):
    """Starts a warning with `warning: `, and an error with `error: `."""

    def format(self, record: logging.LogRecord) -> str:
        text = printable(super().format(record))
        if record.levelno >= logging.WARNING:
            return f"{record.levelname.lower()}: {text}"
        return text


class _TerminalHandler(logging.Handler):
    """Writes warnings and errors to stderr, and the rest to `info_stream`."""

    def __init__(self, info_stream: TextIO) -> None:
        super().__init__()
        self._info_stream = info_stream

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if record.levelno >= logging.WARNING else self._info_stream
        try:
            tqdm.write(self.format(record), stream)  # above any progress bar
            stream.flush()
        except OSError:  # a closed pipe or terminal must not stop a job from saving
            pass


class _FileHandler(logging.Handler):
    """Appends to a file. On a full disk it warns once, and goes on writing when there is room again."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._file = path.open("ab", buffering=0)  # a buffer would keep failed lines, and fail again on closing
        self._has_warned = False

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._file.write(f"{self.format(record)}\n".encode(errors="backslashreplace"))
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    f"Cannot write {self._path}: {error.strerror}. The job goes on, but this log misses lines "
                    "until you free some space on the disk of log_dir."
                )

    def close(self) -> None:
        self._file.close()
        super().close()


def log_to_terminal(keep_stdout_free: bool) -> None:
    """`keep_stdout_free` is for jobs whose result is what they print."""
    for handler in list(logger.handlers):
        logger.removeHandler(handler)
        handler.close()
    logger.setLevel(logging.INFO)
    logger.propagate = False
    _add_handler(_TerminalHandler(sys.stderr if keep_stdout_free else sys.stdout))


def log_to_folder(folder: Path, continues: bool) -> None:
    """Also log to this rank's file. A job that continues an earlier one keeps that job's lines."""
    rank = rank_environment.rank()
    path = log_file(folder, rank)
    with explaining_write_errors(folder):
        if path.exists() and os.path.samestat(path.stat(), os.fstat(_STDERR_DESCRIPTOR)):
            return  # a launcher sends our output there already
        if not continues:
            clear_logs(folder, range(rank, rank + 1), rank_environment.world_size())
        folder.mkdir(parents=True, exist_ok=True)
        _add_handler(_FileHandler(path))


def log_file(folder: Path, rank: int) -> Path:
    return folder / f"workerlog.{rank}"


def clear_logs(folder: Path, own_ranks: range, world_size: int) -> None:
    """Delete an earlier job's logs: those of `own_ranks`, and those of ranks that this job does not have."""
    with explaining_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for path in folder.glob("workerlog.*"):
            number = path.suffix.removeprefix(".")
            if number.isdecimal() and (int(number) in own_ranks or int(number) >= world_size):
                path.unlink(missing_ok=True)


def _add_handler(handler: logging.Handler) -> None:
    handler.setFormatter(_Formatter())
    logger.addHandler(handler)
