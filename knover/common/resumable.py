"""A long output that reaches the disk as it is made, and that an interrupted job can continue."""

import fcntl
import json
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from knover.common.errors import UserError, counted
from knover.common.writing import explaining_write_errors, replacing

logger = logging.getLogger(__name__)


class ResumableLines:
    """The lines gather under a hidden name. Another hidden file says how many are whole, and which job made them."""

    def __init__(self, path: Path, signature: str) -> None:
        """`signature` must differ wherever the lines would."""
        self.path = path
        self._signature = signature
        self.partial = path.with_name(f".{path.name.removesuffix('.gz')}.partial")
        self._progress = path.with_name(f".{path.name}.progress")
        with explaining_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self.partial.open("ab")
            self._lock()
            self.count, self._bytes = self._earlier_progress()
            self._discards_earlier_lines = not self.count and self._progress.exists()
            if not self.count:
                self._progress.unlink(missing_ok=True)
            self._file.truncate(self._bytes)

    def _lock(self) -> None:
        with suppress(OSError):  # some file systems have no locks
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"Another job is writing {self.path}. Wait for it, or choose another path.") from None

    def report(self, noun: str) -> None:
        if self.count:
            logger.info(f"Continuing an interrupted job, after its {counted(self.count, noun)}.")
        if self._discards_earlier_lines:
            logger.info(
                f"An interrupted job had other options, weights or data, so this one starts from the first {noun}."
            )

    def append(self, lines: Sequence[str]) -> None:
        with explaining_write_errors(self.path):
            self._bytes += self._file.write("".join(lines).encode())
            self._file.flush()
            os.fsync(self._file.fileno())
        self.count += len(lines)
        with replacing(self._progress) as progress:
            json.dump({"signature": self._signature, "lines": self.count, "bytes": self._bytes}, progress)

    def finish(self) -> None:
        with explaining_write_errors(self.path), self._file:
            if self.path.suffix == ".gz" or self.path.is_symlink():
                with self.partial.open(encoding="utf-8", newline="") as lines, replacing(self.path) as file:
                    file.writelines(lines)
                self.partial.unlink()
            else:
                self.partial.replace(self.path)
            self._progress.unlink(missing_ok=True)

    def _earlier_progress(self) -> tuple[int, int]:
        try:
            progress = json.loads(self._progress.read_text())
            if progress["signature"] == self._signature and progress["bytes"] <= self.partial.stat().st_size:
                return progress["lines"], progress["bytes"]
        except (OSError, ValueError, KeyError, TypeError):
            pass
        return 0, 0
