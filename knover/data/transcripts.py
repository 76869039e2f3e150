"""Chats as lines of a messages file, which trains directly."""

from collections.abc import Sequence

from knover.data.dialogue import Turn
from knover.data.formats.conversation import Conversation, Speech
from knover.data.formats.json_chats import MessagesFormat
from knover.data.live import persona_items


def messages_line(turns: Sequence[str], assistant_is_last: bool, system: str, persona: str) -> str:
    speeches = [Speech(Turn(text), (len(turns) - index) % 2 == assistant_is_last) for index, text in enumerate(turns)]
    (line,) = MessagesFormat.conversation_lines([Conversation(speeches, system, persona_items(persona) or ())])
    return line
