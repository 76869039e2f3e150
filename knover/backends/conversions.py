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
from typing import TypeVar

from knover.common.paths import cache_folder
from knover.common.writing import sync_to_disk

logger = logging.getLogger(__name__)

T = TypeVar("T")

MAX_BYTES = 10 * 2**30
_UNFINISHED = ".unfinished-"
_ABANDONED_AFTER_SECONDS = 24 * 3600


def load_converted(key: object, convert: Callable[[Path], None], load: Callable[[Path], T]) -> T:
    """Convert unless an earlier job has. Raises OSError if there is nowhere to write."""
    root = cache_folder() / "onnx"
    entry = root / hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]
    if os.path.isdir(entry):
        try:
            with suppress(OSError):
                os.utime(entry)
            return load(entry)
        except Exception:  # ONNX Runtime's errors share no narrower base
            logger.warning(f"{entry} cannot be loaded, and is converted again.")
            shutil.rmtree(entry, ignore_errors=True)
    root.mkdir(parents=True, exist_ok=True)
    # Jobs may race: each converts into its own folder, and the first to finish keeps it.
    folder = Path(tempfile.mkdtemp(prefix=_UNFINISHED, dir=root))
    try:
        convert(folder)
        for path in folder.iterdir():
            sync_to_disk(path)
        loaded = load(folder)
        with suppress(OSError):
            folder.rename(entry)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):  # another job is tidying up too
        _evict(root, keep=entry)
    return loaded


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
