"""A long output that reaches the disk as it is made, and that an interrupted job can continue."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from knover.common.writing import explaining_write_errors, replacing


class ResumableLines:
    """The lines gather under a hidden name. Another hidden file says how many are whole, and which job made them."""

    def __init__(self, path: Path, signature: str) -> None:
        """`signature` must differ wherever the lines would."""
        self.path = path
        self._signature = signature
        self._partial = path.with_name(f".{path.name}.partial")
        self._progress = path.with_name(f".{path.name}.progress")
        self.count, self._bytes = self._earlier_progress()
        self.discards_earlier_lines = not self.count and self._progress.exists()
        with explaining_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            if not self.count:
                self._progress.unlink(missing_ok=True)
            with self._partial.open("ab") as file:
                file.truncate(self._bytes)

    def append(self, lines: Sequence[str]) -> None:
        with explaining_write_errors(self.path), self._partial.open("ab") as file:
            self._bytes += file.write("".join(lines).encode())
            file.flush()
            os.fsync(file.fileno())
        self.count += len(lines)
        with replacing(self._progress) as progress:
            json.dump({"signature": self._signature, "lines": self.count, "bytes": self._bytes}, progress)

    def finish(self) -> None:
        with explaining_write_errors(self.path):
            self._partial.replace(self.path)
            self._progress.unlink(missing_ok=True)

    def _earlier_progress(self) -> tuple[int, int]:
        try:
            progress = json.loads(self._progress.read_text())
            if progress["signature"] == self._signature and progress["bytes"] <= self._partial.stat().st_size:
                return progress["lines"], progress["bytes"]
        except (OSError, ValueError, KeyError, TypeError):
            pass
        return 0, 0
