"""Warn when a data file changes while the run is reading it."""

import logging
import time
from collections.abc import Iterable
from pathlib import Path

from knover.data.digests import Stamp, file_digest
from knover.training.step import StepResult
from knover.training.trainer import Callback, Trainer

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_CHECKS = 10


class DataWatch(Callback):
    """Files are streamed, and read again for each epoch and validation, so an edit reaches the run."""

    def __init__(self, trainer: Trainer, paths: Iterable[Path]) -> None:
        super().__init__(trainer)
        self._unchanged = {path: (Stamp.of(path).size, file_digest(path)) for path in paths}
        self._checked_at = time.monotonic()

    def after_step(self, result: StepResult) -> None:
        if time.monotonic() - self._checked_at > _SECONDS_BETWEEN_CHECKS:
            self._check()

    def on_end(self) -> None:
        self._check()

    def _check(self) -> None:
        for path, (size, digest) in list(self._unchanged.items()):
            try:
                has_changed = Stamp.of(path).size != size or file_digest(path) != digest
            except OSError:
                has_changed = True
            if has_changed:
                del self._unchanged[path]
                logger.warning(
                    f"{path} has changed during the run, by step {self.state.step}. Rows may have been missed or read "
                    "twice, and the run cannot be repeated exactly. Train on a copy that nothing else writes to."
                )
        self._checked_at = time.monotonic()
