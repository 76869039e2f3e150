"""A folder that lists its files with their checksums, in a versioned manifest."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypedDict

from knover import __version__
from knover.checkpoint.base import Checkpoint, digest_of
from knover.common.errors import UserError, some_of
from knover.common.reading import read_json_object
from knover.common.writing import sync_to_disk
from knover.config.model_config import unknown_keys
from knover.config.options import SPECS
from knover.data.tokenizers.base import TokenizerFile
from knover.runtime import rank_environment

ARCHITECTURE = "config.json"


class NewerFormatError(UserError):
    """The checkpoint may be sound, but this release cannot read it."""


class FileEntry(TypedDict):
    bytes: int
    sha256: str


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def seal(
    path: Path,
    version: int,
    tokenizer_files: Mapping[str, TokenizerFile],
    entries: Mapping[str, Any],
    finished: Mapping[str, FileEntry] | None = None,
) -> None:
    """Complete a folder: write the tokenizer's files, then the manifest at `path`, and flush them all to disk.

    The `finished` files are on disk already, and are not read again.
    """
    folder = path.parent
    for file in tokenizer_files.values():
        (folder / file.name).write_bytes(file.content)
    files = dict(finished or {})
    others = [item for item in folder.iterdir() if item.name not in files]
    for item in others:
        files[item.name] = {"bytes": item.stat().st_size, "sha256": digest_of([item])}
    manifest = {
        "format_version": version,
        "knover_version": __version__,
        **entries,
        "tokenizer_files": {option: file.name for option, file in tokenizer_files.items()},
        "files": dict(sorted(files.items())),
    }
    write_json(path, {**manifest, "sha256": _manifest_digest(manifest)})
    for item in (*others, path, folder):
        sync_to_disk(item)


class SealedFolder(Checkpoint):
    """A folder with a manifest. Small files are verified when it is opened, and the weights by `verify`."""

    def __init__(self, path: Path, manifest_name: str, newest_version: int) -> None:
        self.path = path
        self._manifest = manifest = self._read_manifest(manifest_name, newest_version)
        self._files: dict[str, Any] = manifest["files"]
        self._verified: set[str] = set()
        own_files = {"config_path": ARCHITECTURE, **manifest["tokenizer_files"]}
        self.options = manifest["options"] | {
            option: str(path / name) for option, name in own_files.items() if option in SPECS
        }
        self._verify(own_files.values())
        if unknown := unknown_keys(read_json_object(path / ARCHITECTURE)):
            raise NewerFormatError(
                f"{path / ARCHITECTURE} has {some_of(unknown)}, which this release does not implement. Upgrade knover."
            )

    def _read_manifest(self, name: str, newest_version: int) -> dict[str, Any]:
        try:
            manifest = read_json_object(self.path / name)
        except UserError:
            raise self._damaged(f"{name} is missing or cannot be read") from None
        version = manifest.get("format_version")
        if isinstance(version, int) and version > newest_version:
            raise NewerFormatError(
                f"{self.path} has format version {version}, and this release reads up to {newest_version}. "
                "Upgrade knover."
            )
        if manifest.pop("sha256", None) != _manifest_digest(manifest):
            raise self._damaged(f"{name} does not match its checksum")
        return manifest

    def verified_files(self) -> set[str]:
        return set(map(self._identity, self._verified))

    def _verify(self, names: Iterable[str]) -> None:
        trusted = rank_environment.verified_files()
        for name in names:
            self._check_size(name)
            is_known = name in self._verified or self._identity(name) in trusted
            if not is_known and digest_of([self.path / name]) != self._files[name]["sha256"]:
                raise self._damaged(f"{name} does not match its checksum")
            self._verified.add(name)

    def _identity(self, name: str) -> str:
        return f"{self._files[name]['sha256']} {self.path.absolute() / name}"

    def _check_size(self, name: str) -> None:
        if not (self.path / name).is_file():
            raise self._damaged(f"{name} is missing")
        size, expected = (self.path / name).stat().st_size, self._files[name]["bytes"]
        if size != expected:
            raise self._damaged(f"{name} has {size:,} bytes instead of {expected:,}")

    def _damaged(self, how: str) -> UserError:
        return UserError(f"The checkpoint {self.path} is damaged or was edited: {how}. Copy it again, or use another.")


def _manifest_digest(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
