"""Dividing a corpus so that no dialogue, and no copy of one, is on two sides."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cache

from knover.common.seeds import random_stream
from knover.data.dialogue import Dialogue

# A shorter exchange, such as thanks and its answer, recurs between dialogues that have nothing else in common.
_TELLING_EXCHANGE = 40
_NOT_A_LETTER = re.compile(r"[\W_]+")


def related_rows(rows: Sequence[Dialogue], sources: Sequence[Hashable]) -> list[list[int]]:
    """Groups of row numbers. Rows belong together if they come from one source, if one's turns start the
    other's, or if they share a long exchange. Case, spaces and punctuation do not count."""
    parents = list(range(len(rows)))

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    @cache
    def plain(text: str) -> str:
        return _NOT_A_LETTER.sub("", text.lower())

    def keys(row: Dialogue) -> Iterator[tuple[Hashable, Hashable]]:
        """For each turn after the first: the dialogue up to it, and its exchange if that is telling."""
        turns = [plain(turn.text) for turn in (*row.context, row.reply) if turn]
        so_far = hash(tuple(turns[:1]))
        for before, turn in zip(turns, turns[1:] or [""], strict=False):
            so_far = hash((so_far, turn))
            # Counted in bytes, so that a Chinese character weighs about as much as a short word.
            yield so_far, (before, turn) if len((before + turn).encode()) >= _TELLING_EXCHANGE else so_far

    owners: dict[Hashable, int] = {}
    for index, row in enumerate(rows):
        for key in (sources[index], *list(keys(row))[-1]):
            parents[root(index)] = root(owners.setdefault(key, index))
    for index, row in enumerate(rows):
        for key in (key for pair in keys(row) for key in pair):
            parents[root(index)] = root(owners.get(key, index))
    groups = defaultdict(list)
    for index in range(len(rows)):
        groups[root(index)].append(index)
    return list(groups.values())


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
