"""The decoding options whose values are JSON: stop, logit_bias, response_format, tools and tool_choice."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from knover.common.errors import UserError, did_you_mean, excerpt
from knover.common.reading import TextFile
from knover.config.decoding_options import DecodingOptions
from knover.data.dialogue import RowError
from knover.data.parsing.values import tools_of

AUTO, NONE, REQUIRED = "auto", "none", "required"
_NAMED = "named"
_LARGEST_BIAS = 100
_NO_PARAMETERS = {"type": "object", "properties": {}}
_OPENS_A_LIST_OF_TEXTS = re.compile(r'\s*\[\s*"')


class ControlError(RowError):
    """An option, or the request's field of the same name, has a value that cannot be used."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{name}: {problem}")
        self.name = name


class Schema(NamedTuple):
    definition: dict[str, Any]
    is_strict: bool = False
    """Refuse the schema if a part of it cannot be enforced."""


class Tool(NamedTuple):
    name: str
    parameters: Schema


class ToolUse(NamedTuple):
    tools: tuple[Tool, ...] = ()
    """Those that the reply may call."""
    is_required: bool = False
    allows_several: bool = False


def stop_texts(given: str | Sequence[str] | None) -> tuple[str, ...]:
    texts = [given] if isinstance(given, str) else given or []
    return tuple(text for text in texts if text)


def stop_option(options: DecodingOptions) -> tuple[str, ...]:
    if not _OPENS_A_LIST_OF_TEXTS.match(options.stop):
        return stop_texts(options.stop)
    texts = _read_json("stop", options.stop)
    if not all(isinstance(text, str) for text in texts):
        raise ControlError("stop", f"expected a text or a JSON list of texts, found {excerpt(options.stop)}.")
    return stop_texts(texts)


def logit_biases(options: DecodingOptions) -> dict[int, float]:
    if not options.logit_bias:
        return {}
    given = _read_json("logit_bias", options.logit_bias)
    if not isinstance(given, dict):
        raise ControlError("logit_bias", 'expected a JSON object from token ids to numbers, such as {"50": -100}.')
    biases = {}
    for key, bias in given.items():
        if not (key.isascii() and key.isdecimal() and len(key) < 10):
            raise ControlError("logit_bias", f"expected each key to be a token's id, found {excerpt(key)}.")
        if type(bias) not in (int, float) or not -_LARGEST_BIAS <= bias <= _LARGEST_BIAS:
            raise ControlError("logit_bias", f"expected a number from -100 to 100, found {excerpt(str(bias))}.")
        biases[int(key)] = float(bias)
    return biases


def response_schema(options: DecodingOptions) -> Schema | None:
    """The schema that the reply must fit, or None for free text. It may be given bare, or in OpenAI's wrapping."""
    text = options.response_format.strip()
    given = {"type": text} if text in ("text", "json_object") else _read_json("response_format", text)
    if not isinstance(given, dict):
        raise ControlError("response_format", "expected text, json_object, or a JSON schema, which is an object.")
    if given.get("type") == "text":
        return None
    if given.get("type") == "json_object":
        return Schema({"type": "object"})
    if given.get("type") != "json_schema":
        return Schema(given)
    wrapped = given.get("json_schema")
    if not isinstance(wrapped, dict) or not isinstance(wrapped.get("schema", {}), dict):
        raise ControlError("response_format", 'expected "json_schema" to be an object with a "name" and a "schema".')
    return Schema(wrapped.get("schema", {"type": "object"}), is_strict=wrapped.get("strict") is True)


def tool_definitions(options: DecodingOptions) -> str:
    """The option `tools` in the form of `Dialogue.tools`."""
    if not options.tools:
        return ""
    given = _read_json("tools", options.tools)
    try:
        return tools_of(given)
    except RowError as error:
        raise ControlError("tools", str(error)) from None


def tool_use(definitions: str, options: DecodingOptions) -> ToolUse:
    """Which of the defined tools the reply may or must call, according to tool_choice."""
    tools = {}
    for item in json.loads(definitions or "[]"):
        tool = _tool(item["function"])
        if tool.name in tools:
            raise ControlError("tools", f"two tools are called {excerpt(tool.name)}. Give each its own name.")
        tools[tool.name] = tool

    mode, names = _tool_choice(options.tool_choice.strip() or AUTO)
    if mode == NONE or (mode == AUTO and not tools):
        return ToolUse()
    if not tools:
        raise ControlError("tool_choice", "it asks for a call, but no tools are defined. Set tools.")
    for name in names or ():
        if name not in tools:
            raise ControlError("tool_choice", f"there is no tool called {excerpt(name)}.{did_you_mean(name, tools)}")
    chosen = tuple(tool for tool in tools.values() if names is None or tool.name in names)
    if mode == _NAMED:
        return ToolUse(chosen, is_required=True)
    return ToolUse(chosen, mode == REQUIRED, options.parallel_tool_calls)


def _tool(function: dict[str, Any]) -> Tool:
    name, parameters = function["name"], function.get("parameters") or _NO_PARAMETERS
    if not isinstance(name, str) or not name.isprintable() or any(char in name for char in ' "\\'):
        raise ControlError("tools", f"expected a name without spaces or quotes, found {excerpt(str(name))}.")
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise ControlError("tools", f'expected the parameters of {name[:60]} to be a JSON schema of type "object".')
    return Tool(name, Schema({**parameters, "type": "object"}, is_strict=function.get("strict") is True))


def _tool_choice(text: str) -> tuple[str, list[str] | None]:
    """The mode, and the names of the tools that it is limited to. `text` is a word, a name or OpenAI's object."""
    if text in (AUTO, NONE, REQUIRED):
        return text, None
    if not text.startswith("{"):
        return _NAMED, [text]
    given = _read_json("tool_choice", text)
    try:
        if given.get("type") != "allowed_tools":
            return _NAMED, [str(given["function"]["name"])]
        allowed = given["allowed_tools"]
        if allowed["mode"] in (AUTO, REQUIRED) and allowed["tools"]:
            return allowed["mode"], [str(tool["function"]["name"]) for tool in allowed["tools"]]
    except (KeyError, TypeError):
        pass
    raise ControlError(
        "tool_choice", 'expected auto, none, required, or {"type": "function", "function": {"name": ...}}.'
    )


def _read_json(name: str, value: str) -> Any:
    """The option's own text if that opens a JSON object or list, and otherwise the file that it names."""
    text, origin = value, ""
    if not value.lstrip().startswith(("{", "[")):
        path = os.path.expanduser(value)
        if not os.path.isfile(path):
            raise ControlError(name, f"expected JSON or the path of a JSON file, found {excerpt(value, 200)}.")
        try:
            text, origin = "\n".join(line for _, line in TextFile(Path(path))), f"{path}, "
        except UserError as error:
            raise ControlError(name, str(error)) from None
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"{origin}line {error.lineno}, column {error.colno}"
        raise ControlError(name, f"{place}: not valid JSON ({error.msg}).") from None
    except (ValueError, RecursionError):
        raise ControlError(name, f"{origin}the JSON is nested too deeply or holds too long a number.") from None
