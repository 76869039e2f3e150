"""Who sees whom. Tokens are rows of one matrix; only attention needs them on the lines of a grid."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from knover.data.batch import Ints, Sequences

Bools = NDArray[np.bool_]


@dataclass(frozen=True)
class Layout:
    """Each row's key and value lie in one cell of a grid, and its query sees some columns of that cell's line."""

    lines: Ints
    columns: Ints
    visible: Bools
    """[rows, columns of the grid]"""
    num_lines: int

    @classmethod
    def of(cls, sequences: Sequences, open_lengths: Ints, with_slot: bool = False) -> "Layout":
        """The first `open_lengths` tokens of a sequence see each other both ways; the rest see what precedes them.

        `with_slot` puts one more token in front of each sequence. Their rows come after all the others.
        """
        lines, first_columns = sequences.placement(with_slot)
        owners = sequences.owners
        places = np.arange(len(owners)) - sequences.starts[owners] + with_slot
        if with_slot:
            owners = np.append(owners, np.arange(len(sequences)))
            places = np.append(places, np.zeros(len(sequences), np.int64))
        first = first_columns[owners]
        end = first + np.maximum(places + 1, open_lengths[owners] + with_slot)
        key = np.arange(sequences.lengths.max() + with_slot)
        return cls(lines[owners], first + places, (key >= first[:, None]) & (key < end[:, None]), int(lines.max()) + 1)

    @property
    def width(self) -> int:
        return int(self.visible.shape[1])

    def only(self, rows: Ints) -> "Layout":
        return Layout(self.lines[rows], self.columns[rows], self.visible[rows], self.num_lines)


def places_in_line(lines: Ints) -> Ints:
    """For each row, how many earlier rows are on its line."""
    order = np.argsort(lines, kind="stable")
    places = np.empty_like(lines)
    places[order] = np.arange(len(lines)) - np.searchsorted(lines[order], lines[order])
    return places
