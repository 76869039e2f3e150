"""Chats as lines of a messages file, which trains directly."""

from collections.abc import Sequence

from knover.data.conversation import Conversation
from knover.data.formats.json_chats import MessagesFormat
from knover.data.live import persona_items
from knover.data.message import ASSISTANT, USER, messages_of_texts


def messages_line(turns: Sequence[str], assistant_is_last: bool, system: str, persona: str) -> str:
    messages = messages_of_texts(turns, last_role=ASSISTANT if assistant_is_last else USER)
    (line,) = MessagesFormat.conversation_lines([Conversation(list(messages), system, persona_items(persona) or ())])
    return line
