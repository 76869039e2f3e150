"""Showing a model its tools and their past use: through its chat template where that can, and otherwise as text."""

import dataclasses
import hashlib
import re
from functools import cached_property
from typing import TYPE_CHECKING, cast

from knover.data.builders.base import RecordBuilder
from knover.data.conversation import TOOL_CALLS, TOOL_DEFINITIONS
from knover.data.dialogue import Dialogue
from knover.data.message import Message
from knover.data.templates.tool_calls import (
    BARE,
    HERMES,
    CallFormat,
    find_call_format,
    tool_instructions,
    with_tool_use_as_text,
)
from knover.decoding.controls import ToolUse
from knover.decoding.tagged_arguments import listed_arguments

if TYPE_CHECKING:
    from knover.data.tokenizers.hugging_face import HuggingFaceTokenizer

_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


class ToolPrompts:
    def __init__(self, builder: RecordBuilder) -> None:
        self._builder = builder
        self._is_chat_model = builder.tokenizer.record_style == "chat"

    @property
    def fixed_text(self) -> str:
        """Every marker that a call of this model's may have."""
        return HERMES.fixed_text + (self._own_format.fixed_text if self._own_format else "")

    def call_format(self, use: ToolUse) -> CallFormat:
        if not self._is_chat_model:
            return BARE
        if self._own_format and self._can_use_own_format(use):
            return self._own_format
        if self._template_asks_for_hermes:
            return HERMES._replace(separator=f"{HERMES.closing}\n{HERMES.opening}")
        return HERMES

    def template_defines(self, use: ToolUse) -> bool:
        return self._can_use_own_format(use) or self._template_asks_for_hermes

    def placed(self, dialogue: Dialogue, use: ToolUse) -> Dialogue:
        """The dialogue in a form that the model's builder can take."""
        if self._can_use_own_format(use):
            return dataclasses.replace(dialogue, context=tuple(map(self._with_usable_ids, dialogue.context)))
        if self._template_asks_for_hermes:
            return with_tool_use_as_text(dialogue, HERMES)
        if self._is_chat_model and use.tools:
            instructions = tool_instructions(dialogue.tools, [tool.name for tool in use.tools], use.is_required)
            lines = (dialogue.system or self._builder.options.system_prompt, instructions)
            dialogue = dataclasses.replace(dialogue, system="\n\n".join(filter(None, lines)))
        return self.as_text(dialogue)

    def as_text(self, dialogue: Dialogue) -> Dialogue:
        """Without the tools' definitions, and with earlier calls and results as ordinary turns."""
        dialogue = with_tool_use_as_text(dialogue, HERMES if self._is_chat_model else BARE)
        return dataclasses.replace(dialogue, tools="")

    def _can_use_own_format(self, use: ToolUse) -> bool:
        if self._own_format and self._own_format.tags:
            return all(listed_arguments(tool) is not None for tool in use.tools)
        return self._own_format is not None

    @property
    def _tokenizer(self) -> "HuggingFaceTokenizer":
        return cast("HuggingFaceTokenizer", self._builder.tokenizer)

    @cached_property
    def _own_format(self) -> CallFormat | None:
        if not {TOOL_DEFINITIONS, TOOL_CALLS} <= self._builder.abilities:
            return None
        return find_call_format(self._tokenizer.template, self._tokenizer.pieces_of(self._tokenizer.stop_ids))

    @cached_property
    def _template_asks_for_hermes(self) -> bool:
        """SmolLM3's template describes the tools and that format, but does not write earlier calls."""
        abilities = self._builder.abilities
        defines_only = TOOL_DEFINITIONS in abilities and TOOL_CALLS not in abilities
        return defines_only and HERMES.marker in self._tokenizer.template.source

    def _with_usable_ids(self, message: Message) -> Message:
        """Mistral's templates write each call's id, and refuse any that is not nine letters and digits."""
        if not self._own_format or "call00000" not in self._own_format.fixed_text:
            return message
        calls = tuple(call._replace(id=_short_id(call.id)) for call in message.tool_calls)
        return message._replace(tool_calls=calls, tool_call_id=_short_id(message.tool_call_id))


def _short_id(call_id: str) -> str:
    if not call_id or _SHORT_ID.fullmatch(call_id):
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]
