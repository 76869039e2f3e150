"""One message of a conversation, from the file or the request to the chat template."""

from collections.abc import Iterable
from typing import NamedTuple

SYSTEM, USER, ASSISTANT, TOOL = "system", "user", "assistant", "tool"

START_OF_THOUGHT, END_OF_THOUGHT = "<think>", "</think>"


class ToolCall(NamedTuple):
    name: str
    arguments: str
    """JSON text, as in OpenAI's API."""
    id: str = ""


class Message(NamedTuple):
    role: str
    """system, user, assistant or tool. An item of knowledge has the role system."""
    content: str
    role_id: int | None = None
    """The speaker's number, for the role embeddings of Knover's models."""
    is_tokenized: bool = False
    """`content` is pieces separated by spaces."""
    weight: float = 1.0
    """0 for a reply that is context only."""
    label: bool | None = None
    """Thumbs up or down. A reply with thumbs down also has the weight 0."""
    rejected: tuple["Message", ...] = ()
    """In a preference pair, how the conversation went on in the worse version, in place of this message."""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    """In a tool's result: the call that it answers."""
    name: str = ""
    """In a tool's result: the tool."""
    knowledge: tuple[str, ...] = ()
    """Facts for this reply alone or, on a user's message, for the reply to it."""
    has_media: bool = False
    """The message came with an image, a sound or a file, which `content` lacks."""

    @property
    def is_learnt(self) -> bool:
        return self.weight != 0


def alternating(messages: Iterable[Message], last_role: str = USER) -> tuple[Message, ...]:
    """Give the messages the roles user and assistant in turn, so that the last one has `last_role`."""
    role, result = last_role, []
    for message in reversed(list(messages)):
        result.append(message._replace(role=role, tool_calls=()))
        role = other_speaker(role)
    return tuple(reversed(result))


def other_speaker(role: str) -> str:
    return USER if role == ASSISTANT else ASSISTANT


def messages_of_texts(texts: Iterable[str], last_role: str = USER) -> tuple[Message, ...]:
    """Turns that come without roles, as two speakers in turn."""
    return alternating((Message(USER, text) for text in texts), last_role)


def trim(text: str) -> str:
    """Remove the white space around a text, but keep its first line's indentation, as of code or a list.

    A single space is no indentation: completions traditionally start with one.
    """
    stripped = text.strip()
    if not stripped or not text[0].isspace():
        return stripped
    indentation = text[: len(text) - len(text.lstrip())].rpartition("\n")[2]
    if indentation == " " or indentation.strip(" \t"):
        return stripped
    return indentation + stripped
