"""Which evaluation rows are also in the training data. Case, spaces and punctuation do not count."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, pairwise
from typing import Any

from knover.data.increments import CurrentTurns, Increment
from knover.data.words import letters
from knover.evaluation.rows import Row, row_increments

_letters = lru_cache(4096)(letters)


def mark_overlaps(rows: Sequence[Row], training: Iterable[Increment]) -> None:
    """Set each row's `overlaps`. Pass all of a file's rows, with their responses. `training` is streamed."""
    # Only what the evaluation has is remembered of the training data, so memory does not grow with that.
    wanted: set[Hashable] = {_letters(row.response or "") for row in rows}
    for current, kept in _walk(row_increments(rows)):
        wanted.update(_new_keys(current.turns, kept), [current.hashes[-1]])
    seen, whole_dialogues = _find_in_training(wanted, training)

    leaking = set()
    longest: dict[int, tuple[int, int]] = {}  # for each dialogue, the length and the hash of its longest row
    previous_dialogue = None
    for row, (current, kept) in zip(rows, _walk(row_increments(rows)), strict=True):
        turns = current.turns
        is_repeated = current.hashes[-1] in seen or (len(turns) == 2 and tuple(turns) in seen)
        first_new = kept if row.dialogue == previous_dialogue else 0
        has_known_pair = not seen.isdisjoint(_new_pairs(turns, first_new))
        if has_known_pair or (is_repeated and not row.reference):  # a classifier's row may be a single turn
            leaking.add(row.dialogue)
        if len(turns) >= longest.get(row.dialogue, (0, 0))[0]:
            longest[row.dialogue] = (len(turns), current.hashes[-1])
        previous_dialogue = row.dialogue
        row.overlaps = {
            "dialogue": False,
            "whole_dialogue": False,
            "row": is_repeated,
            "last_exchange": tuple(turns[-2:]) in seen,
            "reference": _letters(row.reference) in seen,
            "response": _letters(row.response or "") in seen,
        }
    for row in rows:
        row.overlaps["dialogue"] = row.dialogue in leaking
        row.overlaps["whole_dialogue"] = longest[row.dialogue][1] in whole_dialogues


def _find_in_training(wanted: set[Hashable], training: Iterable[Increment]) -> tuple[set[Hashable], set[int]]:
    """The wanted turns, pairs of turns and hashes of rows that occur; and the rows that end a training dialogue."""
    seen: set[Hashable] = set()
    whole_dialogues = set()
    current = CurrentTurns(_letters)
    for increment, following in pairwise(chain(training, [Increment(0, [])])):
        current.advance(increment)
        row_hash = current.hashes[-1]
        seen |= wanted.intersection(_new_keys(current.turns, increment.kept))
        if row_hash in wanted:
            seen.add(row_hash)
            is_carried_on = following.kept == len(current.turns) and bool(following.added)
            if not is_carried_on:
                whole_dialogues.add(row_hash)
    seen.discard("")
    return seen, whole_dialogues


def _walk(increments: Iterable[Increment]) -> Iterator[tuple[CurrentTurns, int]]:
    current = CurrentTurns(_letters)
    for increment in increments:
        current.advance(increment)
        yield current, increment.kept


def _new_pairs(turns: list[str], kept: int) -> Iterator[tuple[str, str]]:
    return pairwise(turns[max(kept - 1, 0) :])


def _new_keys(turns: list[str], kept: int) -> Iterator[Hashable]:
    """The turns and the pairs of adjacent turns that the previous row did not have."""
    return chain(turns[kept:], _new_pairs(turns, kept))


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
