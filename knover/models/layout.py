"""Which tokens attend to which.

A batch's tokens lie end to end, as [tokens, width], with no padding. Only attention needs them side by side, as
[slots, cache positions]. A slot is one entry of that padded batch, or of the key-value cache. It holds one sequence,
several packed ones, or in decoding a prompt and all its replies.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from knover.data.batch import Ints, Sequences

Bools = NDArray[np.bool_]


@dataclass(frozen=True)
class Layout:
    """For each token: where its key and value go, and which cache positions of that slot its query sees."""

    slots: Ints
    cache_positions: Ints
    key_starts: Ints
    key_ends: Ints
    """Exclusive."""
    num_slots: int
    visible: Bools | None = None
    """[tokens, width]. Only in decoding, where a token sees its own reply and not the others in its slot."""

    @classmethod
    def of(cls, sequences: Sequences, prefix_lengths: Ints, with_latent: bool = False) -> "Layout":
        """The first `prefix_lengths` tokens of each sequence attend both ways, and the rest causally.

        `with_latent` puts Plato's latent token in front of each sequence. Those tokens come after all the others.
        """
        shift = int(with_latent)
        slots, starts = sequences.placement(shift)
        sequence_ids = sequences.owners
        offsets = np.arange(len(sequence_ids)) - sequences.starts[sequence_ids] + shift
        if with_latent:
            sequence_ids = np.append(sequence_ids, np.arange(len(sequences)))
            offsets = np.append(offsets, np.zeros(len(sequences), np.int64))
        key_starts = starts[sequence_ids]
        key_ends = key_starts + np.maximum(offsets + 1, prefix_lengths[sequence_ids] + shift)
        return cls(slots[sequence_ids], key_starts + offsets, key_starts, key_ends, int(slots.max()) + 1)

    @classmethod
    def of_decoding_step(cls, slots: Ints, cache_positions: Ints, visible: Bools, num_slots: int) -> "Layout":
        key_ends = cache_positions + 1
        return cls(slots, cache_positions, np.zeros_like(slots), key_ends, num_slots, visible[:, : key_ends.max()])

    @property
    def width(self) -> int:
        """How many cache positions are in use in the fullest slot."""
        return int(self.key_ends.max())

    @property
    def is_causal(self) -> bool:
        """Whether no token sees a later one."""
        return bool((self.key_ends == self.cache_positions + 1).all())

    def dense_mask(self, width: int) -> Bools:
        """[tokens, width]: the cache positions that each token sees, in a layer without a window."""
        if self.visible is not None:
            mask = np.zeros((len(self.slots), width), np.bool_)
            mask[:, : self.width] = self.visible[:, : self.width]
            return mask
        index = np.arange(width)
        return (index >= self.key_starts[:, None]) & (index < self.key_ends[:, None])

    def only(self, tokens: Ints) -> "Layout":
        visible = None if self.visible is None else self.visible[tokens]
        return Layout(
            self.slots[tokens],
            self.cache_positions[tokens],
            self.key_starts[tokens],
            self.key_ends[tokens],
            self.num_slots,
            visible,
        )

    def sequence_lengths(self, positions: Ints) -> Ints:
        """For each token, the highest position in its sequence so far, plus 1."""
        _, sequence_ids = np.unique(self.slots * self.width + self.key_starts, return_inverse=True)
        lengths = np.zeros(sequence_ids.max() + 1, np.int64)
        np.maximum.at(lengths, sequence_ids, positions + 1)
        return lengths[sequence_ids]


def index_within_group(groups: Ints) -> Ints:
    """For each item, how many earlier items are in the same group: [7, 3, 7, 7] gives [0, 0, 1, 2]."""
    order = np.argsort(groups, kind="stable")
    indices = np.empty_like(groups)
    indices[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return indices
