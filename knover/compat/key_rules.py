"""What happens to a YAML key: it is honoured, it does not apply, or it is refused."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from knover.common.errors import excerpt
from knover.compat.yaml_file import Node
from knover.config.schema import FALSE_WORDS

HONOURED, NOT_APPLICABLE, REFUSED = "honoured", "not applicable", "refused"

Convert = Callable[[Node], str]
"""Turns a YAML value into an option's text. Raises ValueError with what was expected."""


@dataclass(frozen=True)
class KeyRule:
    kind: str
    explanation: str
    options: Mapping[str, Convert] = field(default_factory=dict)
    """The options that the key sets. An honoured key that has none is read by its dialect's `translate`."""
    sets_model_config: bool = False
    """`options` names keys of the model config."""
    harmless_values: tuple[str, ...] = ()
    """The values with which a refused key is accepted, because they ask for what we do anyway."""
    remedy: str = ""

    def is_harmless(self, node: Node) -> bool:
        harmless = {value.lower() for value in self.harmless_values}
        if "false" in harmless:
            harmless.update(FALSE_WORDS)
        for item in node.items:
            if not isinstance(item.value, str):
                return False
            if re.sub(r"(?<=\d)\.0*$", "", item.value.lower()) not in harmless:  # 1.0 counts as 1
                return False
        return True


def text(node: Node) -> str:
    return node.text


def joined(separator: str) -> Convert:
    return lambda node: separator.join(item.text for item in node.items)


def one_of(names: Mapping[str, str]) -> Convert:
    """`names` maps their values to ours."""

    def convert(node: Node) -> str:
        for theirs, ours in names.items():
            if theirs.lower() == node.text.lower():
                return ours
        raise ValueError(f"{excerpt(node.text)} is not implemented. Choose from {', '.join(names)}.")

    return convert


def option(*names: str, convert: Convert = text, note: str = "") -> KeyRule:
    """The key sets these options."""
    explanation = ", ".join(f"`{name}`" for name in names)
    if note:
        explanation += f": {note}"
    return KeyRule(HONOURED, explanation, dict.fromkeys(names, convert))


def config_key(*names: str, convert: Convert = text, note: str = "") -> KeyRule:
    """The key sets these keys of the model config."""
    rule = option(*names, convert=convert, note=note)
    return KeyRule(HONOURED, f"architecture {rule.explanation}", rule.options, sets_model_config=True)


def in_code(explanation: str) -> KeyRule:
    """The key depends on others, so its dialect's `translate` reads it."""
    return KeyRule(HONOURED, explanation)


def not_applicable(reason: str) -> KeyRule:
    return KeyRule(NOT_APPLICABLE, reason)


def refused(reason: str, *harmless_values: str, remedy: str = "") -> KeyRule:
    """Unless others are given, the harmless value is false."""
    if not remedy:
        remedy = f"Remove it, or set it to {harmless_values[0]}." if harmless_values else "Remove it."
    return KeyRule(REFUSED, reason, harmless_values=harmless_values or ("false",), remedy=remedy)


def table(*sections: Mapping[str, KeyRule], prefix: str = "") -> dict[str, KeyRule]:
    """Keys that share a rule may stand in one string. A name that ends in * stands for all that start so."""
    rules = {}
    for section in sections:
        for names, rule in section.items():
            for name in names.split():
                rules[prefix + name] = rule
    return rules


def same_names(names: str) -> dict[str, KeyRule]:
    """Keys that set the option of their own name."""
    return {name: option(name) for name in names.split()}


SPEED = not_applicable("a hint for speed or memory that cannot change the result")
