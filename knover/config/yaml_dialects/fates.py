"""The three things that can become of a key."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from knover.common.errors import excerpt
from knover.config.schema import FALSE_WORDS
from knover.config.yaml_dialects.document import Node

HONOURED, NOT_APPLICABLE, REFUSED = "honoured", "not applicable", "refused"

Convert = Callable[[Node], str]
"""Raises ValueError with what was expected."""


@dataclass(frozen=True)
class Fate:
    kind: str
    explanation: str
    options: Mapping[str, Convert] = field(default_factory=dict)
    """The options that it sets. Without any, an honoured key is read by its dialect's own rules."""
    is_architecture: bool = False
    off_values: tuple[str, ...] = ()
    """Of a refused key: those that ask for nothing."""

    def is_off(self, node: Node) -> bool:
        return all(isinstance(item.value, str) and _same(item.value, self.off_values) for item in node.items)


def _same(text: str, values: tuple[str, ...]) -> bool:
    return re.sub(r"(?<=\d)\.0*$", "", text.lower()) in (
        *map(str.lower, values),
        *(FALSE_WORDS if "false" in values else ()),
    )


def text(node: Node) -> str:
    return node.text


def joined(separator: str) -> Convert:
    return lambda node: separator.join(item.text for item in node.items)


def one_of(names: Mapping[str, str]) -> Convert:
    def convert(node: Node) -> str:
        for theirs, ours in names.items():
            if theirs.lower() == node.text.lower():
                return ours
        raise ValueError(f"{excerpt(node.text)} is not implemented. Choose from {', '.join(names)}.")

    return convert


def option(*names: str, convert: Convert = text, note: str = "") -> Fate:
    explanation = ", ".join(f"`{name}`" for name in names) + (f": {note}" if note else "")
    return Fate(HONOURED, explanation, dict.fromkeys(names, convert))


def key(*names: str, convert: Convert = text, note: str = "") -> Fate:
    """Of the architecture."""
    fate = option(*names, convert=convert, note=note)
    return Fate(HONOURED, f"architecture {fate.explanation}", fate.options, is_architecture=True)


def by_rule(explanation: str) -> Fate:
    return Fate(HONOURED, explanation)


def not_applicable(reason: str) -> Fate:
    return Fate(NOT_APPLICABLE, reason)


def refused(reason: str, *off_values: str) -> Fate:
    return Fate(REFUSED, reason, off_values=off_values or ("false",))


def table(*sections: Mapping[str, Fate], prefix: str = "") -> dict[str, Fate]:
    """Keys that share a fate may stand in one string."""
    return {prefix + name: fate for section in sections for names, fate in section.items() for name in names.split()}


def same_names(names: str) -> dict[str, Fate]:
    return {name: option(name) for name in names.split()}


SPEED = not_applicable("a hint for speed or memory that cannot change the result")
