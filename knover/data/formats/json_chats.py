"""OpenAI's messages, ShareGPT and Alpaca."""

import json
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from knover.common.errors import excerpt
from knover.data.dialogue import RowError
from knover.data.formats.conversation import Conversation, ConversationFormat
from knover.data.records import read_records

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "bard", "bing"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool results"),
    **dict.fromkeys(("function_call", "tool_call"), "tool calls"),
}
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_NOT_TEXT = re.compile("image|audio|video|file|document|tool|reasoning|thinking|refusal")
_RECORD_KEYS = ("id", "system", "tools", "functions")
_MESSAGE_KEYS = ("role", "from", "content", "value", "weight", "loss_weight", "train", "tool_calls", "function_call")
_TELLING_KEY = re.compile(r'"(messages|conversations|instruction)"\s*:')


def _found(value: Any) -> str:
    return excerpt(json.dumps(value))


def _text(value: Any, what: str) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str):
        raise RowError(f"expected {what} to be text, found {_found(value)}.")
    if _HALF_A_CHARACTER.search(value):
        raise RowError(f"expected {what} to be text, found half of a surrogate pair in {_found(value)}.")
    return value


class JsonFormat(ConversationFormat):
    key: str
    """What every record has."""
    further_keys: tuple[str, ...] = ()

    @classmethod
    def recognises(cls, start: str) -> bool:
        found = _TELLING_KEY.search(start)
        return start.startswith(("{", "[")) and (found[1] if found else "messages") == cls.key

    def _is_record(self, value: Any) -> bool:
        return isinstance(value, dict) and self.key in value

    def conversations(self) -> Iterator[tuple[int, Conversation | RowError]]:
        for line, record in read_records(self.file, self._is_record, self.remarks):
            try:
                if isinstance(record, RowError):
                    raise record
                if not isinstance(record, dict) or self.key not in record:
                    found = f"the keys {excerpt(', '.join(record))}" if isinstance(record, dict) else _found(record)
                    raise RowError(f'expected an object with "{self.key}", found {found}.')
                conversation = Conversation(system=_text(record.get("system") or "", '"system"').strip())
                self.remarks["tool definitions are left out"] += bool(record.get("tools") or record.get("functions"))
                self.count_unused(record, self.key, *self.further_keys, *_RECORD_KEYS)
                self.fill(conversation, record)
                yield line, conversation
            except RowError as error:
                yield line, error

    @abstractmethod
    def fill(self, conversation: Conversation, record: dict[str, Any]) -> None: ...


class MessagesFormat(JsonFormat):
    key, role_key, text_key, speakers = "messages", "role", "content", ("user", "assistant")

    def fill(self, conversation: Conversation, record: dict[str, Any]) -> None:
        if not isinstance(record[self.key], list):
            raise RowError(f'expected "{self.key}" to be a list, found {_found(record[self.key])}.')
        for message in record[self.key]:
            name = message.get("role", message.get("from")) if isinstance(message, dict) else None
            role = _ROLES.get(str(name).strip().lower())
            if not role:
                raise RowError(
                    f'expected a "{self.role_key}" of system, {", ".join(self.speakers)} or tool, '
                    f"found {_found(message)}."
                )
            if role.startswith("tool"):
                self.remarks[f"{role} are left out"] += 1
            else:
                self._add(conversation, role, message)

    def _add(self, conversation: Conversation, role: str, message: dict[str, Any]) -> None:
        self.count_unused(message, *_MESSAGE_KEYS)
        calls = message.get("tool_calls") or message.get("function_call")
        self.remarks["tool calls are left out"] += len(calls) if isinstance(calls, list) else bool(calls)
        content = message.get("content", message.get("value"))
        if not content and calls:
            return
        text = "\n".join(self._parts(content)) if isinstance(content, list) else _text(content, f'"{self.text_key}"')
        if role == "system" and conversation.speeches:
            self.remarks["system turns after the first turn are left out"] += 1
        elif role == "system":
            conversation.system = f"{conversation.system}\n{text}".strip()
        else:
            weight = (
                message.get("weight", message.get("loss_weight", message.get("train", 1))) if role == "assistant" else 1
            )
            self.remarks["replies have weight 0, and are not learnt"] += weight == 0
            self.remarks["replies have a weight other than 0 or 1, which counts as 1"] += weight not in (0, 1, None)
            self.say(conversation, text, role == "assistant", is_learnt=weight != 0)

    def _parts(self, content: list[Any]) -> Iterator[str]:
        for part in content:
            kind = str(part.get("type", "text")).strip().lower() if isinstance(part, dict) else None
            if kind is None:
                yield _text(part, "a part of the content")
            elif kind in ("text", "input_text", "output_text"):
                yield _text(part.get("text", part.get("value")), "a text part")
            elif _NOT_TEXT.search(kind):
                self.remarks["parts that are not text, such as images, are left out"] += 1
            else:
                raise RowError(
                    f'expected a part whose "type" is text, or a medium such as image, found {_found(part)}.'
                )

    @classmethod
    def conversation_lines(cls, conversations: Iterable[Conversation]) -> Iterator[str]:
        return (json.dumps(cls.record(conversation), ensure_ascii=False) for conversation in conversations)

    @classmethod
    def record(cls, conversation: Conversation) -> dict[str, Any]:
        system = "\n".join(filter(None, (conversation.system, *(item.text for item in conversation.persona))))
        messages: list[dict[str, Any]] = [{cls.role_key: "system", cls.text_key: system}] if system else []
        for turn, is_assistant in conversation.speeches:
            messages.append(
                {cls.role_key: cls.speakers[is_assistant], cls.text_key: turn.text}
                | ({} if turn.is_learnt else {"weight": 0})
            )
        return {cls.key: messages}


class ShareGptFormat(MessagesFormat):
    key, role_key, text_key, speakers = "conversations", "from", "value", ("human", "gpt")

    @classmethod
    def conversation_lines(cls, conversations: Iterable[Conversation]) -> Iterator[str]:
        return _as_array(map(cls.record, conversations))


class AlpacaFormat(JsonFormat):
    key, further_keys = "instruction", ("input", "output", "history")

    def fill(self, conversation: Conversation, record: dict[str, Any]) -> None:
        history = record.get("history") or []
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise RowError(f'expected "history" to be a list of [user, assistant] pairs, found {_found(history)}.')
        for pair in history:
            for is_assistant, text in enumerate(pair):
                self.say(conversation, _text(text, '"history"'), bool(is_assistant))
        parts = (_text(record["instruction"], '"instruction"'), _text(record.get("input") or "", '"input"'))
        self.say(conversation, "\n\n".join(filter(None, map(str.strip, parts))), is_assistant=False)
        if "output" in record or not self.reading.allows_open_end:
            self.say(conversation, _text(record.get("output"), '"output"'), is_assistant=True)

    @classmethod
    def conversation_lines(cls, conversations: Iterable[Conversation]) -> Iterator[str]:
        def records() -> Iterator[dict[str, Any]]:
            for conversation in conversations:
                if pairs := [(said, turn.text) for said, turn in conversation.exchanges()]:
                    extras = {"system": "\n".join(conversation.background()), "history": pairs[:-1]}
                    record = {"instruction": pairs[-1][0], "input": "", "output": pairs[-1][1]}
                    yield record | {key: value for key, value in extras.items() if value}

        return _as_array(records())


def _as_array(records: Iterable[dict[str, Any]]) -> Iterator[str]:
    yield "["
    yield ",\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    yield "]"
