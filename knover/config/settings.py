"""What the user wrote, before it is parsed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

COMMAND_LINE = "the command line"


class Setting(NamedTuple):
    name: str
    """As the user wrote it: perhaps an alias."""
    text: str
    origin: str
    is_implied: bool = False
    """A YAML dialect's default, or a by-product of another key. Nobody needs telling where it does not apply."""


class InlineArchitecture(NamedTuple):
    """Architecture keys from a YAML file. They change those of config_path or the checkpoint, or else `defaults`."""

    source: str
    keys: Mapping[str, Setting]
    defaults: Mapping[str, Any]
