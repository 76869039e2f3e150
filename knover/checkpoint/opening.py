"""Telling which format a folder has."""

import os
from collections.abc import Callable
from pathlib import Path

from knover.checkpoint.adapter import AdapterCheckpoint
from knover.checkpoint.base import Checkpoint
from knover.checkpoint.exported import EXPORT_MANIFEST, ExportedModel
from knover.checkpoint.hugging_face.folder import HuggingFaceFolder
from knover.checkpoint.hugging_face.hub import find_on_hub, looks_like_a_hub_name
from knover.checkpoint.knover_folder import MARKER, KnoverFolder
from knover.checkpoint.manifest import ARCHITECTURE
from knover.checkpoint.native import MANIFEST, NativeCheckpoint
from knover.common.errors import UserError, some_of


def open_checkpoint(option: str, value: str, lora_base: str = "") -> Checkpoint:
    return with_its_base(_open(option, value), lora_base)


def with_its_base(checkpoint: Checkpoint, lora_base: str) -> Checkpoint:
    if checkpoint.base_reference is None:
        return checkpoint
    name, revision = checkpoint.base_reference
    if lora_base:
        return AdapterCheckpoint(checkpoint, _open("lora_base", lora_base))
    if not os.path.isabs(name):
        return AdapterCheckpoint(checkpoint, _from_hub(f"The base of {checkpoint}", f"{name}@{revision}"))
    if not os.path.exists(name):
        raise UserError(
            f"{checkpoint} holds LoRA adapters for {name}, which is gone. Set lora_base to where it is now. "
            "For a reranker or a self-chat partner, give that to merge_lora, and use the merged model."
        )
    return AdapterCheckpoint(checkpoint, _open(f"The base of {checkpoint}", name))


def _from_hub(option: str, value: str) -> Checkpoint:
    try:
        model = find_on_hub(value)
    except UserError as error:
        raise UserError(f"{option}: {error}") from None
    return HuggingFaceFolder(model.folder, model)


def _open(option: str, value: str) -> Checkpoint:
    path = Path(value)
    if not os.path.exists(path):
        if looks_like_a_hub_name(value):
            return _from_hub(option, value)
        raise UserError(
            f"{option}: {path} does not exist. Check the path, or train the model first."
            + ("" if "/" in value else " A model on the hub is named owner/name.")
        )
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
    remedy = (
        f"Choose one of {some_of(inside)}." if inside else f"It needs {MANIFEST}, a config.json, or Knover's {MARKER}."
    )
    raise UserError(f"{option}: {path} is not a checkpoint. {remedy}")


def _format_of(path: Path) -> Callable[[Path], Checkpoint] | None:
    if os.path.exists(path / MANIFEST):
        return NativeCheckpoint
    if os.path.exists(path / EXPORT_MANIFEST):
        return ExportedModel
    if os.path.exists(path / MARKER):
        return KnoverFolder
    if os.path.isfile(path / ARCHITECTURE):  # one of ours that has lost its manifest has no model_type
        return HuggingFaceFolder if b'"model_type"' in (path / ARCHITECTURE).read_bytes() else NativeCheckpoint
    return None
