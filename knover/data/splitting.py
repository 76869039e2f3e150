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


class _Step(NamedTuple):
    """One turn after the first."""

    start_before: int
    start: int
    """A hash of the dialogue up to this turn."""
    is_long: bool
    exchange: tuple[str, str] | None


def related_rows(rows: Sequence[Dialogue], sources: Sequence[Hashable]) -> list[list[int]]:
    """Groups of row numbers. Rows belong together if they come from one source, if one's turns start the
    other's, or if they share a long exchange. Case, spaces and punctuation do not count."""
    groups = Groups(len(rows))
    plain = cache(letters)

    def steps(row: Dialogue) -> Iterator[_Step]:
        turns = [plain(turn.text) for turn in (*row.context, row.reply) if turn]
        so_far, size = hash(tuple(turns[:1])), len(turns[0].encode())
        for before, turn in zip(turns, turns[1:] or [""], strict=False):
            # In bytes, so that a Chinese character weighs about as much as a short word.
            size += len(turn.encode())
            is_telling = len((before + turn).encode()) >= _TELLING_BYTES
            yield _Step(
                so_far, so_far := hash((so_far, turn)), size >= _TELLING_BYTES, (before, turn) if is_telling else None
            )

    continuations = defaultdict(set)
    for step in (step for row in rows for step in steps(row)):
        continuations[step.start_before].add(step.start)

    def keys(step: _Step) -> list[Hashable]:
        """A short start that goes on in several ways is only a common greeting."""
        tells = step.is_long or len(continuations.get(step.start, ())) <= 1
        return [key for key in (step.start if tells else None, step.exchange) if key is not None]

    owners: dict[Hashable, int] = {}
    last_start = None
    for index, row in enumerate(rows):
        own_steps = list(steps(row))
        if any(step.start == last_start for step in own_steps[:-1]):  # it carries on from the row before
            groups.join(index, index - 1)
        last_start = own_steps[-1].start
        for key in (sources[index], *keys(own_steps[-1])):
            groups.join(index, owners.setdefault(key, index))
    for index, row in enumerate(rows):
        for key in (key for step in steps(row) for key in keys(step)):
            groups.join(index, owners.get(key, index))
    return groups.members()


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
