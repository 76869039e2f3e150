"""Importing the packages that only some users need, which a plain install leaves out."""

import importlib
import shlex
import sys
from types import ModuleType

from knover.common.errors import UserError
from knover.common.paths import BUNDLED


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import a module from requirements-EXTRA.txt. `purpose` starts the error, as in "Reading a Parquet file"."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        requirements = BUNDLED / f"requirements-{extra}.txt"
        command = shlex.join([sys.executable, "-m", "pip", "install", "-r", str(requirements)])
        raise UserError(f"{purpose} needs the `{extra}` extra ({error}). Install it with: {command}") from None
