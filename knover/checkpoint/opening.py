"""Telling which format a folder has."""

import os
from pathlib import Path

from knover.checkpoint.base import Checkpoint
from knover.checkpoint.knover_folder import MARKER, KnoverFolder
from knover.checkpoint.native import MANIFEST, WEIGHTS, NativeCheckpoint
from knover.common.errors import UserError, some_of


def open_checkpoint(option: str, path: Path) -> Checkpoint:
    if not os.path.exists(path):
        raise UserError(f"{option}: {path} does not exist. Check the path, or train the model first.")
    if path.suffix == ".pdparams" or (path.is_dir() and any(path.glob("*.pdparams"))):
        raise UserError(
            f"{option}: {path} is in the pickled format of Knover's dygraph branch, which is not read. "
            "Convert it with Knover's convert_checkpoint --convert_type dygraph2static."
        )
    if not path.is_dir():
        raise UserError(f"{option}: {path} is a file. Name the checkpoint's folder; unpack an archive first.")
    if kind := _format_of(path):
        return kind(path)
    inside = [str(child) for child in sorted(path.iterdir()) if not child.name.startswith(".") and _format_of(child)]
    remedy = f"Choose one of {some_of(inside)}." if inside else f"It needs {MANIFEST}, or Knover's {MARKER} file."
    raise UserError(f"{option}: {path} is not a checkpoint. {remedy}")


def _format_of(path: Path) -> type[NativeCheckpoint | KnoverFolder] | None:
    if os.path.exists(path / MANIFEST) or os.path.exists(path / WEIGHTS):
        return NativeCheckpoint
    return KnoverFolder if os.path.exists(path / MARKER) else None
