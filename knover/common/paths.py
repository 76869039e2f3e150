"""Finding the files that confs and file lists name."""

import os
from collections.abc import Iterable
from pathlib import Path

PROJECT_ROOT = Path(__file__).resolve().parents[2]


def search_folders(*beside: Path) -> list[Path]:
    """Where a relative path is tried: the working directory, the given folders, then the checkout."""
    checkout = [PROJECT_ROOT] if (PROJECT_ROOT / "scripts" / "local" / "job.sh").exists() else []
    return [Path(), *beside, *checkout]


def locate(name: str, folders: Iterable[Path]) -> Path:
    """The first place where `name` exists; failing that, `name` itself, for the error message."""
    path = Path(os.path.expanduser(name))
    return next((folder / path for folder in folders if os.path.exists(folder / path)), path)
