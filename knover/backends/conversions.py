"""The cache of converted models. It is kept between jobs, outside the user's checkpoints."""

import hashlib
import json
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from knover.checkpoint.base import digest_of
from knover.common.errors import UserError
from knover.common.paths import cache_folder
from knover.common.writing import replacing, sync_to_disk

logger = logging.getLogger(__name__)

T = TypeVar("T")

MAX_BYTES = 10 * 2**30
CHECKSUMS = "checksums.json"
_UNFINISHED = ".unfinished-"
_ABANDONED_AFTER_SECONDS = 24 * 3600


def load_converted(key: object, convert: Callable[[Path], None], load: Callable[[Path], T]) -> T:
    """Convert unless an earlier job has. Raises OSError if there is nowhere to write."""
    root = cache_folder() / "onnx"
    entry = root / hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]
    if os.path.isdir(entry):
        try:
            _verify(entry)
            with suppress(OSError):
                os.utime(entry)
            return load(entry)
        except Exception:  # ONNX Runtime's errors share no narrower base
            logger.warning(f"{entry} is damaged or cannot be loaded, and is converted again.")
            shutil.rmtree(entry, ignore_errors=True)
    root.mkdir(parents=True, exist_ok=True)
    # Jobs may race: each converts into its own folder, and the first to finish keeps it.
    folder = Path(tempfile.mkdtemp(prefix=_UNFINISHED, dir=root))
    try:
        convert(folder)
        files = list(folder.iterdir())
        for path in files:
            sync_to_disk(path)
        (folder / CHECKSUMS).write_text(json.dumps({path.name: _describe(path) for path in files}))
        loaded = load(folder)
        with suppress(OSError):
            folder.rename(entry)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):  # another job is tidying up too
        _evict(root, keep=entry)
    return loaded


def _verify(entry: Path) -> None:
    """Raises if a file has changed since the conversion. One that has not been touched is not read."""
    recorded = json.loads((entry / CHECKSUMS).read_bytes())
    touched = {name: _describe(entry / name) for name in recorded if _stamp(entry / name) != recorded[name]["stamp"]}
    if any(found["sha256"] != recorded[name]["sha256"] for name, found in touched.items()):
        raise ValueError("A checksum does not match.")
    if touched:  # as after a copy of the cache
        with suppress(OSError, UserError), replacing(entry / CHECKSUMS) as file:
            json.dump(recorded | touched, file)


def _describe(path: Path) -> dict[str, Any]:
    return {"stamp": _stamp(path), "sha256": digest_of([path])}


def _stamp(path: Path) -> list[int]:
    """A program can set back the time of a file's last write, but not that of its last change of any kind."""
    status = path.stat()
    return [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]


def _evict(root: Path, keep: Path) -> None:
    """Delete the least recently used entries beyond MAX_BYTES, and conversions that were abandoned."""
    total = 0
    for entry in sorted(root.iterdir(), key=lambda entry: -entry.stat().st_mtime):
        if entry.name.startswith(_UNFINISHED):
            is_evicted = time.time() - entry.stat().st_mtime > _ABANDONED_AFTER_SECONDS
        else:
            total += sum(path.stat().st_size for path in entry.iterdir())
            is_evicted = total > MAX_BYTES and entry != keep
        if is_evicted:
            shutil.rmtree(entry, ignore_errors=True)
