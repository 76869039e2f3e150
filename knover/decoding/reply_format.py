"""The layout of a reply, and how its text divides into a thought, the answer and tool calls."""

from dataclasses import dataclass, field
from typing import NamedTuple

from knover.data.message import END_OF_THOUGHT, START_OF_THOUGHT, ToolCall
from knover.data.templates.tool_calls import BARE, CallFormat
from knover.decoding.controls import Schema, Tool, ToolUse
from knover.decoding.matching import end_of_json, overlap
from knover.decoding.tagged_arguments import read_arguments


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

    def missing_tag(self, text: str) -> str:
        """If the text stops in a thought or in an argument without quotes: the rest of the tag that would end it."""
        tag, tags = "", self.call_format.tags
        if self._thought_start(text) is not None and END_OF_THOUGHT not in text:
            tag = END_OF_THOUGHT
        elif tags and self._calls(text, self.sections(text, is_whole=True).end)[1]:
            tag = tags.after_value
        return tag[overlap(text, tag) :]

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
        return Sections(reasoning, start, end, self._calls(text, end)[0])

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

    def _calls(self, text: str, position: int) -> tuple[tuple[ToolCall, ...], bool]:
        """The calls, of which the last may be unfinished, and whether the text stops in an argument without quotes.

        The grammar has made the text fit the format.
        """
        form, calls, is_in_bare_text = self.call_format, [], False
        before: str | None = form.opening
        while before is not None and (tool := self._tool_at(text, position, before)):
            start = position + len(before + tool.name + form.middle)
            if form.tags:
                arguments, position, is_in_bare_text = read_arguments(text, start, tool, form.tags, form.closing)
            else:
                position = end_of_json(text, start)
                arguments = text[start:position]
            calls.append(ToolCall(tool.name, arguments))
            before = form.separator
        return tuple(calls), is_in_bare_text

    def _tool_at(self, text: str, position: int, before: str) -> Tool | None:
        """One tool's name may start another's, so a name counts only with what follows it."""
        form = self.call_format
        followers = [form.tags.before_name, form.closing] if form.tags else [""]
        for tool in self.tool_use.tools:
            if text.startswith(tuple(before + tool.name + form.middle + item for item in followers), position):
                return tool
        return None


def _after_spaces(text: str, start: int) -> int:
    return len(text) - len(text[start:].lstrip())
