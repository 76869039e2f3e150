"""Rows as what each adds to the row before it.

A dialogue of n turns has about n rows of n turns each. Work on increments takes time in proportion to n, not n squared.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from knover.data.dialogue import Dialogue
from knover.data.message import Message

TextOf = Callable[[Message], str]


class Increment(NamedTuple):
    """A row's turns, context and reply, are the first `kept` turns of the row before it and then `added`."""

    kept: int
    added: list[str]


def content_of(message: Message) -> str:
    return message.content


def common_length(first: Iterable[str], second: Iterable[str]) -> int:
    """How many turns two lists share at their start."""
    count = 0
    for mine, theirs in zip(first, second, strict=False):
        if mine != theirs:
            break
        count += 1
    return count


def increment_of(row: Dialogue, before: Dialogue | None, text_of: TextOf = content_of) -> Increment:
    """An empty reply does not count as a turn."""
    kept = 0
    if before and row.conversation and row.conversation is before.conversation:
        kept = min(len(row.context), len(before.context) + len(_reply(before)))
    elif before:
        kept = common_length(map(content_of, row.context), map(content_of, (*before.context, *_reply(before))))
    return Increment(kept, [text_of(turn) for turn in (*row.context[kept:], *_reply(row))])


def _reply(row: Dialogue) -> Sequence[Message]:
    return [row.reply] if row.reply and row.reply.content else []


def increments(rows: Iterable[Dialogue], text_of: TextOf = content_of) -> Iterator[Increment]:
    before = None
    for row in rows:
        yield increment_of(row, before, text_of)
        before = row


class CurrentTurns:
    """The turns of the latest row, brought up to date by one increment after another."""

    def __init__(self, normalise: Callable[[str], str] = str) -> None:
        self._normalise = normalise
        self.turns: list[str] = []
        self.hashes = [0]
        """hashes[n] stands for the first n turns. It is valid within this process only."""

    def advance(self, increment: Increment) -> None:
        del self.turns[increment.kept :], self.hashes[increment.kept + 1 :]
        for text in increment.added:
            self.turns.append(self._normalise(text))
            self.hashes.append(hash((self.hashes[-1], self.turns[-1])))
