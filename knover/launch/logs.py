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


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return prefix + printable(super().format(record))


class _TerminalHandler(logging.Handler):
    def __init__(self, information: TextIO) -> None:
        super().__init__()
        self._information = information

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if record.levelno >= logging.WARNING else self._information
        try:
            tqdm.write(self.format(record), stream)  # above any progress bar
            stream.flush()
        except OSError:  # a closed pipe or terminal must not stop a job from saving
            pass


def log_to_terminal(keep_stdout_free: bool) -> None:
    """`keep_stdout_free` is for jobs whose result is what they print."""
    for handler in logger.handlers[:]:
        logger.removeHandler(handler)
        handler.close()
    logger.setLevel(logging.INFO)
    logger.propagate = False
    _add(_TerminalHandler(sys.stderr if keep_stdout_free else sys.stdout))


def log_file(folder: Path, rank: int) -> Path:
    return folder / f"workerlog.{rank}"


def clear_logs(folder: Path, own_ranks: range, world_size: int) -> None:
    """An earlier job's: those of this process's ranks, and those of ranks that this job lacks."""
    with explaining_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for path in folder.glob("workerlog.*"):
            number = path.suffix[1:]
            if number.isdecimal() and (int(number) in own_ranks or int(number) >= world_size):
                path.unlink(missing_ok=True)


def log_to_folder(folder: Path, continues: bool) -> None:
    rank = rank_environment.rank()
    path = log_file(folder, rank)
    with explaining_write_errors(folder):
        if os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(2)):  # a launcher sends our output there
            return
        if not continues:
            clear_logs(folder, range(rank, rank + 1), rank_environment.world_size())
        folder.mkdir(parents=True, exist_ok=True)
        _add(logging.FileHandler(path, encoding="utf-8", errors="backslashreplace"))


def _add(handler: logging.Handler) -> None:
    handler.setFormatter(_Formatter())
    logger.addHandler(handler)
