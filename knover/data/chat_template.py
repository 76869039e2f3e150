"""A chat template: the text that it writes for some messages, and where in that text each message is."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cache, cached_property
from typing import Any, NamedTuple

from knover.data.conversation import REASONING, THOUGHT_IN_TEXT, TOOL_CALLS, TOOL_DEFINITIONS, TOOL_RESULTS
from knover.data.dialogue import RowError
from knover.data.message import (
    ASSISTANT,
    END_OF_THOUGHT,
    START_OF_THOUGHT,
    SYSTEM,
    TOOL,
    USER,
    Message,
    ToolCall,
    trim,
)
from knover.data.templates.sandbox import HELPERS, Sandbox, TemplateRefusal

# Unicode sets these aside for a program's own use. The first two show where the template puts each text.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
LITERAL = "\ufdd2"
"""Stands before a control token that a message spells, and that has to stay text."""
_ANY_MARK = re.compile(f"[{_OPEN}{_CLOSE}{LITERAL}]")
_MARKED_TEXT = re.compile(rf"{_OPEN}(\d+){_OPEN}([^{_OPEN}{_CLOSE}]*){_CLOSE}")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

# A conversation with everything in it, to find out what a template can take.
_SYSTEM, _QUESTION, _ANSWER = Message(SYSTEM, "Be brief."), Message(USER, "Hi"), Message(ASSISTANT, "Hello")
_THOUGHT = "Let me ponder."
_CALL = Message(ASSISTANT, "", tool_calls=(ToolCall("find_berth", '{"pier": "Quayside"}'),))
_RESULT = Message(TOOL, "Berth nine")
_PARAMETERS = {"type": "object", "properties": {"pier": {"type": "string", "description": "Where."}}, "required": []}
_FUNCTION = {"name": "find_berth", "description": "Finds a berth.", "parameters": _PARAMETERS}
_TOOLS = json.dumps([{"type": "function", "function": _FUNCTION}])


class Rendered(NamedTuple):
    text: str
    spans: list[range]
    """Where each message's own text is, without its thought. Empty where it has none, or the template omits it."""


class ChatTemplate:
    def __init__(
        self,
        source: str,
        special_tokens: Mapping[str, str],
        today: date | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        self.source = source
        self.today = today or date.today()
        self._sandbox = Sandbox(source, {"documents": None, **(variables or {}), **special_tokens}, self.today)
        self.reserved_names = {"messages", "tools", "add_generation_prompt", *special_tokens, *HELPERS}
        """The variables that a caller cannot set."""
        self.reply_opening = cache(self._reply_opening)

    @property
    def prints_date(self) -> bool:
        return "strftime_now" in self.source

    def uses(self, variable: str) -> bool:
        return variable.isidentifier() and re.search(rf"\b{variable}\b", self.source) is not None

    def render(
        self, messages: Sequence[Message], for_reply: bool, tools: str = "", controls: re.Pattern[str] | None = None
    ) -> Rendered:
        """Raises RowError. Each match of `controls` in the messages and the tools gets LITERAL in front of it."""
        items = [self._as_item(message) for message in _with_call_ids(messages)]
        definitions = json.loads(tools) if tools else None
        try:
            items = [protected(item, controls, is_reply=item["role"] == ASSISTANT) for item in items]
            definitions = protected(definitions, controls)
        except RecursionError:
            raise RowError("the tools or a call's arguments are nested too deeply.") from None
        size = len(tools) + sum(len(str(item)) if len(item) > 2 else len(item["content"]) for item in items)

        def run(given: list[dict[str, Any]]) -> str:
            return self._sandbox.run(size, messages=given, tools=definitions, add_generation_prompt=for_reply)

        # The text comes from the messages as they are. A second run, with marks around them, finds their places.
        text = run(items)
        parts = [_parts_of(item) for item in items]
        marked = [
            item | {"content": f"{before}{_OPEN}{index}{_OPEN}{own}{_CLOSE}"} if own else item
            for index, (item, (before, own)) in enumerate(zip(items, parts, strict=True))
        ]
        marked_text = run(marked)
        places = _marked_places(marked_text, text)
        if places is None:  # the marks changed what the template does
            places = _searched_places(text, [own for _, own in parts])

        spans = []
        for index, (message, (before, own)) in enumerate(zip(messages, parts, strict=True)):
            if index in places:
                start, stop = places[index]
                if before.isspace() and text.endswith(before, 0, start):  # its indentation
                    start -= len(before)
                spans.append(range(start, stop))
            elif not own or message.tool_calls or (message.role == SYSTEM and not for_reply):
                # Some templates put the system text into the last turn if that is the user's, and else leave it out.
                spans.append(range(0))
            elif message.role != ASSISTANT and f"{_OPEN}{index}{_OPEN}" in marked_text:
                spans.append(range(0))  # it is rewritten, as where a switch such as /no_think is taken out of it
            elif message.role == SYSTEM and messages[-1].role == TOOL:
                raise TemplateRefusal(
                    "the chat template drops the system text after a tool's result, as Mistral's do. "
                    "Put that text into the user's message."
                )
            else:
                raise TemplateRefusal(f"the chat template drops a turn of the {message.role}, or a part of it.")
        return Rendered(text, spans)

    def _as_item(self, message: Message) -> dict[str, Any]:
        """A message in the form that transformers gives to a template."""
        item: dict[str, Any] = {"role": message.role, "content": trim(message.content)}
        if message.role == TOOL:
            item.update(tool_call_id=message.tool_call_id, name=message.name)
        if message.tool_calls:
            item["tool_calls"] = [self._as_call(call) for call in message.tool_calls]
        thought = thought_of(message)
        if thought and self._reasoning_key:
            item[self._reasoning_key] = thought
            if not message.reasoning:
                item["content"] = trim(message.content.rpartition(END_OF_THOUGHT)[2])
        elif message.reasoning and self._reads_thought_in_text:
            item["content"] = _with_thought(thought, item["content"])
        return item

    def _as_call(self, call: ToolCall) -> dict[str, Any]:
        arguments: Any = call.arguments
        if self._takes_parsed_arguments:
            try:
                arguments = json.loads(call.arguments or "{}")
            except (ValueError, RecursionError):
                raise RowError(f"expected the arguments of the call to {call.name[:60]} to be JSON.") from None
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}

    # What this template can take. Each answer comes from trying it, and only when it is first needed.

    def _writes(self, wanted: str, items: list[dict[str, Any]], tools: str = "") -> bool:
        try:
            definitions = json.loads(tools) if tools else None
            messages = [{"role": USER, "content": _QUESTION.content}, *items]
            return wanted in self._sandbox.run(0, messages=messages, tools=definitions, add_generation_prompt=False)
        except RowError:
            return False

    def _tried(self, messages: Sequence[Message], tools: str = "") -> Rendered | None:
        try:
            return self.render(messages, for_reply=True, tools=tools)
        except RowError:
            return None

    @cached_property
    def _reasoning_key(self) -> str:
        for key in _REASONING_KEYS:
            if self._writes(_THOUGHT, [{"role": ASSISTANT, "content": _ANSWER.content, key: _THOUGHT}]):
                return key
        return ""

    @cached_property
    def _keeps_thought_in_text(self) -> bool:
        return self._writes(_THOUGHT, [{"role": ASSISTANT, "content": _with_thought(_THOUGHT, _ANSWER.content)}])

    @cached_property
    def _reads_thought_in_text(self) -> bool:
        """Any template copies a <think> block as text. Only one that knows the tag belongs to a model that thinks."""
        return (START_OF_THOUGHT in self.source or END_OF_THOUGHT in self.source) and self._keeps_thought_in_text

    @cached_property
    def _takes_parsed_arguments(self) -> bool:
        """Most templates want a call's arguments as an object. The others want JSON text, or print a Python dict."""

        def writes(wanted: str, arguments: Any) -> bool:
            call = {"id": _call_id(0), "type": "function", "function": {"name": "find_berth", "arguments": arguments}}
            return self._writes(wanted, [{"role": ASSISTANT, "content": "", "tool_calls": [call]}], _TOOLS)

        as_text = _CALL.tool_calls[0].arguments
        parsed = json.loads(as_text)
        return writes("Quayside", parsed) and not (writes(repr(parsed), parsed) and writes(as_text, as_text))

    @cached_property
    def takes_system(self) -> bool:
        return self._tried([_SYSTEM, _QUESTION]) is not None

    @cached_property
    def takes_later_system(self) -> bool:
        """Whether it writes a system message in mid-conversation, both before a user's turn and before a reply."""
        later = Message(SYSTEM, "It is noon.")
        conversations = ([_SYSTEM, _QUESTION, _ANSWER, later, Message(USER, "Bye")], [_QUESTION, later])
        return all(self._tried(messages) for messages in conversations)

    @cached_property
    def abilities(self) -> frozenset[str]:
        """Which of the things that are named in conversation.py it has a place for."""
        abilities = set()
        if self._reasoning_key or self._reads_thought_in_text:
            abilities.add(REASONING)
        if self._reasoning_key or self._keeps_thought_in_text:
            abilities.add(THOUGHT_IN_TEXT)
        offered = self._tried([_QUESTION], _TOOLS)
        if offered and "find_berth" in offered.text:
            abilities.add(TOOL_DEFINITIONS)
        used = self._tried([_QUESTION, _CALL, _RESULT], _TOOLS)
        if used and "Quayside" in used.text:
            abilities.update((TOOL_CALLS, TOOL_RESULTS))
        return frozenset(abilities)

    def _reply_opening(self, after_role: str) -> str | None:
        """What it writes between the text of a message with this role and the first token of a reply."""
        before = {USER: [_QUESTION], TOOL: [_QUESTION, _CALL, _RESULT], SYSTEM: [_QUESTION, _SYSTEM]}.get(after_role)
        rendered = self._tried(before) if before else None
        return rendered.text[rendered.spans[-1].stop :] if rendered else None


def thought_of(message: Message) -> str:
    """A reply's reasoning, from its own field or from the <think> block at the start of its text."""
    if message.reasoning or message.role != ASSISTANT:
        return message.reasoning
    return message.content.rpartition(END_OF_THOUGHT)[0].strip().removeprefix(START_OF_THOUGHT).strip()


def _with_thought(thought: str, answer: str) -> str:
    return f"{START_OF_THOUGHT}\n{thought}\n{END_OF_THOUGHT}\n\n{answer}"


def _call_id(number: int) -> str:
    return f"call{number:05d}"  # Mistral's templates insist on nine letters and digits


def _with_call_ids(messages: Sequence[Message]) -> list[Message]:
    """Templates match a result to its call by an id or a name. Where the data has none, results come in order."""
    result = []
    unanswered: list[ToolCall] = []
    count = 0
    for message in messages:
        if message.tool_calls:
            unanswered = [
                call._replace(id=call.id or _call_id(number)) for number, call in enumerate(message.tool_calls, count)
            ]
            count += len(unanswered)
            message = message._replace(tool_calls=tuple(unanswered))
        elif message.role == TOOL and unanswered:
            call = next((call for call in unanswered if call.id == message.tool_call_id), unanswered[0])
            unanswered.remove(call)
            message = message._replace(tool_call_id=message.tool_call_id or call.id, name=message.name or call.name)
        result.append(message)
    return result


def protected(value: Any, controls: re.Pattern[str] | None, is_reply: bool = False) -> Any:
    """The value with LITERAL before each control token in its texts. In a reply, the tags of a thought are real."""
    if isinstance(value, dict):
        return {protected(key, controls, is_reply): protected(item, controls, is_reply) for key, item in value.items()}
    if isinstance(value, list):
        return [protected(item, controls, is_reply) for item in value]
    if not isinstance(value, str):
        return value
    if not value.isascii():
        value = _ANY_MARK.sub("\ufffd", value).encode(errors="replace").decode()
    if not controls or not controls.search(value):
        return value
    real = (START_OF_THOUGHT, END_OF_THOUGHT) if is_reply else ()
    return controls.sub(lambda found: found[0] if found[0] in real else LITERAL + found[0], value)


def _parts_of(item: Mapping[str, Any]) -> tuple[str, str]:
    """A message's content in two: any thought and white space, which a template may rewrite, and its own text."""
    content = item["content"]
    own = content.rpartition(END_OF_THOUGHT)[2] if item["role"] == ASSISTANT else content
    own = own.lstrip()
    return content[: len(content) - len(own)], own


def _marked_places(marked_text: str, text: str) -> dict[int, tuple[int, int]] | None:
    """Where each message starts and stops in `text`. None unless that is `marked_text` without its marks."""
    first, *found = _MARKED_TEXT.split(marked_text)
    pieces, size, places = [first], len(first), {}
    for index, own, after in zip(found[::3], found[1::3], found[2::3], strict=True):
        places[int(index)] = (size, size + len(own))
        pieces += (own, after)
        size += len(own) + len(after)
    return places if "".join(pieces) == text else None


def _searched_places(text: str, owns: Sequence[str]) -> dict[int, tuple[int, int]]:
    """The same by looking for each text, from the last back. A tool's result may have become a JSON string."""
    places, end = {}, len(text)
    for index in reversed(range(len(owns))):
        for own in (owns[index], json.dumps(owns[index], ensure_ascii=False)[1:-1]):
            start = text.rfind(own, 0, end)
            if own and start >= 0:
                places[index] = (start, start + len(own))
                end = start
                break
    return places
