"""Files of records, whatever holds them: JSON, or a table whose columns are not Knover's."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from knover.common.errors import Findings, excerpt
from knover.data.conversation import Conversation
from knover.data.dialogue import ROLE_MARK, RowError, split_role
from knover.data.feedback import is_feedback
from knover.data.formats.base import Reading
from knover.data.formats.conversation import ConversationFormat
from knover.data.parsing.grouping import grouped
from knover.data.parsing.records import RecordParser, task_fields
from knover.data.parsing.shapes import is_record
from knover.data.records import read_records
from knover.data.remarks import Remarks

_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_RECORDS_INSPECTED = 20


class RecordFormat(ConversationFormat):
    @classmethod
    def is_record(cls, value: Any, reading: Reading) -> bool:
        """Whether a value is one dialogue or one row of a dialogue, rather than something that holds many."""
        return is_record(value, reading.names, reading.has_replies)

    def records(self) -> Iterator[tuple[int, Any]]:
        """Each value with its line. A bad one is its RowError."""
        records = read_records(self.file, self._is_record, self.remarks)
        for line, record in records:
            if is_feedback(record):  # from here on, what a line means may depend on later ones
                from knover.data.feedback.reading import FeedbackIndex  # it imports pydantic, which is slow to load

                whole_file = read_records(self.file.sibling(self.file.path), self._is_record, Remarks())
                index = FeedbackIndex(self.file.path, whole_file)
                yield from index.conversations(chain([(line, record)], records), self.remarks)
                return
            yield line, record

    def _is_record(self, value: Any) -> bool:
        return is_feedback(value) or self.is_record(value, self.reading)

    def inspect(self, findings: Findings) -> set[str]:
        columns = {"src", "tgt"}
        if self.reading.task_columns:
            for _, record in islice(self.records(), _RECORDS_INSPECTED):
                if isinstance(record, dict):
                    columns.update(task_fields(record, self.reading.names))
        return columns

    def conversations(self) -> Iterator[tuple[int, Conversation | RowError]]:
        reading = self.reading
        parser = RecordParser(reading.names, self.remarks, not reading.allows_open_end, reading.has_replies)
        records = grouped(self.records, reading.names, self.remarks) if reading.has_replies else self.records()
        for line, record in records:
            try:
                if isinstance(record, RowError):
                    raise record
                conversation = parser.parse(record)
                _check_characters(conversation)
                if reading.use_role:
                    _read_role_marks(conversation)
            except RowError as error:
                yield line, error
            else:
                yield line, conversation


def _read_role_marks(conversation: Conversation) -> None:
    for index, message in enumerate(conversation.messages):
        if ROLE_MARK in message.content:
            text, role_id = split_role(message.content)
            conversation.messages[index] = message._replace(content=text.strip(), role_id=role_id)


def _check_characters(conversation: Conversation) -> None:
    """JSON can spell half of a surrogate pair, which no tokenizer takes and no file can hold."""
    texts = [conversation.system, conversation.tools, *conversation.fields.values()]
    texts += (*conversation.references, *conversation.bad_replies)
    messages = [*conversation.knowledge, *conversation.messages]
    for message in messages:
        texts += (message.content, message.reasoning, message.name, message.tool_call_id, *message.knowledge)
        messages += message.rejected
        for call in message.tool_calls:
            texts += call
    text = "".join(texts)
    if not text.isascii() and (found := _HALF_A_CHARACTER.search(text)):
        nearby = text[max(found.start() - 30, 0) : found.end()]
        raise RowError(f"expected text, found half of a surrogate pair in {excerpt(nearby)}.")
