"""The log: on the terminal, and in log_dir/workerlog.0."""

import logging
import sys
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from knover.common.writing import explaining_write_errors

logger = logging.getLogger("knover")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return prefix + super().format(record)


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


def log_to_folder(folder: Path, continues: bool) -> None:
    with explaining_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for old in () if continues else folder.glob("workerlog.*"):
            old.unlink()
        _add(logging.FileHandler(folder / "workerlog.0", encoding="utf-8", errors="backslashreplace"))


def _add(handler: logging.Handler) -> None:
    handler.setFormatter(_Formatter())
    logger.addHandler(handler)
