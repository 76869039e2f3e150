"""Our format: a folder of safetensors, JSON and the tokenizer, with a manifest of checksums.

Where ranks hold different parts of the model or of the optimiser, each writes tensor files of its own.
"""

import hashlib
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from knover.checkpoint.base import Array, Reference
from knover.checkpoint.manifest import ARCHITECTURE, FileEntry, SealedFolder, seal, write_json
from knover.checkpoint.pieces import TensorFiles, Values, write_tensor_file
from knover.common.reading import read_json_object
from knover.common.regions import Region
from knover.config.model_config import uses_keys_after_format_1
from knover.data.tokenizers.base import TokenizerFile

FORMAT_VERSION = 3
MANIFEST = "checkpoint.json"
WEIGHTS = "model.safetensors"
TRAINING_STATE = "training.json"
TRAINING_TENSORS = "training.safetensors"


@dataclass(frozen=True)
class Snapshot:
    """Everything to save. Nothing may change its tensors until they are written."""

    options: Mapping[str, Any]
    architecture: Mapping[str, Any]
    tokenizer_files: Mapping[str, TokenizerFile]
    weights: Mapping[str, Values]
    step: int = 0
    saved_at: float = 0.0
    is_healthy: bool = True
    base: Reference | None = None
    """For LoRA: the frozen weights, which `weights` leaves out."""
    base_quantization: str | None = None
    training_state: Mapping[str, Any] | None = None
    training_tensors: Mapping[str, Values] = field(default_factory=dict)


def file_of_rank(name: str, rank: int) -> str:
    """model.safetensors becomes model-00003.safetensors."""
    return name.replace(".", f"-{rank:05}.")


def write_snapshot(snapshot: Snapshot, folder: Path) -> None:
    """Write a checkpoint into a folder that does not exist yet. Raises OSError if the disk is full."""
    folder.mkdir()
    files = {WEIGHTS: write_tensor_file(folder / WEIGHTS, snapshot.weights)}
    if snapshot.training_state is not None:
        files[TRAINING_TENSORS] = write_tensor_file(folder / TRAINING_TENSORS, snapshot.training_tensors)
    finish_snapshot(snapshot, folder, files)


def finish_snapshot(snapshot: Snapshot, folder: Path, tensor_files: Mapping[str, FileEntry]) -> None:
    """Write everything but the tensors, into the folder that has their files."""
    write_json(folder / ARCHITECTURE, snapshot.architecture)
    if snapshot.training_state is not None:
        write_json(folder / TRAINING_STATE, snapshot.training_state)
    entries = {
        "step": snapshot.step,
        "saved_at": snapshot.saved_at,
        "healthy": snapshot.is_healthy,
        "options": snapshot.options,
    }
    if snapshot.base:
        entries["base"] = snapshot.base._asdict()
    if snapshot.base_quantization:
        entries["base_quantization"] = snapshot.base_quantization
    # The lowest version that describes the folder, so that older releases go on reading whatever they can.
    if tensor_files.keys() - {WEIGHTS, TRAINING_TENSORS}:
        version = 3
    elif uses_keys_after_format_1(snapshot.architecture):  # format 1's readers would ignore them
        version = 2
    else:
        version = 1
    seal(folder / MANIFEST, version, snapshot.tokenizer_files, entries, tensor_files)


class NativeCheckpoint(SealedFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path, MANIFEST, FORMAT_VERSION)
        manifest = self._manifest
        self.step = manifest["step"]
        self.saved_at: float = manifest["saved_at"]
        self.is_healthy: bool = manifest["healthy"]
        self.base_reference = Reference(**manifest["base"]) if "base" in manifest else None
        self.base_quantization = manifest.get("base_quantization")
        self.can_resume = TRAINING_STATE in self._files
        self._weights = self._open(WEIGHTS)
        self.shapes = self._weights.shapes

    def weight(self, name: str) -> Array:
        return self._weights.read(name)

    def weight_part(self, name: str, region: Region) -> Array:
        return self._weights.read(name, region)

    def reference(self) -> Reference:
        digests = [self._files[name]["sha256"] for name in self._files_for(WEIGHTS)]
        revision = digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()
        return Reference(str(self.path.resolve()), revision)

    def training_state(self) -> dict[str, Any]:
        return read_json_object(self.path / TRAINING_STATE)

    def training_tensor(self, slot: str, name: str) -> Array | None:
        key = f"{slot}/{name}"
        return self._training_tensors.read(key) if key in self._training_tensors.shapes else None

    def training_shape(self, slot: str, name: str) -> tuple[int, ...] | None:
        return self._training_tensors.shapes.get(f"{slot}/{name}")

    def training_part(self, slot: str, name: str, region: Region) -> Array:
        return self._training_tensors.read(f"{slot}/{name}", region)

    def verify(self, for_resuming: bool) -> None:
        names = self._files_for(WEIGHTS)
        if for_resuming:
            names += [TRAINING_STATE, *self._files_for(TRAINING_TENSORS)]
        self._verify(names)

    @cached_property
    def _training_tensors(self) -> TensorFiles:
        return self._open(TRAINING_TENSORS)

    def _files_for(self, name: str) -> list[str]:
        """The file of this name, or the ranks' files that stand in its place."""
        return [file for file in sorted(self._files) if re.sub(r"-\d+\.", ".", file) == name]

    def _open(self, name: str) -> TensorFiles:
        files = self._files_for(name)
        for file in files:
            self._check_size(file)
        return TensorFiles((self.path / file for file in files), self._damaged)


def write_tensors(path: Path, tensors: dict[str, Array], metadata: dict[str, str] | None = None) -> None:
    """The file gets the permissions of the folder's JSON files, because safetensors makes its files private."""
    try:
        safetensors.numpy.save_file(tensors, path, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None
    shutil.copymode(next(path.parent.glob("*.json")), path)
