"""OpenAI's messages, ShareGPT and Alpaca. All three read any record, and they differ in what they write."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from knover.data.conversation import EVERYTHING_BUT_MEDIA, Conversation
from knover.data.formats.records import RecordFormat
from knover.data.message import ASSISTANT, SYSTEM, TOOL, USER, Message, ToolCall

_TELLING_KEY = re.compile(r'"(messages|conversations|instruction)"\s*:')


class MessagesFormat(RecordFormat):
    abilities = EVERYTHING_BUT_MEDIA
    holds_marks = True
    key, role_key, text_key = "messages", "role", "content"

    @classmethod
    def recognises(cls, start: str) -> bool:
        found = _TELLING_KEY.search(start)
        return start.startswith(("{", "[")) and (found[1] if found else "messages") == cls.key

    @classmethod
    def conversation_lines(cls, conversations: Iterable[Conversation]) -> Iterator[str]:
        return (json.dumps(cls.record(conversation), ensure_ascii=False) for conversation in conversations)

    @classmethod
    def record(cls, conversation: Conversation) -> dict[str, Any]:
        """Knowledge for the whole conversation goes into the system turn, where other programs see it too."""
        messages, references = conversation.messages, conversation.references
        if references and conversation.learns_references:  # beside a reply, they would read back as only for scoring
            messages, references = messages[:-1], (messages[-1].content, *references)
        if system := "\n".join(filter(None, (conversation.system, *(item.content for item in conversation.knowledge)))):
            messages = [Message(SYSTEM, system), *messages]
        record: dict[str, Any] = {cls.key: [cls.message(message) for message in messages]}
        if references:
            record["references"] = references
        if conversation.bad_replies:
            record["negative_responses"] = conversation.bad_replies
        if conversation.tools:
            record["tools"] = json.loads(conversation.tools)
        return record

    @classmethod
    def message(cls, message: Message) -> dict[str, Any]:
        written: dict[str, Any] = {cls.role_key: cls.speaker(message.role), cls.text_key: message.content}
        optional = {
            "reasoning_content": message.reasoning,
            "tool_calls": [_tool_call(call) for call in message.tool_calls],
            "tool_call_id": message.tool_call_id,
            "name": message.name,
            "knowledge": message.knowledge,
            "rejected": [cls.message(rejected) for rejected in message.rejected],
        }
        written.update((key, value) for key, value in optional.items() if value)
        if message.weight != 1:
            written["weight"] = message.weight or 0
        if message.label is not None:
            written["label"] = message.label
        return written

    @classmethod
    def speaker(cls, role: str) -> str:
        return role


class ShareGptFormat(MessagesFormat):
    key, role_key, text_key = "conversations", "from", "value"

    @classmethod
    def speaker(cls, role: str) -> str:
        return {USER: "human", ASSISTANT: "gpt", TOOL: "observation"}.get(role, role)

    @classmethod
    def conversation_lines(cls, conversations: Iterable[Conversation]) -> Iterator[str]:
        return _as_array(map(cls.record, conversations))


class AlpacaFormat(MessagesFormat):
    abilities = RecordFormat.abilities
    holds_marks = False
    key = "instruction"

    @classmethod
    def conversation_lines(cls, conversations: Iterable[Conversation]) -> Iterator[str]:
        def records() -> Iterator[dict[str, Any]]:
            for conversation in conversations:
                if pairs := [(said, reply.content) for said, reply in conversation.exchanges()]:
                    extras = {"system": "\n".join(conversation.background()), "history": pairs[:-1]}
                    record = {"instruction": pairs[-1][0], "input": "", "output": pairs[-1][1]}
                    yield record | {key: value for key, value in extras.items() if value}

        return _as_array(records())


def _tool_call(call: ToolCall) -> dict[str, Any]:
    written = {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    return {"id": call.id, **written} if call.id else written


def _as_array(records: Iterable[dict[str, Any]]) -> Iterator[str]:
    yield "["
    line = ""
    for record in records:
        if line:
            yield f"{line},"
        line = json.dumps(record, ensure_ascii=False)
    yield line
    yield "]"
