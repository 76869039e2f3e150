"""One job at a time in a save_path."""

import fcntl
import logging
import os
from pathlib import Path

from knover.common.errors import UserError
from knover.common.writing import explaining_write_errors

logger = logging.getLogger(__name__)


class FolderLock:
    """The system releases the lock when its process ends, so a killed job leaves no stale one."""

    def __init__(self) -> None:
        self._descriptor: int | None = None

    def acquire(self, folder: Path) -> None:
        if self._descriptor is not None:
            return
        with explaining_write_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise UserError(
                f"save_path: another job is using {folder}. Wait for it, or choose another save_path."
            ) from None
        except OSError as error:
            logger.warning(f"{folder} cannot be locked ({error.strerror}). Make sure that no other job uses it.")
        self._descriptor = descriptor

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
