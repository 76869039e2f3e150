"""Formats that hold whole conversations, and the one rule that turns a conversation into rows."""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from knover.common.errors import Findings
from knover.data.conversation import (
    MEDIA,
    REASONING,
    THOUGHT_IN_TEXT,
    TOOL_DEFINITIONS,
    Conversation,
    first_unusable,
)
from knover.data.dialogue import Dialogue, RowError
from knover.data.formats.base import DataFormat
from knover.data.message import ASSISTANT, END_OF_THOUGHT, SYSTEM, TOOL, USER, Message, other_speaker
from knover.data.parsing.values import BAD_REPLIES
from knover.data.prefix import prefix

_REMEDIES = {
    TOOL_DEFINITIONS: "use a chat template with tools, or set field_names=tools= to leave the definitions out",
    MEDIA: "only text can be learnt",
}
_THOUGHTS_LOST = "replies lose their reasoning, as there is no place for it (a chat template with thoughts has one)"


class ConversationFormat(DataFormat[Dialogue]):
    @abstractmethod
    def conversations(self) -> Iterator[tuple[int, Conversation | RowError]]:
        """Each with the line that it starts on."""

    @classmethod
    @abstractmethod
    def conversation_lines(cls, conversations: Iterable[Conversation]) -> Iterator[str]: ...

    def inspect(self, findings: Findings) -> set[str]:
        return {"src", "tgt"}

    def rows(self) -> Iterator[tuple[int, Dialogue | RowError]]:
        for line, conversation in self.conversations():
            self.conversations_read += 1
            if isinstance(conversation, RowError):
                yield line, conversation
                continue
            for version in self._versions(conversation):
                for row in self._rows_of(version):
                    yield line, row

    def _versions(self, conversation: Conversation) -> Iterable[Conversation]:
        is_written_again = self.reading.keeps_every_conversation
        if self.reading.takes_references:
            if conversation.references:
                self.remarks["rows have several references"] += 1
            if conversation.bad_replies and not is_written_again:
                self.remarks["lists of negative responses are not used"] += 1
            return [conversation]
        if conversation.references and not (conversation.learns_references or is_written_again):
            self.remarks["lists of references beside a reply are not used, except to score replies"] += 1
        return conversation.versions()

    def parse(self, row: Dialogue) -> Dialogue:
        return row

    @classmethod
    def lines(cls, rows: Iterable[Dialogue]) -> Iterator[str]:
        conversations = conversations_of(rows)
        return cls.conversation_lines(conversations if cls.holds_marks else map(_before_a_bad_reply, conversations))

    def _rows_of(self, conversation: Conversation) -> Iterator[Dialogue]:
        reading = self.reading
        takes_all = reading.reply_turns == "all" or (reading.reply_turns == "auto" and not conversation.has_roles)
        is_whole = self._cut_before_unusable(conversation)
        messages = conversation.messages
        if not reading.has_replies:
            if messages and is_whole:
                yield conversation.row(tuple(messages), None)
            return

        # In a row, the reply is always the assistant's. Where it is the other speaker's, the two change places.
        by_speaker = {ASSISTANT: messages}
        if takes_all and not any(message.role == TOOL or message.tool_calls for message in messages):
            by_speaker[USER] = [_as_other_speaker(message) for message in messages]
        has_rows = False
        for index, message in enumerate(messages):
            if index and message.role in by_speaker and self._gives_a_row(message):
                has_rows = True
                seen_by_speaker = by_speaker[message.role]
                yield conversation.row(prefix(seen_by_speaker, index), seen_by_speaker[index])

        if messages and messages[0].role == ASSISTANT and conversation.has_roles:
            self.remarks["opening turns of the assistant answer nothing, and are context only"] += 1
        has_open_end = is_whole and bool(messages) and messages[-1].role != ASSISTANT
        if has_open_end and reading.allows_open_end and (conversation.has_roles or not takes_all):
            yield conversation.row(prefix(messages, len(messages)), None)
        elif reading.keeps_every_conversation:
            if not has_rows and messages and is_whole:
                yield conversation.row(prefix(messages, len(messages)), None)
        else:
            if has_open_end and not takes_all:
                self.remarks["last turns of the user have no reply, and are left out"] += 1
            if not has_rows and is_whole:
                self.remarks["conversations have no reply to learn"] += 1

    def _cut_before_unusable(self, conversation: Conversation) -> bool:
        """Remove the first message that the model cannot take, and all that rest on it. True if there was none."""
        unusable = first_unusable(self.reading.abilities, conversation.tools, conversation.messages)
        if not unusable:
            return True
        index, what = unusable
        remedy = _REMEDIES.get(what, "use a chat template with tools")
        self.remarks.warn(
            f"conversations have {what}, which there is no place for, "
            f"so the replies from there on are not learnt or used ({remedy})"
        )
        del conversation.messages[index:]
        conversation.references = conversation.bad_replies = ()  # they stood for the last message
        return False

    def _gives_a_row(self, reply: Message) -> bool:
        """Also counts the reason why not, or what the row loses."""
        reading = self.reading
        if reply.label is False and reading.skips_bad_replies:
            self.remarks.warn(BAD_REPLIES)
            return False
        if reply.label is not False and not reply.is_learnt:
            self.remarks["replies have weight 0, and are context only"] += 1
            return False
        if reply.rejected and not (reading.keeps_every_conversation or reading.uses_rejected):
            self.remarks["rejected replies are not used"] += 1
        if (reply.reasoning and REASONING not in reading.abilities) or (
            THOUGHT_IN_TEXT not in reading.abilities and END_OF_THOUGHT in reply.content
        ):
            self.remarks.warn(_THOUGHTS_LOST)
        return True


def _as_other_speaker(message: Message) -> Message:
    if message.role == SYSTEM:
        return message
    return Message(other_speaker(message.role), *message[1:])


def _before_a_bad_reply(conversation: Conversation) -> Conversation:
    """In a format without marks, a bad reply would read back as a good one."""
    messages = takewhile(lambda message: message.label is not False, conversation.messages)
    return dataclasses.replace(conversation, messages=list(messages))


def conversations_of(rows: Iterable[Dialogue]) -> Iterator[Conversation]:
    """The conversations that the rows came from. A table's rows that carry on from each other become one."""
    run: list[Dialogue] = []
    for row in rows:
        if run and not _belongs_with(run[-1], row):
            yield run[-1].conversation or _conversation_of_table_rows(run)
            run = []
        run.append(row)
    if run:
        yield run[-1].conversation or _conversation_of_table_rows(run)


def _belongs_with(before: Dialogue, row: Dialogue) -> bool:
    if row.conversation or before.conversation:
        return row.conversation is before.conversation
    return row.carries_on(before) and row.background() == before.background()


def _conversation_of_table_rows(run: Sequence[Dialogue]) -> Conversation:
    """The first reply is the assistant's. A turn of the assistant that is no row's reply is context only."""
    last = run[-1]
    replies = {len(row.context): row.reply for row in run}
    messages = []
    for index, message in enumerate((*last.context, last.reply) if last.reply else last.context):
        role = USER if (index - len(run[0].context)) % 2 else ASSISTANT
        if reply := replies.get(index):
            messages.append(reply._replace(role=role))
        else:
            messages.append(message._replace(role=role, weight=0.0 if index and role == ASSISTANT else 1.0))
    return Conversation(messages, last.system, tuple(item for item in last.knowledge or () if item.content))
