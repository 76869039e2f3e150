"""Our format: a folder of safetensors, JSON and the tokenizer, with a manifest of checksums."""

import hashlib
import json
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from knover import __version__
from knover.checkpoint.base import Array, Checkpoint, Reference, digest_of
from knover.common.errors import UserError
from knover.common.reading import read_json_object
from knover.common.writing import sync_to_disk
from knover.config.options import SPECS
from knover.data.tokenizers.base import TokenizerFile

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
ARCHITECTURE = "config.json"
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
    training_state: Mapping[str, Any] | None = None
    training_tensors: dict[str, Array] = field(default_factory=dict)


class NewerFormatError(UserError):
    """The checkpoint may be sound, but this release cannot read it."""


def write_snapshot(snapshot: Snapshot, folder: Path) -> None:
    """Into a new folder. Raises OSError if the disk is full."""
    folder.mkdir()
    write_json(folder / ARCHITECTURE, snapshot.architecture)
    for file in snapshot.tokenizer_files.values():
        (folder / file.name).write_bytes(file.content)
    write_tensors(folder / WEIGHTS, snapshot.weights)
    if snapshot.training_state is not None:
        write_json(folder / TRAINING_STATE, snapshot.training_state)
        write_tensors(folder / TRAINING_TENSORS, snapshot.training_tensors)
    manifest = {
        "format_version": FORMAT_VERSION,
        "knover_version": __version__,
        "step": snapshot.step,
        "saved_at": snapshot.saved_at,
        "healthy": snapshot.is_healthy,
        "options": snapshot.options,
        "tokenizer_files": {option: file.name for option, file in snapshot.tokenizer_files.items()},
        "files": {
            path.name: {"bytes": path.stat().st_size, "sha256": digest_of([path])} for path in sorted(folder.iterdir())
        },
    }
    if snapshot.base:
        manifest["base"] = snapshot.base._asdict()
    write_json(folder / MANIFEST, {**manifest, "sha256": _manifest_digest(manifest)})
    for path in (*folder.iterdir(), folder):
        sync_to_disk(path)


class NativeCheckpoint(Checkpoint):
    def __init__(self, path: Path) -> None:
        self.path = path
        manifest = self._read_manifest()
        self.step: int = manifest["step"]
        self.saved_at: float = manifest["saved_at"]
        self.is_healthy: bool = manifest["healthy"]
        self._files: dict[str, Any] = manifest["files"]
        self._verified: set[str] = set()
        own_files = {"config_path": ARCHITECTURE, **manifest["tokenizer_files"]}
        self.options = manifest["options"] | {
            option: str(path / name) for option, name in own_files.items() if option in SPECS
        }
        self.base = Reference(**manifest["base"]) if "base" in manifest else None
        self.can_resume = TRAINING_STATE in self._files
        self._verify(own_files.values())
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

    def _read_manifest(self) -> dict[str, Any]:
        try:
            manifest = read_json_object(self.path / MANIFEST)
        except UserError:
            raise self._damaged(f"{MANIFEST} is missing or cannot be read") from None
        version = manifest.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise NewerFormatError(
                f"{self.path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade knover."
            )
        if manifest.pop("sha256", None) != _manifest_digest(manifest):
            raise self._damaged(f"{MANIFEST} does not match its checksum")
        return manifest

    def _verify(self, names: Iterable[str]) -> None:
        for name in names:
            self._check_size(name)
            if name not in self._verified and digest_of([self.path / name]) != self._files[name]["sha256"]:
                raise self._damaged(f"{name} does not match its checksum")
            self._verified.add(name)

    def _check_size(self, name: str) -> None:
        if not (self.path / name).is_file():
            raise self._damaged(f"{name} is missing")
        size, expected = (self.path / name).stat().st_size, self._files[name]["bytes"]
        if size != expected:
            raise self._damaged(f"{name} has {size:,} bytes instead of {expected:,}")

    def _damaged(self, how: str) -> UserError:
        return UserError(f"The checkpoint {self.path} is damaged or was edited: {how}. Copy it again, or use another.")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def write_tensors(path: Path, tensors: dict[str, Array], metadata: dict[str, str] | None = None) -> None:
    """Beside a config.json."""
    try:
        safetensors.numpy.save_file(tensors, path, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None
    shutil.copymode(path.with_name(ARCHITECTURE), path)  # safetensors makes its files private


def _manifest_digest(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
