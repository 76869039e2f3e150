"""One row of data as text: a context and its reply, whatever file or request they came from."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from knover.common.errors import excerpt
from knover.data.message import SYSTEM, Message

if TYPE_CHECKING:
    from knover.data.conversation import Conversation

TURN_SEPARATOR = "[SEP]"
ROLE_MARK = "\x01"
DOCUMENT_IDS = "document_ids"
"""The column or key in which a row names the documents that its reply needs."""

Source = dict[str, Any]
"""A passage that a reply rests on, as JSON: its text, title, id, file and score, and its url if it has one."""


class RowError(Exception):
    """Something is wrong with one row. The caller that knows the file and the line adds them."""


class UnusableError(RowError):
    """A conversation holds something that the model cannot take, such as an image."""


class NoRoomError(RowError):
    """The part of the input that cannot be cut is already longer than the budget."""


def split_turns(text: str) -> list[str]:
    return [turn.strip() for turn in text.split(TURN_SEPARATOR)]


def split_role(text: str) -> tuple[str, int]:
    """A turn of Knover's that ends in byte 0x01 and a number, as its text and its speaker's number."""
    text, _, number = text.rpartition(ROLE_MARK)
    if not number.strip().isdecimal() or len(number.strip()) > 9:
        raise RowError(f"expected a role number after byte 0x01, found {excerpt(number.strip(' '))}.")
    return text, int(number)


def knowledge_text(title: str, text: str) -> str:
    """A passage of a document as an item of knowledge."""
    return f"{title}: {text}" if title else text


def knowledge_items(texts: Iterable[str]) -> tuple[Message, ...]:
    return tuple(Message(SYSTEM, text) for text in texts)


@dataclass(slots=True, unsafe_hash=True)
class Dialogue:
    """It is never changed, but replaced. It is not frozen only because that makes each row slower to create."""

    context: Sequence[Message]
    """The messages before the reply, apart from the system text that opens the conversation."""
    reply: Message | None = None
    knowledge: tuple[Message, ...] | None = None
    """None where the data has no knowledge. A table's empty cell is one empty item, as in Knover."""
    label: int | None = None
    """1 if the reply is marked as good, 0 if as bad."""
    system: str = ""
    """The system text that opens the conversation."""
    pinned: int = 0
    """How many of the first context messages stay in the input when older turns are dropped."""
    tools: str = ""
    """The tools that the assistant may call, as a JSON list in OpenAI's form."""
    taught: frozenset[int] | None = None
    """The indices of the earlier replies in `context` that training learns from this row. None: all of them."""
    fields: Mapping[str, str] = field(default_factory=dict, hash=False)
    """The raw text of the columns that the task asked for in `Reading.task_columns`."""
    conversation: "Conversation | None" = field(default=None, compare=False, repr=False)
    """The whole that this row is a part of, where the file holds conversations."""
    sources: tuple[Source, ...] | None = field(default=None, compare=False)
    """The passages that a search has added to `knowledge`, best first. None if there has been no search."""

    def carries_on(self, before: "Dialogue") -> bool:
        """Whether this row's context starts with the other row's context and reply, whoever is taken to say them."""
        size = len(before.context)
        if not before.reply or len(self.context) <= size or self.context[size].content != before.reply.content:
            return False
        if self.conversation and self.conversation is before.conversation:
            return True
        return all(mine.content == theirs.content for mine, theirs in zip(self.context, before.context, strict=False))

    def background(self) -> tuple[Message, ...]:
        """The lines of the system text and then the knowledge, for a model or a format that has no system turn."""
        if not self.system:
            return self.knowledge or ()
        lines = filter(None, map(str.strip, self.system.split("\n")))
        return (*knowledge_items(lines), *(self.knowledge or ()))
