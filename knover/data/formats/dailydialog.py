"""A dialogue on each line, whose speakers have no roles: DailyDialog's format, and turns separated by tabs."""

from collections.abc import Iterable, Iterator

from knover.common.errors import excerpt
from knover.data.conversation import Conversation
from knover.data.dialogue import RowError
from knover.data.formats.conversation import ConversationFormat
from knover.data.message import ASSISTANT, SYSTEM, USER, Message


class TurnsFormat(ConversationFormat):
    """It has to be named, since it looks like a table that has lost its header."""

    separator = "\t"
    expected = "turns separated by tabs"

    def conversations(self) -> Iterator[tuple[int, Conversation | RowError]]:
        for number, line in self.file:
            if self.separator in line and line.strip():
                conversation = Conversation(has_roles=False)
                for text in line.strip().removesuffix(self.separator).split(self.separator):
                    role = ASSISTANT if len(conversation.messages) % 2 else USER
                    conversation.add(Message(role, text.strip()), self.remarks)
                yield number, conversation
            elif line.strip():
                yield number, RowError(f"expected {self.expected}, found {excerpt(line)}.")

    @classmethod
    def conversation_lines(cls, conversations: Iterable[Conversation]) -> Iterator[str]:
        for conversation in conversations:
            yield cls.line([" ".join(turn.content.split()) for turn in conversation.messages if turn.role != SYSTEM])

    @classmethod
    def line(cls, turns: list[str]) -> str:
        return cls.separator.join(turns)


class DailyDialogFormat(TurnsFormat):
    separator = "__eou__"
    expected = "turns that end in __eou__"

    @classmethod
    def recognises(cls, start: str) -> bool:
        first_line = start.partition("\n")[0]
        return cls.separator in first_line and not first_line.startswith(('{"', "[{"))

    @classmethod
    def line(cls, turns: list[str]) -> str:
        return " ".join(f"{turn} {cls.separator}" for turn in turns)
