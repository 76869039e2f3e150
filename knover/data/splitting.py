"""Dividing a corpus so that no dialogue, and no copy of one, is on two sides."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from knover.common.seeds import random_stream
from knover.data.dialogue import Dialogue
from knover.data.groups import Groups
from knover.data.words import letters

# A shorter exchange, such as thanks and its answer, recurs between dialogues that have nothing else in common.
_TELLING_BYTES = 40
_FEW_WAYS = 10


class _Step(NamedTuple):
    """One turn after the first."""

    start_before: int
    start: int
    """A hash of the dialogue up to this turn."""
    is_long: bool
    exchange: tuple[str, str] | None


def related_rows(rows: Sequence[Dialogue], sources: Sequence[Hashable]) -> list[list[int]]:
    """Groups of row numbers. Rows belong together if they come from one source, if one carries on from the row
    before it, or if they share their start or a long exchange. Case, spaces and punctuation do not count."""
    groups = Groups(len(rows))
    # A conversation's last row holds all the others. Walking each of them would take quadratic time.
    last_rows = {source: index for index, source in enumerate(sources)}
    for index, source in enumerate(sources):
        groups.join(index, last_rows[source])
    plain = cache(letters)

    def turns_of(index: int) -> list[str]:
        return [plain(turn.content) for turn in (*rows[index].context, rows[index].reply) if turn]

    continuations, settings = defaultdict(set), defaultdict(set)
    for index in last_rows.values():
        steps = list(_steps(turns_of(index)))
        for step, after in zip(steps, [*steps[1:], steps[-1]], strict=True):
            continuations[step.start_before].add(step.start)
            if step.exchange:
                settings[step.exchange].add(after.start)
    # Beyond this many different dialogues, a start or an exchange is a stock one, and would join the whole corpus.
    most_ways = max(_FEW_WAYS, len(last_rows) // 100)

    owners: dict[Hashable, int] = {}
    for index in last_rows.values():
        turns = turns_of(index)
        if index and sources[index - 1] != sources[index] and _follows(turns, turns_of(index - 1), rows[index].label):
            groups.join(index, index - 1)
        for step in _steps(turns):
            # A short start that goes on in several ways is only a common greeting.
            if len(continuations.get(step.start, ())) <= (most_ways if step.is_long else 1):
                groups.join(index, owners.setdefault(step.start, index))
            if step.exchange and len(settings[step.exchange]) <= most_ways:
                groups.join(index, owners.setdefault(step.exchange, index))
    return groups.members()


def _steps(turns: list[str]) -> Iterator[_Step]:
    so_far, size = hash(tuple(turns[:1])), len(turns[0].encode())
    for before, turn in zip(turns, turns[1:] or [""], strict=False):
        # In bytes, so that a Chinese character weighs about as much as a short word.
        size += len(turn.encode())
        exchange = (before, turn) if len((before + turn).encode()) >= _TELLING_BYTES else None
        yield _Step(so_far, so_far := hash((so_far, turn)), size >= _TELLING_BYTES, exchange)


def _follows(turns: list[str], before: list[str], label: int | None) -> bool:
    if label is not None and turns[:-1] == before[:-1]:  # right and wrong replies to one context
        return True
    if len(turns) == len(before) == 2:  # a file that keeps only the last turn
        return turns[0] == before[1]
    return len(turns) > len(before) > 1 and turns[: len(before)] == before


def deal(groups: Sequence[list[int]], shares: Mapping[str, float], seed: int) -> dict[str, list[int]]:
    """Whole groups, to the held-out parts until they have their shares, and the rest to `train`."""
    total = sum(map(len, groups))
    parts: dict[str, list[int]] = {"train": [], **{name: [] for name, share in shares.items() if share}}
    smallest = min(map(len, groups))
    for index in random_stream(seed, "split").permutation(len(groups)):
        group = groups[index]
        wanting = (
            name
            for name, share in shares.items()
            if len(parts.get(name, ())) < share * total and len(group) <= max(share * total, smallest)
        )
        parts[next(wanting, "train")] += group
    return {name: sorted(indices) for name, indices in parts.items()}
