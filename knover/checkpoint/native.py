"""Our format: a folder of safetensors, JSON and the tokenizer, with a manifest of checksums."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from knover.checkpoint.base import Array, Reference
from knover.checkpoint.manifest import ARCHITECTURE, SealedFolder, seal, write_json
from knover.common.reading import read_json_object
from knover.config.model_config import uses_keys_after_format_1
from knover.data.tokenizers.base import TokenizerFile

FORMAT_VERSION = 2
MANIFEST = "checkpoint.json"
WEIGHTS = "model.safetensors"
TRAINING_STATE = "training.json"
TRAINING_TENSORS = "training.safetensors"


@dataclass(frozen=True)
class Snapshot:
    """A copy of everything to save, which training cannot change any more."""

    options: Mapping[str, Any]
    architecture: Mapping[str, Any]
    tokenizer_files: Mapping[str, TokenizerFile]
    weights: dict[str, Array]
    step: int = 0
    saved_at: float = 0.0
    is_healthy: bool = True
    base: Reference | None = None
    """For LoRA: the frozen weights, which `weights` leaves out."""
    base_quantization: str | None = None
    training_state: Mapping[str, Any] | None = None
    training_tensors: dict[str, Array] = field(default_factory=dict)


def write_snapshot(snapshot: Snapshot, folder: Path) -> None:
    """Write a checkpoint into a folder that does not exist yet. Raises OSError if the disk is full."""
    folder.mkdir()
    write_json(folder / ARCHITECTURE, snapshot.architecture)
    write_tensors(folder / WEIGHTS, snapshot.weights)
    if snapshot.training_state is not None:
        write_json(folder / TRAINING_STATE, snapshot.training_state)
        write_tensors(folder / TRAINING_TENSORS, snapshot.training_tensors)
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
    # A release that reads only format 1 would ignore the newer keys and compute something else. The version stops it.
    version = FORMAT_VERSION if uses_keys_after_format_1(snapshot.architecture) else 1
    seal(folder / MANIFEST, version, snapshot.tokenizer_files, entries)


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
        self._check_size(WEIGHTS)
        with self._open(WEIGHTS) as weights:
            self.shapes = {name: tuple(weights.get_slice(name).get_shape()) for name in weights.keys()}  # noqa: SIM118

    def weight(self, name: str) -> Array:
        return self._read(WEIGHTS, name)

    def reference(self) -> Reference:
        return Reference(str(self.path.resolve()), self._files[WEIGHTS]["sha256"])

    def training_state(self) -> dict[str, Any]:
        return read_json_object(self.path / TRAINING_STATE)

    def training_tensor(self, slot: str, name: str) -> Array | None:
        key = f"{slot}/{name}"
        return self._read(TRAINING_TENSORS, key) if key in self._training_keys else None

    def verify(self, for_resuming: bool) -> None:
        self._verify([WEIGHTS, TRAINING_STATE, TRAINING_TENSORS] if for_resuming else [WEIGHTS])

    @cached_property
    def _training_keys(self) -> set[str]:
        with self._open(TRAINING_TENSORS) as tensors:
            return set(tensors.keys())

    def _read(self, file: str, key: str) -> Array:
        # Opened for each tensor, so that the file's pages do not stay mapped beside the model.
        with self._open(file) as tensors:
            array: Array = tensors.get_tensor(key)
        return array

    def _open(self, file: str) -> Any:
        try:
            return safetensors.safe_open(self.path / file, "numpy")
        except (safetensors.SafetensorError, OSError):
            raise self._damaged(f"{file} cannot be read") from None


def write_tensors(path: Path, tensors: dict[str, Array], metadata: dict[str, str] | None = None) -> None:
    """The file gets the permissions of the folder's JSON files, because safetensors makes its files private."""
    try:
        safetensors.numpy.save_file(tensors, path, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None
    shutil.copymode(next(path.parent.glob("*.json")), path)
