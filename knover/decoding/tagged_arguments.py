"""Arguments that a model writes between tags, one by one, as Qwen3-Coder and GLM do. The caller still gets JSON."""

import json
from typing import Any, NamedTuple

from knover.data.templates.tool_calls import ArgumentTags
from knover.decoding.controls import Tool
from knover.decoding.matching import end_of_json, overlap

_ANNOTATIONS = frozenset({"title", "description", "default", "examples"})
_DEFINITIONS = frozenset({"$defs", "definitions"})
_OF_A_PLAIN_OBJECT = _ANNOTATIONS | _DEFINITIONS | {"$schema", "type", "properties", "required", "additionalProperties"}


class Argument(NamedTuple):
    name: str
    schema: dict[str, Any]
    is_required: bool

    @property
    def is_bare_text(self) -> bool:
        """Whether it is written without quotes. Every other value is JSON, so that its schema can be enforced."""
        is_string = self.schema.get("type") == "string" and self.schema.keys() <= _ANNOTATIONS | {"type", "enum"}
        choices = self.schema.get("enum", ["any"])
        return is_string and isinstance(choices, list) and bool(choices) and all(isinstance(c, str) for c in choices)


class ReadArguments(NamedTuple):
    as_json: str
    """Unfinished if the call is. It only grows as the text does."""
    end: int
    """Where the arguments end in the text."""
    is_in_bare_text: bool = False
    """The text stops inside a value that only its closing tag can end."""


def listed_arguments(tool: Tool) -> list[Argument] | None:
    """None if the schema is more than a list of named arguments, which is all that tags can hold."""
    schema = tool.parameters.definition
    properties, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list) or schema.keys() - _OF_A_PLAIN_OBJECT:
        return None
    if not all(isinstance(name, str) and name in properties for name in required):
        return None
    if not all(isinstance(item, dict) and name.isprintable() for name, item in properties.items()):
        return None
    if '"$ref": "#"' in json.dumps(schema) or '"$ref": "#/properties' in json.dumps(schema):
        return None
    return [Argument(name, item, name in required) for name, item in properties.items()]


def with_definitions(argument: Argument, tool: Tool) -> dict[str, Any]:
    """An argument's schema, with whatever its references may point to."""
    return {key: value for key, value in tool.parameters.definition.items() if key in _DEFINITIONS} | argument.schema


def read_arguments(text: str, position: int, tool: Tool, tags: ArgumentTags, closing: str) -> ReadArguments:
    """Read the arguments that start at `position`. `closing` is what follows the last of them."""
    pairs: list[str] = []
    for argument in listed_arguments(tool) or ():
        head = tags.before_name + argument.name + tags.before_value
        if not text.startswith(head, position):
            continue
        start, key = position + len(head), json.dumps(argument.name, ensure_ascii=False)
        if not argument.is_bare_text:
            end = end_of_json(text, start)
            pairs.append(f"{key}: {text[start:end]}")
        elif (end := text.find(tags.after_value, start)) >= 0:
            pairs.append(f"{key}: {json.dumps(text[start:end], ensure_ascii=False)}")
        else:
            value = text[start : len(text) - overlap(text[start:], tags.after_value)]
            pairs.append(f"{key}: {json.dumps(value, ensure_ascii=False)[:-1]}")
            return ReadArguments("{" + ", ".join(pairs), len(text), is_in_bare_text=True)
        position = min(end + len(tags.after_value), len(text))
    is_finished = text.startswith(closing, position)
    return ReadArguments("{" + ", ".join(pairs) + ("}" if is_finished else ""), position)
