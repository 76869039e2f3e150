"""Holding out validation dialogues from the training data, without writing a file."""

import logging
from collections.abc import Hashable, Sequence
from pathlib import Path

from knover.common.errors import UserError
from knover.data.formats.base import Reading
from knover.data.rows import RowReader
from knover.data.splitting import assign_groups, related_rows

logger = logging.getLogger(__name__)

_SEED = 0  # not the run's, so that runs with other seeds are validated on the same dialogues


def hold_out(paths: Sequence[Path], reading: Reading, size: float) -> set[Hashable]:
    """The sources of the rows to validate on, by split_data's rule. `size` below 1 is a share, or else a count."""
    reader = RowReader(paths, reading, is_quiet=True)
    sources, rows = zip(*reader.read(lambda _, row: (reader.source, row)), strict=True)
    share = size if size < 1 else size / len(set(sources))
    parts = assign_groups(related_rows(rows, sources), {"valid": share}, _SEED)
    if not parts["train"]:
        raise UserError("val_set_size would hold out all the dialogues. Lower it, or add data.")
    logger.info(f"val_set_size holds out {len(parts['valid']):,} of the {len(rows):,} rows, as whole dialogues.")
    return {sources[index] for index in parts["valid"]}
