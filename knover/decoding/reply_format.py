"""The layout of a reply, and how its text divides into a thought, the answer and tool calls."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from knover.data.message import END_OF_THOUGHT, START_OF_THOUGHT, ToolCall
from knover.data.templates.tool_calls import BARE, CallFormat
from knover.decoding.controls import Schema, ToolUse


class Sections(NamedTuple):
    reasoning: str
    start: int
    """Where the answer starts in the text: after any thought."""
    end: int
    """Where it ends: before any calls."""
    tool_calls: tuple[ToolCall, ...] = ()


@dataclass(frozen=True)
class ReplyFormat:
    """A reply is an optional thought, then text or JSON, then any tool calls."""

    is_raw: bool = False
    """It continues a raw prompt, so all its white space counts."""
    is_continuation: bool = False
    """It continues the start of a reply that the caller gave, so the space in front of it counts."""
    given_spaces: int = 0
    """The spaces at the end of that start. They are not in the prompt, and the model's own take their place."""
    is_parsed: bool = False
    """The thought and the calls are taken out of the text."""
    starts_in_thought: bool = False
    """The prompt has opened a thought."""
    may_think: bool = False
    """The model may open a thought even where the answer is constrained."""
    schema: Schema | None = None
    tool_use: ToolUse = field(default_factory=ToolUse)
    call_format: CallFormat = BARE

    @property
    def is_constrained(self) -> bool:
        return bool(self.schema or self.tool_use.tools)

    @property
    def allows_text(self) -> bool:
        return not (self.schema or self.tool_use.is_required)

    def is_thinking(self, text: str) -> bool:
        return self._thought_start(text) is not None and END_OF_THOUGHT not in text

    def sections(self, text: str, is_whole: bool) -> Sections:
        """Of an unfinished text, only what no later token can change."""
        reasoning, start = "", 0
        if (thought_start := self._thought_start(text)) is not None:
            reasoning, closed, answer = text[thought_start:].partition(END_OF_THOUGHT)
            if not closed and not is_whole:
                reasoning = reasoning[: len(reasoning) - overlap(reasoning, END_OF_THOUGHT)]
            reasoning, start = reasoning.strip(), len(text) - len(answer)
        elif not is_whole and not self.is_continuation and START_OF_THOUGHT.startswith(text.lstrip()):
            return Sections("", 0, 0)
        if not self.tool_use.tools:
            return Sections(reasoning, start, len(text))
        end = self._start_of_calls(text, start, is_whole)
        return Sections(reasoning, start, end, self._calls(text, end))

    def _thought_start(self, text: str) -> int | None:
        if self.starts_in_thought:
            return 0
        if self.is_continuation or not text.lstrip().startswith(START_OF_THOUGHT):
            return None
        return text.index(START_OF_THOUGHT) + len(START_OF_THOUGHT)

    def _start_of_calls(self, text: str, start: int, is_whole: bool) -> int:
        """Where the calls start or, in an unfinished text, may yet turn out to. Otherwise the text's end."""
        first = _after_spaces(text, start)
        if self.tool_use.is_required:
            return first
        form = self.call_format
        if form.marker and not self.schema:
            found = text.find(form.marker, start)
            if found >= 0:
                return found
            return len(text) if is_whole else len(text) - overlap(text[start:], form.marker)
        # Here calls can only lead the answer. Beside a schema, only a tool's name tells them from JSON.
        leads = [form.trigger]
        if self.schema:
            leads = [form.opening + tool.name + form.middle for tool in self.tool_use.tools]
        answer = text[first:]
        if any(answer.startswith(lead) or (not is_whole and lead.startswith(answer)) for lead in leads):
            return first
        return len(text)

    def _calls(self, text: str, position: int) -> tuple[ToolCall, ...]:
        """The grammar has made the text fit the format. The last call's arguments may be unfinished."""
        form, calls = self.call_format, []
        before: str | None = form.opening
        while before is not None:
            heads = {tool.name: before + tool.name + form.middle for tool in self.tool_use.tools}
            name = next((name for name, head in heads.items() if text.startswith(head, position)), None)
            if name is None:
                break
            start = position + len(heads[name])
            position = _end_of_json(text, start)
            calls.append(ToolCall(name, text[start:position]))
            before = form.separator
        return tuple(calls)


def overlap(items: Sequence[object], pattern: Sequence[object]) -> int:
    """The length of the longest suffix of `items` that is a proper prefix of `pattern`."""
    sizes = range(min(len(items), len(pattern) - 1), 0, -1)
    return next((size for size in sizes if items[-size:] == pattern[:size]), 0)


def _after_spaces(text: str, start: int) -> int:
    return len(text) - len(text[start:].lstrip())


def _end_of_json(text: str, start: int) -> int:
    """The text's end if the value is unfinished."""
    try:
        return json.JSONDecoder(parse_int=str).raw_decode(text, start)[1]
    except (ValueError, RecursionError):
        return len(text)
