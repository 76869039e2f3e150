"""Finding the files that confs and file lists name."""

import os
from collections.abc import Iterable
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
BUNDLED = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent
"""Where the scripts, confs and example data are: in an installed package, or in the checkout."""


def search_folders(*beside: Path) -> list[Path]:
    """Where a relative path is tried: the working directory, the given folders, then the scripts' own root."""
    return [Path(), *beside, Path(os.environ.get("KNOVER_ROOT") or BUNDLED)]


def locate(name: str, folders: Iterable[Path]) -> Path:
    """The first place where `name` exists; failing that, `name` itself, for the error message."""
    path = Path(os.path.expanduser(name))
    return next((folder / path for folder in folders if os.path.exists(folder / path)), path)
