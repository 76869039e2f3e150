"""DailyDialog's format: a dialogue on each line, with __eou__ after each turn."""

from collections.abc import Iterable, Iterator

from knover.common.errors import excerpt
from knover.data.dialogue import RowError
from knover.data.formats.conversation import Conversation, ConversationFormat

_END_OF_TURN = "__eou__"


class DailyDialogFormat(ConversationFormat):
    has_roles = False

    @classmethod
    def recognises(cls, start: str) -> bool:
        first_line = start.partition("\n")[0]
        return _END_OF_TURN in first_line and not first_line.startswith(('{"', "[{"))

    def conversations(self) -> Iterator[tuple[int, Conversation | RowError]]:
        for number, line in self.file:
            if _END_OF_TURN in line:
                conversation = Conversation()
                for text in line.strip().removesuffix(_END_OF_TURN).split(_END_OF_TURN):
                    self.say(conversation, text, is_assistant=len(conversation.speeches) % 2 == 1)
                yield number, conversation
            elif line.strip():
                yield number, RowError(f"expected turns that end in {_END_OF_TURN}, found {excerpt(line)}.")

    @classmethod
    def conversation_lines(cls, conversations: Iterable[Conversation]) -> Iterator[str]:
        for conversation in conversations:
            yield " ".join(word for turn, _ in conversation.speeches for word in (*turn.text.split(), _END_OF_TURN))
