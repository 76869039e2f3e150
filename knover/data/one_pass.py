"""The fewest rows that teach each reply of a conversation once, for training that also learns from the context."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from knover.data.dialogue import Dialogue, RowError
from knover.data.formats.base import DataFormat
from knover.data.message import ASSISTANT
from knover.data.prefix import prefix
from knover.data.sharing import Sharing

Teachable = Callable[[Dialogue], Iterable[int]]


class _Row(NamedTuple):
    line: int
    conversation_number: int
    dialogue: Dialogue


_Conversation = dict[int, _Row]
"""Its rows, by the index of their reply."""
_BadRow = tuple[int, int, RowError]


def in_one_pass(
    source: DataFormat[Any], teachable: Teachable, sharing: Sharing | None = None
) -> Iterator[tuple[int, int, Dialogue | RowError]]:
    """Rows with their line and the number of their conversation. `teachable` tokenizes, so ranks share its calls."""

    def choose(item: _Conversation | _BadRow) -> dict[int, frozenset[int]]:
        return _fewest_rows(item, teachable) if isinstance(item, dict) else {}

    items = _conversations(source)
    for item, chosen in sharing.map(choose, items) if sharing else ((item, choose(item)) for item in items):
        if not isinstance(item, dict):
            yield item
            continue
        for index in sorted(chosen):
            line, number, row = item[index]
            yield line, number, dataclasses.replace(row, taught=chosen[index])


def _conversations(source: DataFormat[Any]) -> Iterator[_Conversation | _BadRow]:
    """Neighbouring records that carry on from each other, such as a table's row for every turn, are one."""
    pending: _Conversation = {}
    last: Dialogue | None = None
    for (line, number, _), group in groupby(_parsed(source), key=_conversation_key):
        parsed = [item[2] for item in group]
        rows = [row for row in parsed if isinstance(row, Dialogue)]
        if not (last and last.context and rows and rows[-1].carries_on(last)):
            yield pending
            pending = {}
            if rows and not rows[0].conversation and not (last and _repeats_a_part(rows[0], last)):
                rows = [*_replies_in_context(rows[0]), *rows]
        yield from ((line, number, error) for error in parsed if isinstance(error, RowError))
        for row in rows:
            pending.setdefault(len(row.context), _Row(line, number, row))
        last = rows[-1] if rows else None
    yield pending


def _conversation_key(item: tuple[int, int, Dialogue | RowError]) -> tuple[int, int, int]:
    """One record may hold several versions of a conversation, each with another last reply."""
    line, number, row = item
    return line, number, id(row.conversation) if isinstance(row, Dialogue) else 0


def _parsed(source: DataFormat[Any]) -> Iterator[tuple[int, int, Dialogue | RowError]]:
    for line, row in source.rows():
        try:
            parsed = row if isinstance(row, RowError) else source.parse(row)
        except RowError as error:
            parsed = error
        assert isinstance(parsed, Dialogue | RowError)
        yield line, source.conversations_read, parsed


def _repeats_a_part(row: Dialogue, before: Dialogue) -> bool:
    """Whether a table keeps only the last few turns in src, so that earlier rows have taught them."""
    if not (before.reply and before.context):
        return False
    exchange = [before.context[-1].content, before.reply.content]
    recent = [message.content for message in row.context[-3:]]
    return exchange in (recent[:2], recent[-2:]) or recent[-2:-1] == exchange[1:]


def _replies_in_context(row: Dialogue) -> Iterator[Dialogue]:
    """A table's row may hold a whole dialogue. Each earlier turn of the assistant is then a reply too."""
    for index, message in enumerate(row.context):
        if message.role == ASSISTANT and message.is_learnt and message.content:
            yield dataclasses.replace(row, context=prefix(row.context, index), reply=message)


def _fewest_rows(conversation: _Conversation, teachable: Teachable) -> dict[int, frozenset[int]]:
    """The rows to keep, each with the earlier replies that it teaches.

    From the last reply back: each row teaches the earlier replies that it can, and the others keep their rows.
    """
    pending = dict(conversation)
    chosen: dict[int, frozenset[int]] = {}
    for index in sorted(pending, reverse=True):
        if index not in pending or (index == 0 and chosen):  # an opening turn answers nothing, so it gets no row
            continue
        row = pending.pop(index).dialogue
        taught = []
        for earlier in _indices(teachable, row) if pending else ():
            if earlier in pending and _same_setting(pending[earlier].dialogue, row):
                taught.append(earlier)
                del pending[earlier]
        chosen[index] = frozenset(taught)
    return chosen


def _indices(teachable: Teachable, row: Dialogue) -> Iterable[int]:
    try:
        return teachable(row)
    except RowError:  # it is reported when the row itself is built
        return ()


def _same_setting(first: Dialogue, second: Dialogue) -> bool:
    return (first.system, first.knowledge, first.tools) == (second.system, second.knowledge, second.tools)
