"""The second step of decoding: advance many rows by one token.

The rows that continue a prompt share one line of the cache. Each new token takes the line's next free column, and a row
is a mask of the columns that it descends from. So a prompt's keys and values exist once, nothing is copied as replies
grow, and reordering beams moves only masks.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from knover.backends.base import Backend, Cache, Cells, Pass
from knover.data.batch import Ints, Sequences
from knover.decoding.prompts import Encoded
from knover.models.layout import Bools, Layout, places_in_line
from knover.runtime.tensors import Floats

# Each row multiplies with all the columns of its line, so a line's cost grows with the square of its rows.
_MOST_ROWS_ON_A_LINE = 32
_TOKEN, _POSITION = 0, 2


class _Rows(NamedTuple):
    cache: Cache
    lines: Ints
    visible: Bools


class Session:
    """Starts with one row for each prompt. `logits` always has the next token's logits for each row."""

    logits: Floats
    _cache: Cache
    _last_ids: Ints
    _lines: Ints
    _visible: Bools

    def __init__(self, backend: Backend, prompts: Iterable[Encoded]) -> None:
        self._backend = backend
        self._take_in(list(prompts), has_rows=False)

    def add(self, prompts: Iterable[Encoded]) -> None:
        """A row for each of more prompts, after the rows that there are."""
        self._take_in(list(prompts), has_rows=True)

    def _take_in(self, encoded: Sequence[Encoded], has_rows: bool) -> None:
        logits = [part.logits for part in encoded]
        last_ids = [part.tokens.id_table()[part.tokens.ends - 1] for part in encoded]
        rows = [
            _Rows(part.cache, np.arange(len(part.columns)), np.arange(part.columns.max()) < part.columns[:, None])
            for part in encoded
        ]
        if has_rows:
            logits, last_ids = [self.logits, *logits], [self._last_ids, *last_ids]
            rows.insert(0, _Rows(self._cache, self._lines, self._visible))
        self.logits, self._last_ids = np.concatenate(logits), np.concatenate(last_ids)
        self._move_in(rows)

    def advance(self, parents: Ints, token_ids: Ints) -> None:
        """Row i becomes the former row parents[i] and one more token. Rows without a child are dropped."""
        self._lines, self._visible = self._lines[parents], self._visible[parents]
        if self._needs_a_new_cache():
            self._move_in([_Rows(self._cache, self._lines, self._visible)])
        columns = self._filled[self._lines] + places_in_line(self._lines)
        self._filled += np.bincount(self._lines, minlength=len(self._filled))
        rows = np.arange(len(parents))
        self._visible[rows, columns] = True
        self._last_ids = self._last_ids[parents]
        self._last_ids[:, _TOKEN] = token_ids
        self._last_ids[:, _POSITION] += 1
        layout = Layout(self._lines, columns, self._visible[:, : columns.max() + 1], self._cache.num_lines)
        self.logits = self._backend.logits(Pass(Sequences.of_tokens(self._last_ids), layout, rows), self._cache)

    def _needs_a_new_cache(self) -> bool:
        rows = np.bincount(self._lines, minlength=len(self._filled))
        is_half_empty = 2 * np.count_nonzero(rows) <= len(rows)
        return bool(
            is_half_empty or rows.max() > _MOST_ROWS_ON_A_LINE or (self._filled + rows).max() > self._cache.capacity
        )

    def _move_in(self, parts: Sequence[_Rows]) -> None:
        """Copy into a new cache the columns that some row still sees."""
        arrivals = [_Arrival(part) for part in parts]
        self._filled = np.concatenate([arrival.filled for arrival in arrivals])
        growth = max(int(np.bincount(arrival.lines).max()) for arrival in arrivals)
        self._cache = self._backend.cache(len(self._filled), int(self._filled.max()), growth)
        self._lines = np.empty(sum(len(part.lines) for part in parts), np.int64)
        self._visible = np.zeros((len(self._lines), self._cache.capacity), np.bool_)
        first_row = first_line = 0
        for part, arrival in zip(parts, arrivals, strict=True):
            lines, columns = np.nonzero(arrival.is_kept)
            self._cache.copy(
                Cells(first_line + lines, arrival.columns[lines, columns]),
                part.cache,
                Cells(arrival.old_lines[lines], columns),
            )
            rows, columns = np.nonzero(part.visible)
            self._visible[first_row + rows, arrival.columns[arrival.lines[rows], columns]] = True
            self._lines[first_row : first_row + len(part.lines)] = first_line + arrival.lines
            first_row, first_line = first_row + len(part.lines), first_line + len(arrival.filled)


class _Arrival:
    """Where some rows go in a new cache. A crowded line is split."""

    def __init__(self, rows: _Rows) -> None:
        shares = places_in_line(rows.lines) // _MOST_ROWS_ON_A_LINE
        names, self.lines = np.unique(rows.lines * len(shares) + shares, return_inverse=True)
        self.old_lines = names // len(shares)
        self.is_kept = np.array([rows.visible[self.lines == line].any(axis=0) for line in range(len(names))])
        self.columns = np.cumsum(self.is_kept, axis=1) - 1
        """For each new line, the new place of each old column."""
        self.filled: Ints = self.is_kept.sum(axis=1)
