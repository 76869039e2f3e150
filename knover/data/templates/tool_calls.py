"""How a model writes a tool call, and how to offer tools to a model whose chat template has none."""

import dataclasses
import json
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from knover.data.chat_template import ChatTemplate
from knover.data.dialogue import Dialogue, RowError
from knover.data.message import ASSISTANT, END_OF_THOUGHT, START_OF_THOUGHT, TOOL, USER, Message, ToolCall

_FIRST_MARKER = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")


class ArgumentTags(NamedTuple):
    """What stands around each argument's name and value."""

    before_name: str
    before_value: str
    after_value: str


class CallFormat(NamedTuple):
    """A call is `opening`, the tool's name, `middle`, the arguments, and `closing`."""

    opening: str
    middle: str
    closing: str
    separator: str | None = None
    """What stands between one call's arguments and the next one's name. None if a reply has only one call."""
    tags: ArgumentTags | None = None
    """None where the arguments are one JSON object."""

    @property
    def fixed_text(self) -> str:
        return " ".join((self.opening, self.middle, self.closing, self.separator or "", *(self.tags or ())))

    @property
    def marker(self) -> str:
        """The tag, such as <tool_call>, that starts calls anywhere in a reply. Without one, they must lead it."""
        found = _FIRST_MARKER.match(self.opening)
        return found[0] if found else ""

    @property
    def trigger(self) -> str:
        """Once the model has written this, the rest of its reply is calls."""
        return self.marker or self.opening

    def written(self, call: ToolCall) -> str:
        return f"{self.opening}{call.name}{self.middle}{call.arguments or '{}'}{self.closing}"


HERMES = CallFormat('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>")
"""The format that most chat models have seen, whether or not their templates write it."""
BARE = CallFormat("", " ", "")
"""For Knover's own models, which know no format and have few positions to spare."""

_QUESTION = Message(USER, "Hi")
_ARGUMENTS = {"pier": "Quayside", "vessel": {"knots": 9}, "crew": "Skipper"}
_CALLS = (ToolCall("find_berth", json.dumps(_ARGUMENTS)), ToolCall("book_berth", json.dumps(_ARGUMENTS)))
_PARAMETERS = {
    "type": "object",
    "properties": {
        name: {"type": "string" if isinstance(value, str) else "object", "description": "A detail."}
        for name, value in _ARGUMENTS.items()
    },
    "required": [],
}
_TOOLS = json.dumps(
    [
        {"type": "function", "function": {"name": call.name, "description": "Berths.", "parameters": _PARAMETERS}}
        for call in _CALLS
    ]
)
_AS_JSON = r'\{\s*"pier":\s*"Quayside",[^<>]*?"crew":\s*"Skipper"\s*\}'
_TAGGED = re.compile(
    r"pier(?P<before_value>.+?)Quayside(?P<after_value>\s*</[^<>]+>)(?P<before_name>.+?)"
    r'vessel(?P=before_value)\{"knots": ?9\}(?P=after_value)(?P=before_name)'
    r"crew(?P=before_value)Skipper(?P=after_value)",
    re.DOTALL,
)


def find_call_format(template: ChatTemplate, end_tokens: Collection[str]) -> CallFormat | None:
    """Learn the format from the template's own text for sample calls. None unless arguments are JSON or in tags."""
    one, two = (_written_reply(template, _CALLS[:count], end_tokens) for count in (1, 2))
    arguments, tags = _AS_JSON, None
    if tagged := _TAGGED.search(one):
        tags = ArgumentTags(**tagged.groupdict())
        arguments = re.escape(tags.before_name + tagged[0])
    first = re.fullmatch(rf"(.+?)find_berth(.*?){arguments}(.*)", one, re.DOTALL)
    if not first or not (first[3] if tags else first[2]):  # something must end the last argument, or the name
        return None
    if "find_berth" in first[2] + first[3]:  # the name is written twice
        return None
    both = re.fullmatch(rf".+?find_berth.*?{arguments}(.+?)book_berth.*?{arguments}.*", two, re.DOTALL)
    return CallFormat(first[1], first[2], first[3], both[1] if both else None, tags)


def _written_reply(template: ChatTemplate, calls: tuple[ToolCall, ...], end_tokens: Collection[str]) -> str:
    """What the model would write for these calls, after any thought and before its end token. Empty if unknown."""
    try:
        prompt = template.render([_QUESTION], for_reply=True, tools=_TOOLS)
        whole = template.render([_QUESTION, Message(ASSISTANT, "", tool_calls=calls)], for_reply=False, tools=_TOOLS)
    except RowError:
        return ""
    header = prompt.text[prompt.spans[0].stop :].partition(START_OF_THOUGHT)[0].rstrip()
    reply = whole.text[whole.spans[0].stop :]
    if not reply.startswith(header):
        return ""
    reply = reply.removeprefix(header).rpartition(END_OF_THOUGHT)[2]
    for token in end_tokens:
        reply = reply.partition(token)[0]
    return reply.strip()


def tool_instructions(definitions: str, names: Collection[str], is_required: bool) -> str:
    """System text that offers the named tools, and asks for calls in the HERMES format."""
    functions = [tool["function"] for tool in json.loads(definitions) if tool["function"]["name"] in names]
    listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    when = "Answer with a call to one of them" if is_required else "To call one of them, write"
    example = HERMES.written(ToolCall("NAME", "{...}"))
    return f"You have these tools:\n<tools>\n{listed}\n</tools>\n{when}:\n{example}"


def with_tool_use_as_text(dialogue: Dialogue, call_format: CallFormat) -> Dialogue:
    """Calls become part of the assistant's text, and results become the user's."""
    context = []
    for message in dialogue.context:
        if message.tool_calls:
            lines = [message.content, *map(call_format.written, message.tool_calls)]
            message = message._replace(content="\n".join(filter(None, lines)), tool_calls=())
        elif message.role == TOOL and call_format is BARE:
            message = Message(USER, message.content, has_media=message.has_media)
        elif message.role == TOOL:
            result = f"<tool_response>\n{message.content}\n</tool_response>"
            message = Message(USER, result, has_media=message.has_media)
        context.append(message)
    return dataclasses.replace(dialogue, context=tuple(context))


def check_results_follow_calls(messages: Sequence[Message]) -> None:
    has_call = False
    for message in messages:
        if message.role == TOOL and not has_call:
            raise RowError("a tool's result must follow an assistant message that has tool_calls.")
        if message.role != TOOL:
            has_call = bool(message.tool_calls)
