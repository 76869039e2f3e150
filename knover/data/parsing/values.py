"""Single fields: text, marks, knowledge, tool definitions and tool calls. Each function may raise RowError."""

import ast
import json
import math
import re
import unicodedata
from typing import Any

from knover.common.errors import excerpt
from knover.data.dialogue import RowError, split_turns
from knover.data.message import Message, ToolCall
from knover.data.parsing.names import Several, is_blank, normal_form
from knover.data.remarks import Remarks

_YES = "true t yes y good up thumbsup like liked positive desirable chosen correct helpful 👍"
_NO = "false f no n bad down thumbsdown dislike disliked negative undesirable rejected wrong incorrect unhelpful 👎"
_TRUTH = dict.fromkeys(_YES.split(), True) | dict.fromkeys(_NO.split(), False)
_TRUTH_OF_NUMBERS = {1.0: True, 0.0: False, -1.0: False}
_FLAGS = ("true", "false", "0", "1")
_STARTS_A_LIST = re.compile(r"""\s*\[\s*[\[{"'\]]""")
_STARTS_MESSAGES = re.compile(
    r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:.*["'](role|content|from|value)["']""", re.S
)

BAD_REPLIES = "replies are marked as bad, and are neither learnt nor scored"
OTHER_LABELS = (
    "labels are neither 0 nor 1, and are not used (if label does not mark good and bad replies, set field_names=label=)"
)


def shown(value: Any) -> str:
    """A value as an error message shows it."""
    return excerpt(as_json(value))


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def text_of(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    raise RowError(f"expected {what} to be text, found {shown(value)}.")


def decoded_list(value: Any, what: str) -> Any:
    """A table's cell holds a list as JSON or, if pandas wrote it, as Python. Any other value is returned as it is."""
    if isinstance(value, str) and _STARTS_A_LIST.match(value):
        return _decoded(value, what)
    return value


def decoded_if_list(value: Any) -> Any:
    """The same for a field whose text may start with a bracket without being a list."""
    try:
        return decoded_list(value, "")
    except RowError:
        return value


def decoded_messages(value: Any, what: str) -> Any:
    """The same for a field that is usually text, which may itself be JSON of another kind."""
    return _decoded(value, what) if isinstance(value, str) and _STARTS_MESSAGES.match(value) else value


def _decoded(text: str, what: str) -> Any:
    try:
        try:
            return json.loads(text, strict=False)
        except ValueError:
            return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise RowError(f"expected {what} to be JSON, found {excerpt(text)}.") from None


def truth_of(value: Any) -> bool | None:
    """True or False for the usual ways to write thumbs up and down, and None for anything else."""
    if isinstance(value, Several):
        truths = [truth for truth in map(truth_of, value) if truth is not None]
        return all(truths) if truths else None
    try:
        return _TRUTH_OF_NUMBERS.get(float(value))  # in any spelling that a spreadsheet gives a number
    except (TypeError, ValueError, OverflowError):
        return _TRUTH.get(normal_form(unicodedata.normalize("NFKC", str(value))).strip("'"))


def is_flag(value: Any) -> bool:
    """Whether a field that may hold a reply, such as "rejected", holds true or false instead."""
    return isinstance(value, (str, int)) and str(value).lower() in _FLAGS


def _weight_of(value: Any) -> float:
    if isinstance(value, Several):
        return min(map(_weight_of, value))
    if (truth := truth_of(value)) is not None:
        return float(truth)
    try:
        weight = 1.0 if is_blank(value) else float(value)
    except (TypeError, ValueError, OverflowError):
        weight = math.nan
    if not math.isfinite(weight):
        raise RowError(
            f"expected a reply's weight to be a number, true or false, found {shown(value)}. "
            "If that field means something else, set field_names=weight=."
        )
    return max(weight, 0.0)


def _is_masked(value: Any) -> bool:
    return any(map(_is_masked, value)) if isinstance(value, Several) else truth_of(value) is True


def take_marks(found: dict[str, Any], remarks: Remarks) -> tuple[float, bool | None]:
    """Remove the marks from a record's or a message's fields, and return the weight and the label that they give."""
    weight = _weight_of(found.pop("weight")) if "weight" in found else 1.0
    if weight not in (0, 1):
        remarks.warn("replies have a weight other than 0 or 1, which training counts as 1")
    if "masked" in found and _is_masked(found.pop("masked")):
        weight = 0.0
    label = None
    if not is_blank(given := found.pop("label", None)) and (label := truth_of(given)) is None:
        remarks.warn(OTHER_LABELS)
    if is_flag(found.get("rejected")) and truth_of(found.pop("rejected")):
        label = False
    return (0.0 if label is False else weight), label


def marked(message: Message, weight: float, label: bool | None = None) -> Message:
    """Add a record's marks to those that its reply has itself."""
    if label is None or message.label is False:
        label = message.label
    return message._replace(weight=message.weight * weight, label=label)


def knowledge_of(value: Any) -> tuple[str, ...]:
    """Text with [SEP] between its items, or a list. An object, such as a titled document, is its values in a row."""
    if isinstance(value, str):
        return tuple(filter(None, split_turns(value)))
    return tuple(filter(None, map(_flat_text, value if isinstance(value, list) else [value])))


def _flat_text(value: Any) -> str:
    if isinstance(value, dict | list):
        return " ".join(filter(None, map(_flat_text, value.values() if isinstance(value, dict) else value)))
    return "" if value is None else str(value).strip()


def tools_of(value: Any) -> str:
    """Tool definitions as a JSON list in OpenAI's form, or "" for none."""
    if isinstance(value, str) and value.strip():
        value = _decoded(value, '"tools"')
    if is_blank(value) or isinstance(value, str):
        return ""
    tools = []
    for tool in value if isinstance(value, list) else [value]:
        tool = _decoded(tool, "a tool") if isinstance(tool, str) else tool
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not function.get("name"):
            raise RowError(f'expected each tool to have a "name", found {shown(tool)}.')
        if function is tool:
            renamed = {"parameters" if key == "input_schema" else key: item for key, item in tool.items()}
            renamed.pop("type", None)
            tool = {"type": "function", "function": renamed}
        tools.append(tool)
    return as_json(tools)


def tool_calls_of(value: Any) -> tuple[ToolCall, ...]:
    """One call or a list of them, with or without OpenAI's "function" around each, or the JSON text of that."""
    if is_blank(value):
        return ()
    if isinstance(value, str):
        value = _decoded(value, "a tool call")
    calls = []
    for call in value if isinstance(value, list) else [value]:
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not function.get("name"):
            raise RowError(f'expected a tool call with a "name" and "arguments", found {shown(call)}.')
        arguments = next(
            (function[key] for key in ("arguments", "parameters", "input", "args") if key in function), None
        )
        if not isinstance(arguments, str):
            arguments = as_json({} if arguments is None else arguments)
        calls.append(ToolCall(str(function["name"]), arguments, str(call.get("id") or "")))
    return tuple(calls)
