"""A record of any usual shape as a Conversation. names.py has the spellings of the fields that are named here."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from knover.common.errors import some_of
from knover.data.conversation import Conversation
from knover.data.dialogue import RowError, knowledge_items, split_turns
from knover.data.message import ASSISTANT, SYSTEM, USER, Message, alternating, messages_of_texts, trim
from knover.data.parsing.messages import MessageParser, transcript_messages
from knover.data.parsing.names import Names, is_blank, normal_form
from knover.data.parsing.reply_lists import take_reply_lists
from knover.data.parsing.shapes import PROMPT_FIELDS, suggest_field_names
from knover.data.parsing.trees import best_path
from knover.data.parsing.values import (
    as_json,
    decoded_if_list,
    decoded_list,
    decoded_messages,
    is_flag,
    knowledge_of,
    marked,
    shown,
    take_marks,
    text_of,
    tools_of,
)
from knover.data.remarks import Remarks

_MAY_HOLD_TURNS = re.compile(r"\s*([\[{#]|\w+:)")  # JSON or a transcript
_MEDIA_MARKER = re.compile("<(image|video|audio)>")


class RecordParser:
    def __init__(self, names: Names, remarks: Remarks, needs_reply: bool = True, has_replies: bool = True) -> None:
        """Without `has_replies`, as for a classifier, a record may be a single text."""
        self.messages = MessageParser(names, remarks)
        self._names = names
        self._remarks = remarks
        self._needs_reply = needs_reply and has_replies
        self._has_replies = has_replies
        self._is_tree = lru_cache(lambda keys: {"replies", "content"} <= names.record.keys_of(keys).keys())

    def parse(self, record: Any) -> Conversation:
        """Raises RowError."""
        conversation = Conversation()
        self._remarks.records += 1
        if isinstance(record, list):
            messages, conversation.has_roles = self.messages.parse(record)
        elif isinstance(record, dict) and self._is_tree(tuple(record)):
            messages, conversation.has_roles = self.messages.parse(best_path(record, self._names, self._remarks))
        elif isinstance(record, dict):
            found = self._names.record.read(record, self._remarks)
            if self._has_replies:
                take_reply_lists(found, conversation, self._names)
            messages = self._turns(found, conversation, record)
            if found:
                messages = self._with_other_fields(messages, found, conversation)
                self._names.record.count_unused(record, found, self._remarks)
            if self._names.task_columns:
                conversation.fields = task_fields(record, self._names)
        elif isinstance(record, str) and (transcript := transcript_messages(record)):
            messages = transcript
        else:
            raise RowError(f"expected a record, which is an object or a list of turns, found {shown(record)}.")
        for message in messages:
            conversation.add(message, self._remarks)
        return conversation

    def _turns(self, found: dict[str, Any], conversation: Conversation, record: Mapping[str, Any]) -> list[Message]:
        """Take the fields that hold turns out of `found`."""
        if is_flag(found.get("chosen")) and found.keys() & {"tgt", "messages"}:  # a mark on the reply, and not a reply
            found["label"] = found.pop("chosen")
        if not is_blank(found.get("chosen")) or ("chosen" in found and not found.keys() & {"tgt", "messages"}):
            return self._preference(found, conversation)
        if _are_columns(found):
            raise RowError(
                "expected one prompt and its reply, found a list for each column. "
                'Save a record for each row, as pandas does with orient="records".'
            )
        if isinstance(found.get("prompt"), dict) and "tgt" not in found:  # the root of a tree
            root = found.pop("prompt")
            messages, conversation.has_roles = self.messages.parse(best_path(root, self._names, self._remarks))
            return messages
        if (listed := self._listed(found, conversation)) is not None:
            messages = listed
            if "tgt" in found and not conversation.has_roles:
                conversation.has_roles = True
                return _as_context(alternating(messages)) + self._reply(found)
            if "tgt" in found and messages and messages[-1].role != ASSISTANT:
                return messages + self._reply(found)
            return messages
        messages = self._prompt(found)
        if not messages or ("tgt" not in found and self._needs_reply):
            raise RowError(self._what_is_missing(record, has_prompt=bool(messages)))
        return messages + self._reply(found)

    def _listed(self, found: dict[str, Any], conversation: Conversation) -> list[Message] | None:
        """The record's list of messages or its transcript, if it has either."""
        for name in ("messages", "content"):
            if name not in found or found[name] == "" or (name == "content" and "tgt" in found):
                continue
            value = decoded_list(found[name], f'"{name}"') if name == "messages" else found[name]
            if isinstance(value, dict) and value and all(isinstance(column, list) for column in value.values()):
                value = [dict(zip(value, cells, strict=False)) for cells in zip(*value.values(), strict=False)]
            if isinstance(value, list):
                messages, conversation.has_roles = self.messages.parse(value)
            elif isinstance(value, str) and (transcript := transcript_messages(value)):
                messages = transcript
            elif isinstance(value, str) and "__eou__" in value:
                turns = value.strip().removesuffix("__eou__").split("__eou__")
                messages, conversation.has_roles = self.messages.parse(turns)
            elif isinstance(value, str) and not self._has_replies:
                messages = [Message(USER, value)]
            elif name == "messages" and not found.keys() & {"src", "prompt", "input"}:
                raise RowError(f'expected "messages" to be a list, found {shown(value)}.')
            else:
                continue
            del found[name]
            if messages and found.get("prompt") in [message.content for message in messages[:2]]:
                del found["prompt"]  # only a copy
            return messages
        return None

    def _prompt(self, found: dict[str, Any]) -> list[Message]:
        """The turns before the reply, in a flat record."""
        messages = self._history(found.pop("history")) if not is_blank(found.get("history")) else []
        if "src" in found and isinstance(found["src"], str):
            messages += _as_context(messages_of_texts(split_turns(found.pop("src"))))
            if not found.keys() & {"prompt", "input"}:
                return messages
        names: list[str] = [name for name in ("src", "prompt", "input", "context") if name in found]
        if not names and not self._has_replies and "content" in found:
            names = ["content"]
        texts = []
        for name in names:
            value = found.pop(name)
            if isinstance(value, str) and not _MAY_HOLD_TURNS.match(value):
                texts.append(trim(value))
                continue
            value = decoded_messages(value, f'"{name}"')
            if isinstance(value, dict) and "messages" in value:  # OpenAI's preference files
                found.update(self._names.record.read(value, self._remarks))
                value = found.pop("messages")
            if isinstance(value, list) and name == "context" and len(names) > 1 and not self._are_messages(value):
                texts.append("\n".join(knowledge_of(value)))
            elif isinstance(value, list):
                turns_given, has_roles = self.messages.parse(value)
                messages += _as_context(turns_given if has_roles else list(alternating(turns_given)))
            elif transcript := transcript_messages(text := text_of(value, f'"{name}"')):
                messages += _as_context(transcript if transcript[-1].content.strip() else transcript[:-1])
            else:
                texts.append(trim(text))
        if any(texts) or (texts and not messages):
            messages.append(Message(USER, "\n\n".join(filter(None, texts))))
        return messages

    def _are_messages(self, items: list[Any]) -> bool:
        return any(isinstance(item, dict) and "role" in item for item in items[:1])

    def _history(self, value: Any) -> list[Message]:
        value = decoded_list(value, '"history"')
        if not isinstance(value, list):
            raise RowError(f'expected "history" to be a list of [user, assistant] pairs, found {shown(value)}.')
        messages, has_roles = self.messages.parse(value)
        return messages if has_roles else list(alternating(messages, last_role=ASSISTANT))

    def _reply(self, found: dict[str, Any]) -> list[Message]:
        return self.messages.replies(decoded_messages(found.pop("tgt"), "the reply")) if "tgt" in found else []

    def _preference(self, found: dict[str, Any], conversation: Conversation) -> list[Message]:
        """The chosen version of the conversation. Where the two part, its message carries the rejected one."""
        chosen, rejected = (self._version(found.pop(name, None), name) for name in ("chosen", "rejected"))
        if not chosen:
            raise RowError('expected a reply in "chosen", found none.')
        if chosen[0].role == ASSISTANT and (found.keys() & {"messages", *PROMPT_FIELDS}):
            context = self._listed(found, conversation) or self._prompt(found)
            if not conversation.has_roles:
                context, conversation.has_roles = list(alternating(context)), True
            if context and context[-1].role == ASSISTANT:  # the list ends with one of the two replies
                context.pop()
            chosen, rejected = context + chosen, context + rejected
        else:  # each version is a whole conversation, of which any prompt is a copy
            for name in ("messages", "prompt"):
                found.pop(name, None)
        shared = 0
        while shared < min(len(chosen) - 1, len(rejected)) and chosen[shared] == rejected[shared]:
            shared += 1
        worse = tuple(message._replace(content=trim(message.content)) for message in rejected[shared:])
        chosen[shared] = chosen[shared]._replace(rejected=worse)
        return chosen

    def _version(self, value: Any, name: str) -> list[Message]:
        if is_blank(value):
            return []
        value = decoded_messages(value, f'"{name}"')
        if isinstance(value, str) and (transcript := transcript_messages(value)):
            return transcript
        if isinstance(value, list) and len(value) > 1:
            return self.messages.parse(value)[0]
        return self.messages.replies(value)

    def _with_other_fields(
        self, messages: list[Message], found: dict[str, Any], conversation: Conversation
    ) -> list[Message]:
        """Take the fields that are about the whole record out of `found`, and apply them."""
        if not is_blank(system := found.pop("system", None)):
            text = "\n".join(knowledge_of(system)) if isinstance(system, list) else text_of(system, '"system"')
            if not messages or messages[0] != Message(SYSTEM, text):
                conversation.system = trim(text)
        facts = knowledge_of(decoded_if_list(found.pop("knowledge", "")))
        conversation.knowledge = knowledge_items(facts + knowledge_of(found.pop("context", "")))
        conversation.tools = tools_of(found.pop("tools", None))
        if messages and not is_blank(decoded_if_list(found.pop("media", None))):
            shown_at = next((index for index, item in enumerate(messages) if _MEDIA_MARKER.search(item.content)), 0)
            messages[shown_at] = messages[shown_at]._replace(has_media=True)

        replies = [index for index, item in enumerate(messages) if item.role == ASSISTANT or not conversation.has_roles]
        if not replies or not self._has_replies:
            return messages
        last = replies[-1]
        if isinstance(found.get("reasoning"), str):
            messages[last] = messages[last]._replace(reasoning=found.pop("reasoning").strip())
        weight, label = take_marks(found, self._remarks)
        rejected = found.pop("rejected", None)
        if not is_blank(rejected):  # ms-swift's form: the last reply is the chosen one
            worse = self._version(rejected, "rejected")
            messages[last] = messages[last]._replace(rejected=tuple(worse[last:] or worse[-1:]))
        if weight != 1 or label is not None:
            # A label is about the last reply. But where that is bad, nothing says that the earlier ones are good.
            for index in replies:
                messages[index] = marked(messages[index], weight, label if index == last else None)
        return messages

    def _what_is_missing(self, record: Mapping[str, Any], has_prompt: bool) -> str:
        keys = [str(key) for key in record]
        for ours, key in self._names.record.keys_of(record).items():
            if ours in ("messages", "tgt", *PROMPT_FIELDS) and is_blank(record[key]) and (ours == "tgt") == has_prompt:
                return f'expected text in "{key}", found it empty.'
        if not self._has_replies:
            expected = 'an object with "text" or "messages"'
        elif not has_prompt:
            expected = 'an object with "messages", or a prompt and its reply'
        elif "instruction" in map(normal_form, keys):
            expected = '"output", the reply'
        else:
            expected = 'a reply, such as "response", "answer" or "completion"'
        found = f"the keys {some_of((key[:40] for key in keys), limit=12)}" if keys else "an empty object"
        return f"expected {expected}, found {found}.{suggest_field_names(record, self._names, self._needs_reply)}"


def task_fields(record: Mapping[str, Any], names: Names) -> dict[str, str]:
    """The raw text of the columns that the task wants."""
    fields = {}
    for key, value in record.items():
        if (ours := names.task_columns.get(normal_form(key))) and value is not None:
            fields[ours] = value if isinstance(value, str) else as_json(value)
    return fields


def _are_columns(found: Mapping[str, Any]) -> bool:
    """Whether a record is a whole table: as many prompts as replies, in lists or keyed by their row numbers."""
    prompts, replies = found.get("prompt", found.get("src", found.get("input"))), found.get("tgt")
    if isinstance(replies, dict):
        return isinstance(prompts, dict) and all(str(key).isdecimal() for key in replies)
    if not (isinstance(replies, list) and isinstance(prompts, list)):
        return False
    return len(prompts) == len(replies) > 1 and isinstance(replies[0], str)


def _as_context(messages: Iterable[Message]) -> list[Message]:
    """The assistant's turns inside a prompt are not learnt."""
    return [message._replace(weight=0.0) if message.role == ASSISTANT else message for message in messages]
