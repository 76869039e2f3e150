"""The checkpoints of one run, in its save_path: replaced atomically, rotated, and searched for resuming."""

import ctypes
import logging
import os
import re
import secrets
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from knover.checkpoint.manifest import NewerFormatError
from knover.checkpoint.native import MANIFEST, NativeCheckpoint, Snapshot, write_snapshot
from knover.common.errors import Findings, UserError
from knover.common.reading import read_json_object
from knover.common.writing import sync_to_disk

logger = logging.getLogger(__name__)

BEST, LATEST = "best", "latest"
_NAME = re.compile(rf"{BEST}|{LATEST}|step_\d+")
_SCRATCH = re.compile(rf"\.({_NAME.pattern})(?:\.[0-9a-f]+)?\.(partial|replaced|deleted)")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def step_name(step: int) -> str:
    return f"step_{step}"


class CheckpointStore:
    """A folder under one of the usual names is always complete. Work in progress has a hidden name."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def folders(self) -> list[Path]:
        if not self.root.is_dir():
            return []
        return [path for path in sorted(self.root.iterdir()) if _NAME.fullmatch(path.name)]

    def save_times(self) -> set[float]:
        return {manifest["saved_at"] for manifest in map(_manifest_or_none, self.folders()) if manifest}

    def save(self, snapshot: Snapshot, name: str) -> None:
        partial = self.partial_folder(name)
        try:
            write_snapshot(snapshot, partial)
            self.publish(partial, name, snapshot.is_healthy)
        except OSError as error:
            raise self.cannot_save(name, error.strerror or str(error)) from None
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def partial_folder(self, name: str) -> Path:
        """Where to build a checkpoint. No two are alike: to an NFS client, a name that was used before may still
        mean the folder that has since become the checkpoint.
        """
        return self._scratch(name, f"{secrets.token_hex(4)}.partial")

    def publish(self, partial: Path, name: str, is_healthy: bool) -> None:
        """Give a finished folder its name. The caller removes whatever is left at `partial`."""
        if not is_healthy:
            self._spare_if_healthy(self.root / name)
        replace_folder(partial, self.root / name)
        sync_to_disk(self.root)

    def cannot_save(self, name: str, reason: str) -> UserError:
        return UserError(
            f"Cannot save {self.root / name}: {reason}. Earlier checkpoints are intact. "
            "Free some space, then set resume_training=true."
        )

    def set_aside_best(self, step: int) -> None:
        """Rename a `best` that records no score, such as Knover's: it may be better than the one that replaces it."""
        folder = self.root / BEST
        with suppress(UserError):
            if not folder.exists() or NativeCheckpoint(folder).can_resume:
                return
        kept, number = self.root / f"{BEST}.before_step_{step}", 0
        while kept.exists():
            number += 1
            kept = self.root / f"{BEST}.before_step_{step}.{number}"
        folder.rename(kept)
        logger.warning(f"{folder} has no score to compare with, so it is kept as {kept.name}.")

    def delete(self, folder: Path) -> None:
        _remove(folder.rename(self._scratch(folder.name, "deleted")))

    def recover(self) -> None:
        """Tidy up after a process that was killed. Call it only while holding the folder's lock."""
        for path in sorted(self.root.iterdir()):
            if match := _SCRATCH.fullmatch(path.name):
                if match[2] == "replaced" and not (self.root / match[1]).exists():
                    path.rename(self.root / match[1])
                else:
                    _remove(path)

    def rotate(self, keep: int, keep_every_seconds: float) -> None:
        """Delete the older step_N. `best` and `latest` stay, and so does the newest healthy one."""
        saved = sorted(
            (manifest["saved_at"], folder, manifest["healthy"])
            for folder in self.folders()
            if folder.name.startswith("step_") and (manifest := _manifest_or_none(folder))
        )
        spared = [folder for _, folder, is_healthy in saved if is_healthy][-1:]
        last_kept = None
        for saved_at, folder, _ in saved[:-keep]:
            if keep_every_seconds and (last_kept is None or saved_at - last_kept >= keep_every_seconds):
                last_kept = saved_at
            elif folder not in spared:
                self.delete(folder)

    def newest_sound(self, findings: Findings) -> NativeCheckpoint | None:
        """The newest checkpoint that training can resume from. Each that is passed over gets a warning."""
        opened = []
        for folder in self.folders():
            try:
                opened.append(NativeCheckpoint(folder))
            except NewerFormatError:
                raise
            except UserError as error:
                findings.warnings += error.problems
        for checkpoint in sorted(opened, key=lambda checkpoint: checkpoint.saved_at, reverse=True):
            if not checkpoint.can_resume:
                findings.warnings.append(f"{checkpoint.path} holds weights only, so it cannot be resumed.")
            elif not checkpoint.is_healthy:
                findings.warnings.append(f"{checkpoint.path} was marked as unhealthy, and is passed over.")
            else:
                try:
                    checkpoint.verify(for_resuming=True)
                    return checkpoint
                except UserError as error:
                    findings.warnings += error.problems
        return None

    def _spare_if_healthy(self, folder: Path) -> None:
        """Before an unhealthy checkpoint replaces a healthy one, keep that as step_N: it may be the only good one."""
        manifest = _manifest_or_none(folder)
        if manifest and manifest["healthy"] and not (self.root / step_name(manifest["step"])).exists():
            folder.rename(self.root / step_name(manifest["step"]))

    def _scratch(self, name: str, purpose: str) -> Path:
        return self.root / f".{name}.{purpose}"


def replace_folder(partial: Path, target: Path) -> None:
    """Put a finished folder in the place of another. The caller removes whatever is left at `partial`."""
    if not os.path.lexists(target):
        partial.rename(target)
    elif not _exchange(partial, target):
        replaced = target.rename(target.with_name(f".{target.name}.replaced"))
        partial.rename(target)  # if the process dies before this line, the old one is still whole under its hidden name
        _remove(replaced)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system and the file system can."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    return renameat2 is not None and not renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


def _manifest_or_none(folder: Path) -> dict[str, Any] | None:
    try:
        manifest = read_json_object(folder / MANIFEST)
    except UserError:
        return None
    return manifest if {"saved_at", "healthy", "step"} <= set(manifest) else None
