"""Importing a user's own modules, before the options that name their classes are read."""

import importlib
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from knover.common.errors import Findings, UserError
from knover.common.paths import locate
from knover.config.settings import COMMAND_LINE
from knover.config.sources import Sources, read_settings
from knover.planning.sources import read_sources
from knover.runtime import device


def read_with_plugins(
    job: str, arguments: Sequence[str], environment: Mapping[str, str], findings: Findings, origin: str = COMMAND_LINE
) -> Sources:
    """The plugins are imported first, because the other settings may name options that they declare."""
    _import_plugins(read_settings(job, arguments, environment, Findings(), origin))
    return read_sources(job, arguments, environment, findings, origin)


def _import_plugins(sources: Sources) -> None:
    for name in filter(None, map(str.strip, sources.last("plugins").split(","))):
        device.start()  # a plugin may import Paddle
        beside = locate(name if name.endswith(".py") else f"{name}.py", sources.input_folders)
        if beside.is_file():
            _import_file(beside)
            continue
        missing = UserError(f"plugins: there is no file or module {name}. Check the path, or PYTHONPATH.")
        if name.endswith(".py") or not all(part.isidentifier() for part in name.split(".")):
            raise missing
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):  # it is the plugin that lacks something
                raise
            raise missing from None


def _import_file(path: Path) -> None:
    if known := sys.modules.get(path.stem):
        if Path(getattr(known, "__file__", None) or "").resolve() != path.resolve():
            raise UserError(f"plugins: another module is called {path.stem}. Rename {path}.")
        return
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    sys.modules[path.stem] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[path.stem]
        raise
