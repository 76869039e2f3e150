"""Finding the files that confs and file lists name."""

import os
from collections.abc import Iterable
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
BUNDLED = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent
"""Where the scripts, confs and example data are: in an installed package, or in the checkout."""
# Knover ships other files under the same names in these folders.
_SHARED_NAMES = (Path("package", "dialog_en"), Path("data", "example"))


def cache_folder() -> Path:
    """Where whatever can be made again is kept between jobs."""
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("KNOVER_CACHE") or Path(base, "knover"))


def has_our_scripts(folder: Path) -> bool:
    """Whether this is a checkout of ours, the files of an installed package, or a folder from `knover init`."""
    return os.path.isfile(folder / "scripts" / "lib" / "launch.sh")


def is_knover_checkout(folder: Path) -> bool:
    """Whether this is a checkout of the original Knover. scripts/lib/common.sh has the same test."""
    return os.path.isfile(folder / "knover" / "scripts" / "train.py") and not has_our_scripts(folder)


def knover_checkout_around(conf: Path) -> Path | None:
    """The checkout of the original Knover that a conf belongs to, if any."""
    for folder in conf.resolve().parents:
        if has_our_scripts(folder):
            return None
        if is_knover_checkout(folder):
            return folder
    return None


def search_folders(*beside: Path) -> list[Path]:
    """Where a relative path is tried: the working directory, the given folders, then the scripts' own root."""
    return [Path(), *beside, Path(os.environ.get("KNOVER_ROOT") or BUNDLED)]


def locate(name: str, folders: Iterable[Path]) -> Path:
    """The first place where `name` exists; failing that, `name` itself, for the error message.

    If a checkout of Knover is among the folders, its tokenizer, JSON and example data outrank ours of the same name.
    """
    path = Path(os.path.expanduser(name))
    places = [folder for folder in folders if os.path.exists(folder / path)]
    if not places:
        return path
    if any(map(path.is_relative_to, _SHARED_NAMES)) and has_our_scripts(places[0]):
        return next(filter(is_knover_checkout, places), places[0]) / path
    return places[0] / path
