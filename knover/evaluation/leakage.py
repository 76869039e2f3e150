"""What of an evaluation is also in the training data. Case, spaces and punctuation do not count."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain, pairwise
from typing import Any

from knover.data.words import letters
from knover.evaluation.rows import Row

_REMEMBERED_TURNS = 4096


def mark_overlaps(rows: Sequence[Row], training: Iterable[Sequence[str]]) -> None:
    """`training` has each row's turns, and is streamed. Call this on all of a file's rows, after their replies."""
    plain = lru_cache(_REMEMBERED_TURNS)(letters)

    def keys(turns: Sequence[str]) -> list[tuple[str, ...]]:
        """Each turn, each pair of adjacent turns, and the whole."""
        own = tuple(map(plain, turns))
        return [*zip(own), *pairwise(own), own]

    wanted = {key for row in rows for key in (*keys(row.turns), (plain(row.response or ""),))}
    seen, whole = set(), set()
    for turns, following in pairwise(chain(training, [()])):
        seen |= wanted.intersection(own := keys(turns))
        if own[-1] in wanted and (len(following) <= len(turns) or following[: len(turns)] != turns):
            whole.add(own[-1])
    seen.discard(("",))
    leaking = {row.dialogue for row in rows if not seen.isdisjoint(pairwise(map(plain, row.turns)))}
    longest = {row.dialogue: row for row in sorted(rows, key=lambda row: len(row.context))}
    for row in rows:
        turns = tuple(map(plain, row.turns))
        row.overlaps = {
            "dialogue": row.dialogue in leaking,
            "whole_dialogue": tuple(map(plain, longest[row.dialogue].turns)) in whole,
            "row": turns in seen,
            "last_exchange": turns[-2:] in seen,
            "reference": turns[-1:] in seen,
            "response": (plain(row.response or ""),) in seen,
        }


def without_overlap(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.overlaps and not row.overlaps["dialogue"]]


def overlap_counts(rows: Sequence[Row]) -> dict[str, Any]:
    def dialogues(kind: str) -> int:
        return len({row.dialogue for row in rows if row.overlaps[kind]})

    clean = without_overlap(rows)
    counts = {
        "overlapping_dialogues": dialogues("dialogue"),
        "repeated_dialogues": dialogues("whole_dialogue"),
        "repeated_rows": sum(row.overlaps["row"] for row in rows),
        "repeated_last_exchanges": sum(row.overlaps["last_exchange"] for row in rows),
        "dialogues_without_overlap": len({row.dialogue for row in clean}),
        "rows_without_overlap": len(clean),
    }
    if any(row.response is not None for row in rows):
        counts["copied_replies"] = sum(row.overlaps["response"] for row in rows)
    return counts
