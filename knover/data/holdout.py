"""Validation dialogues taken from the training data, without writing a file."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from knover.common.errors import UserError
from knover.common.seeds import derive_seed
from knover.data.dialogue import Dialogue
from knover.data.formats.base import Reading
from knover.data.rows import RowReader
from knover.data.words import letters

logger = logging.getLogger(__name__)


class Holdout:
    """A dialogue is known by its first two turns, so its rows and its copies are all on one side."""

    def __init__(self, paths: Sequence[Path], reading: Reading, size: float) -> None:
        """`size` is a share, or from 1 up a number."""
        self._rows = RowReader(paths, reading, is_quiet=True)
        self._size = size

    def has(self, row: Dialogue) -> bool:
        return _key(row) <= self._last_key

    @cached_property
    def _last_key(self) -> int:
        keys = sorted(set(self._rows.read(lambda _, row: _key(row))))
        count = max(round(self._size * len(keys) if self._size < 1 else self._size), 1)
        if count >= len(keys):
            raise UserError(f"val_set_size would hold out all {len(keys):,} dialogues. Lower it, or add data.")
        logger.info(f"val_set_size: {count:,} of the {len(keys):,} dialogues are held out for validation.")
        return keys[count - 1]


def _key(row: Dialogue) -> int:
    """Not seeded by the run, so that runs with other seeds are validated on the same dialogues."""
    return derive_seed([letters(turn.text) for turn in (*row.context[:2], row.reply)[:2] if turn])
