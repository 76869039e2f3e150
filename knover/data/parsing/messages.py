"""Lists of messages, in any of the shapes that files and requests have them, as Messages."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from knover.common.errors import excerpt, some_of
from knover.data.dialogue import RowError
from knover.data.message import ASSISTANT, SYSTEM, TOOL, USER, Message, ToolCall
from knover.data.parsing.names import TOOL_CALL, Names, is_blank
from knover.data.parsing.values import (
    as_json,
    knowledge_of,
    shown,
    take_marks,
    text_of,
    tool_calls_of,
)
from knover.data.remarks import Remarks

_MEDIA_PART = re.compile("image|audio|video|file|document")
# "Human:" and its kin at the start of a line, or as Guanaco's "### Human:" anywhere.
_SPEAKER_IN_TRANSCRIPT = r"(?:(?:\A\s*|{gap})(?:### ?)?|### ?)(System|Human|User|Assistant): ?"
_AFTER_BLANK_LINE = re.compile(_SPEAKER_IN_TRANSCRIPT.format(gap=r"\n\n"), re.I)
_AFTER_LINE_BREAK = re.compile(_SPEAKER_IN_TRANSCRIPT.format(gap=r"\n"), re.I)
_ROLES_IN_PAIRS = ("system", "human", "user", "ai", "assistant")  # LangChain writes ["human", "Hi"]
_ROLES_IN_TRANSCRIPT = {"system": SYSTEM, "human": USER, "user": USER, "assistant": ASSISTANT}


def transcript_messages(text: str) -> list[Message] | None:
    """The turns of a text such as "Human: ... Assistant: ...", or None if the text is not one."""
    if not _AFTER_BLANK_LINE.match(text):
        return None
    # Where blank lines divide the turns, a speaker's name after a single line break is part of the text.
    for pattern in (_AFTER_BLANK_LINE, _AFTER_LINE_BREAK):
        parts = pattern.split(text)[1:]
        roles = [_ROLES_IN_TRANSCRIPT[speaker.lower()] for speaker in parts[::2]]
        if ASSISTANT in roles:
            return list(map(Message, roles, parts[1::2]))
    return None


class MessageParser:
    def __init__(self, names: Names, remarks: Remarks) -> None:
        self._names = names
        self._remarks = remarks

    def parse(self, items: Sequence[Any]) -> tuple[list[Message], bool]:
        """The messages, and whether the data gives their roles. Raises RowError.

        An item is a message object, a text, a [user, assistant] pair, or such a pair as an object.
        """
        messages: list[Message] = []
        for number, item in enumerate(items):
            try:
                messages += self._messages_of(item)
            except RowError as error:
                raise RowError(f"message {number}: {error}") from None
        return self._with_roles(messages, items)

    def _messages_of(self, item: Any) -> Sequence[Message]:
        """Until `_with_roles` has run, a message's role is the data's own name for its speaker, or ""."""
        if isinstance(item, dict | Mapping):  # the test for a dict is much faster
            known, unknown = self._names.message.match(tuple(item))
            if len(known) == 2 and not unknown and known[0][1] == "role" and known[1][1] == "content":
                speaker, content = item[known[0][0]], item[known[1][0]]
                if isinstance(speaker, str) and isinstance(content, str) and self._names.role(speaker) != TOOL_CALL:
                    return [Message(speaker, content)]
            if any(ours in ("role", "content") for _, ours in known):
                return self._message(item)
            return self._pair(item)
        if isinstance(item, list) and len(item) == 2:
            texts = [text_of("" if text is None else text, "each half of a pair") for text in item]
            if texts[0] in _ROLES_IN_PAIRS:
                return [Message(texts[0], texts[1])]
            return [Message(USER, texts[0]), Message(ASSISTANT, texts[1])]
        return [Message("", text_of(item, "a turn"))]

    def _pair(self, item: Mapping[str, Any]) -> list[Message]:
        """An exchange such as {"human": ..., "assistant": ...} or {"input": ..., "output": ...}."""
        found = self._names.record.read(item, self._remarks)
        asked = [text_of(found.pop(name), f'"{name}"') for name in ("src", "prompt", "input") if name in found]
        if not asked and "tgt" not in found:
            keys = some_of(str(key)[:40] for key in item)
            hint = _suggest_names(item)
            raise RowError(f'expected a message with a "role" and a "content", found the keys {keys}.{hint}')
        messages = [Message(SYSTEM, text_of(found.pop("system"), '"system"'))] if found.get("system") else []
        messages.append(Message(USER, "\n\n".join(filter(None, asked)), has_media=bool(found.pop("media", None))))
        if "tgt" in found:
            messages.append(self._as_reply(Message(ASSISTANT, text_of(found.pop("tgt"), "the reply")), found))
        self._names.record.count_unused(item, found, self._remarks)
        return messages

    def _message(self, item: Mapping[str, Any]) -> list[Message]:
        found = self._names.message.read(item, self._remarks)
        speaker = found.pop("role", "")
        if isinstance(speaker, Mapping):  # as in ChatGPT's exports
            speaker = speaker.get("role", "")
        speaker = str(speaker).strip()
        role, content = self._names.role(speaker), found.pop("content", None)
        message = Message(speaker, "", has_media=not is_blank(found.pop("media", None)))
        results: list[Message] = []
        if role == TOOL_CALL:
            message = message._replace(role=ASSISTANT, tool_calls=tool_calls_of(content))
        elif role == TOOL and not isinstance(content, str) and not _is_parts(content):
            message = message._replace(content="" if content is None else as_json(content))
        elif isinstance(content, list):
            message, results = self._with_parts(message, content)
        elif content is not None or not (found.get("tool_calls") or found.get("reasoning") or message.has_media):
            if role is None and speaker and content is None:
                return [message]  # the unknown role is the better thing to report
            message = message._replace(content=text_of(content, '"content"'))

        if role == TOOL:
            call_id, name = (str(found.pop(key, "")) for key in ("tool_call_id", "name"))
            message = message._replace(tool_call_id=call_id, name=name)
        if role in (USER, SYSTEM, TOOL):
            message = message._replace(knowledge=knowledge_of(found.pop("knowledge", "")))
            if isinstance(found.get("rejected"), list):
                message = message._replace(rejected=tuple(self.replies(found.pop("rejected"))))
            for mark in ("weight", "masked", "label"):  # many files mark every message, though only replies are learnt
                found.pop(mark, None)
        else:
            message = self._as_reply(message, found)
        self._names.message.count_unused(item, found, self._remarks)
        return results if results and not message.content and not message.has_media else [*results, message]

    def _as_reply(self, message: Message, found: dict[str, Any]) -> Message:
        """Move the fields that only a reply has from `found` into the message."""
        weight, label = take_marks(found, self._remarks)
        rejected = found.pop("rejected", None)
        return message._replace(
            weight=weight,
            label=label,
            rejected=tuple(self.replies(rejected)) if rejected else (),
            reasoning=text_of(found.pop("reasoning", None) or message.reasoning, '"reasoning"').strip(),
            tool_calls=message.tool_calls + tool_calls_of(found.pop("tool_calls", None)),
            knowledge=knowledge_of(found.pop("knowledge", "")),
        )

    def replies(self, value: Any) -> list[Message]:
        """A field that holds the assistant's side: a text, a message, or a list of messages."""
        if isinstance(value, str) or not isinstance(value, list | Mapping):
            return [Message(ASSISTANT, text_of(value, "the reply"))]
        messages, has_roles = self.parse(value if isinstance(value, list) else [value])
        if has_roles:
            return messages
        if len(messages) > 1:
            self._remarks["further replies to the same prompt are left out"] += len(messages) - 1
        return [message._replace(role=ASSISTANT) for message in messages[:1]]

    def _with_parts(self, message: Message, parts: list[Any]) -> tuple[Message, list[Message]]:
        """Fill a message from a list of typed parts. Anthropic's tool results, which are parts, are returned."""
        texts, thoughts, results = [], [], []
        calls: tuple[ToolCall, ...] = ()
        has_media = message.has_media
        for kind, part in _typed(parts):
            if kind in ("text", "input_text", "output_text", "refusal"):
                texts.append(text_of(_first_of(part, "text", "value", "content", "refusal"), "a text part"))
            elif kind in ("thinking", "reasoning"):
                thoughts.append(text_of(_first_of(part, kind, "text", "value", "content"), "a thought"))
            elif kind in ("tool_use", "tool_call", "function_call"):
                calls += tool_calls_of(part if "name" in part else _first_of(part, kind, "value", "function"))
            elif kind == "tool_result":
                result = {"role": TOOL, "content": part.get("content"), "tool_call_id": part.get("tool_use_id")}
                results += MessageParser(Names(), self._remarks)._message(result)
            elif _MEDIA_PART.search(kind):
                has_media = True
            else:
                raise RowError(f'expected a part whose "type" is text, or a medium such as image, found {shown(part)}.')
        filled = message._replace(
            content="\n".join(texts), reasoning="\n".join(thoughts), tool_calls=calls, has_media=has_media
        )
        return filled, results

    def _with_roles(self, messages: list[Message], items: Sequence[Any]) -> tuple[list[Message], bool]:
        """Turn the speakers' names into roles. Speakers with no known name take turns, and the first is the user."""
        roles = {speaker: self._names.role(speaker) for speaker in {message.role for message in messages}}
        if None not in roles.values():
            if ASSISTANT not in roles.values() and USER in roles.values() and not _claims_roles(items):
                # In task-oriented corpora, the speakers are the "user" and the "system".
                roles = {speaker: ASSISTANT if role == SYSTEM else role for speaker, role in roles.items()}
            if all(speaker == role for speaker, role in roles.items()):
                return messages, True
            return [Message(str(roles[message[0]]), *message[1:]) for message in messages], True

        unknown = [speaker for speaker in dict.fromkeys(message.role for message in messages) if not roles[speaker]]
        if _claims_roles(items) or {USER, ASSISTANT, TOOL} & set(roles.values()):
            raise RowError(_unknown_speakers(unknown, set(roles.values())))
        if len(unknown) > 2:
            self._remarks.warn("conversations have more than two speakers, who are read as two that take turns")
        role, last_speaker, resolved = ASSISTANT, None, []
        for message in messages:
            if roles[message.role] == SYSTEM:
                resolved.append(message._replace(role=SYSTEM))
                continue
            if not message.role or message.role != last_speaker:
                role = USER if role == ASSISTANT else ASSISTANT
            last_speaker = message.role
            resolved.append(message._replace(role=role))
        return resolved, False


def _suggest_names(item: Mapping[str, Any]) -> str:
    """A sentence with the field_names that would fit a message. Who speaks usually comes before what is said."""
    keys = [str(key)[:40] for key, value in item.items() if isinstance(value, str)]
    if not keys:
        return ""
    mapping = f"role={keys[0]},content={keys[-1]}" if len(keys) > 1 else f"content={keys[0]}"
    return f' Say which is which, for instance with field_names="{mapping}".'


def _claims_roles(items: Sequence[Any]) -> bool:
    """Under "role" or "from", a name must be a role. Under "speaker" and its kin it may be anybody's."""
    return any(isinstance(item, Mapping) and ("role" in item or "from" in item) for item in items)


def _unknown_speakers(unknown: list[str], known_roles: set[str | None]) -> str:
    if not unknown[0]:
        return 'expected a "role" in every message, found one without.'
    free_roles = [role for role in (USER, ASSISTANT) if role not in known_roles] or [USER]
    mapping = ",".join(f"{role}={speaker[:30]}" for role, speaker in zip(free_roles, unknown, strict=False))
    return (
        f'expected a "role" of system, user, assistant or tool, found {excerpt(unknown[0])}. '
        f'In a data file, say who that is, as in role_names="{mapping}".'
    )


def _is_parts(content: Any) -> bool:
    """Whether a tool's result is a list of typed parts, and not data that happens to be a list."""
    if not isinstance(content, list) or not content:
        return False
    return all(isinstance(part, Mapping) and part.get("type") in ("text", "image", "image_url") for part in content)


def _typed(parts: list[Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for part in parts:
        if isinstance(part, Mapping):
            yield str(part.get("type") or "text").strip().lower(), part
        else:
            yield "text", {"text": part}


def _first_of(part: Mapping[str, Any], *keys: str) -> Any:
    return next((part[key] for key in keys if part.get(key) is not None), None)
