"""What the user wrote, before it is parsed."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

COMMAND_LINE = "the command line"


class Setting(NamedTuple):
    name: str
    """As the user wrote it: perhaps an alias."""
    text: str
    origin: str
    is_implied: bool = False
    """The user did not write it: a YAML dialect's default, say. It is not reported where it has no effect."""


class InlineArchitecture(NamedTuple):
    """Architecture keys from a YAML file. They change those of config_path or the checkpoint, or else `defaults`."""

    source: str
    keys: Mapping[str, Setting]
    defaults: Mapping[str, Any]


class YamlSettings(NamedTuple):
    """A YAML file, translated into our names."""

    path: Path
    settings: Sequence[Setting]
    architecture: InlineArchitecture | None
    outcomes: Sequence[tuple[str, str]]
    """For the dry run: each key's line and name, and what became of it."""
    has_problems: bool
