"""Splitting a corpus so that a dialogue and all its copies land in the same part."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from knover.common.seeds import random_stream
from knover.data.dialogue import Dialogue
from knover.data.groups import Groups
from knover.data.words import letters

# A shorter exchange, such as thanks and its answer, recurs between dialogues that have nothing else in common.
_DISTINCTIVE_BYTES = 40
_STOCK_PHRASE_DIALOGUES = 10


class _Step(NamedTuple):
    """What is known of a dialogue at one of its turns, from the second on."""

    previous_prefix: int
    prefix: int
    """A hash of the dialogue up to this turn."""
    is_long: bool
    """Whether that prefix is long enough to identify the dialogue."""
    exchange: tuple[str, str] | None
    """This turn and the one before it, if they are long enough to identify the dialogue."""


def related_rows(rows: Sequence[Dialogue], sources: Sequence[Hashable]) -> list[list[int]]:
    """Groups of row indices that must stay in one part.

    Rows belong together if they have the same source, if one continues the row before it, or if they share their
    first turns or a long exchange. Case, spaces and punctuation do not count.
    """
    groups = Groups(len(rows))
    # A conversation's last row holds all the others. Walking each of them would take quadratic time.
    last_rows = {source: index for index, source in enumerate(sources)}
    for index, source in enumerate(sources):
        groups.join(index, last_rows[source])
    normalise = cache(letters)

    def turns_of(index: int) -> list[str]:
        return [normalise(turn.content) for turn in (*rows[index].context, rows[index].reply) if turn]

    continuations, dialogues_with = defaultdict(set), defaultdict(set)
    for index in last_rows.values():
        steps = list(_steps(turns_of(index)))
        for step, after in zip(steps, [*steps[1:], steps[-1]], strict=True):
            continuations[step.previous_prefix].add(step.prefix)
            if step.exchange:
                dialogues_with[step.exchange].add(after.prefix)
    # Text that is in more dialogues than this is a stock phrase, and would join the whole corpus into one group.
    stock_limit = max(_STOCK_PHRASE_DIALOGUES, len(last_rows) // 100)

    first_row_with: dict[Hashable, int] = {}
    for index in last_rows.values():
        turns = turns_of(index)
        if index and sources[index - 1] != sources[index] and _continues(turns, turns_of(index - 1), rows[index].label):
            groups.join(index, index - 1)
        for step in _steps(turns):
            # A short prefix with several continuations is only a common greeting.
            if len(continuations.get(step.prefix, ())) <= (stock_limit if step.is_long else 1):
                groups.join(index, first_row_with.setdefault(step.prefix, index))
            if step.exchange and len(dialogues_with[step.exchange]) <= stock_limit:
                groups.join(index, first_row_with.setdefault(step.exchange, index))
    return groups.members()


def _steps(turns: list[str]) -> Iterator[_Step]:
    prefix, size = hash(tuple(turns[:1])), len(turns[0].encode())
    for before, turn in zip(turns, turns[1:] or [""], strict=False):
        # In bytes, so that a Chinese character weighs about as much as a short word.
        size += len(turn.encode())
        exchange = (before, turn) if len((before + turn).encode()) >= _DISTINCTIVE_BYTES else None
        previous_prefix, prefix = prefix, hash((prefix, turn))
        yield _Step(previous_prefix, prefix, size >= _DISTINCTIVE_BYTES, exchange)


def _continues(turns: list[str], before: list[str], label: int | None) -> bool:
    if label is not None and turns[:-1] == before[:-1]:  # right and wrong replies to one context
        return True
    if len(turns) == len(before) == 2:  # a file that keeps only the last turn
        return turns[0] == before[1]
    return len(turns) > len(before) > 1 and turns[: len(before)] == before


def assign_groups(groups: Sequence[list[int]], shares: Mapping[str, float], seed: int) -> dict[str, list[int]]:
    """Give whole groups, in random order, to each held-out part until it has its share. `train` gets the rest."""
    total = sum(map(len, groups))
    parts: dict[str, list[int]] = {"train": [], **{name: [] for name, share in shares.items() if share}}
    smallest = min(map(len, groups))
    for index in random_stream(seed, "split").permutation(len(groups)):
        group = groups[index]
        parts_with_room = (
            name
            for name, share in shares.items()
            if len(parts.get(name, ())) < share * total and len(group) <= max(share * total, smallest)
        )
        parts[next(parts_with_room, "train")] += group
    return {name: sorted(indices) for name, indices in parts.items()}
