"""Records as arrays. Sequences lie end to end, without padding."""

import dataclasses
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from knover.data.record import Record

Ints = NDArray[np.int64]

NO_LATENT = -1
_NO_ROLE = -1


def as_ints(values: Iterable[int]) -> Ints:
    return np.fromiter(values, np.int64)


@dataclass(frozen=True)
class Sequences:
    token_ids: Ints
    type_ids: Ints
    pos_ids: Ints
    role_ids: Ints | None
    lengths: Ints
    context_lengths: Ints
    """Of each sequence, the tokens before the reply."""
    is_packed: bool = False
    """Short sequences may share a line of the attention grid."""
    latent_ids: Ints | None = None
    """With Plato's latent_position=reply: the latent value that is added to each token, or NO_LATENT."""

    @classmethod
    def of(cls, records: Sequence[Record], drop_last: bool = False, is_packed: bool = False) -> "Sequences":
        def joined(fields: Iterable[list[int] | None]) -> Ints:
            values: list[int] = []
            for field in filter(None, fields):
                values += field
                if drop_last:
                    values.pop()
            return np.frombuffer(struct.pack(f"{len(values)}q", *values), np.int64)  # twice as fast as np.array

        return cls(
            joined(record.token_ids for record in records),
            joined(record.type_ids for record in records),
            joined(record.pos_ids for record in records),
            joined(record.role_ids for record in records) if records[0].role_ids else None,
            as_ints(len(record) - drop_last for record in records),
            as_ints(record.reply_start for record in records),
            is_packed,
        )

    @classmethod
    def of_tokens(cls, id_table: Ints) -> "Sequences":
        """Single tokens, such as those of one step of decoding."""
        token_ids, type_ids, pos_ids, role_ids = id_table.T
        ones = np.ones_like(token_ids)
        return cls(token_ids, type_ids, pos_ids, None if role_ids[0] == _NO_ROLE else role_ids, ones, ones - 1)

    def id_table(self) -> Ints:
        """A row for each token: its id, type, position and role."""
        role_ids = np.full_like(self.token_ids, _NO_ROLE) if self.role_ids is None else self.role_ids
        return np.stack([self.token_ids, self.type_ids, self.pos_ids, role_ids], axis=1)

    def at(self, rows: Ints) -> "Sequences":
        latent_ids = None if self.latent_ids is None else self.latent_ids[rows]
        return dataclasses.replace(Sequences.of_tokens(self.id_table()[rows]), latent_ids=latent_ids)

    def with_reply_latents(self, latent_ids: Ints) -> "Sequences":
        """Give each sequence's latent value to the token that its reply follows."""
        by_token = np.full_like(self.token_ids, NO_LATENT)
        by_token[self.starts + self.context_lengths] = latent_ids
        return dataclasses.replace(self, latent_ids=by_token)

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def starts(self) -> Ints:
        return self.ends - self.lengths

    @property
    def ends(self) -> Ints:
        return np.cumsum(self.lengths)

    @property
    def owners(self) -> Ints:
        """For each token, the index of its sequence."""
        return np.repeat(np.arange(len(self)), self.lengths)

    def placement(self, extra: int = 0) -> tuple[Ints, Ints]:
        """Each sequence's line and first column, in a grid as wide as the longest. Each needs `extra` more cells."""
        lines, columns = np.arange(len(self)), np.zeros(len(self), np.int64)
        if self.is_packed:  # first fit, longest first
            sizes = self.lengths + extra
            filled = np.zeros(len(self), np.int64)
            for index in np.argsort(-sizes, kind="stable"):
                lines[index] = np.argmax(filled + sizes[index] <= sizes.max())
                columns[index] = filled[lines[index]]
                filled[lines[index]] += sizes[index]
        return lines, columns

    @property
    def padded_size(self) -> int:
        return int((self.placement()[0].max() + 1) * self.lengths.max())


@dataclass(frozen=True)
class Batch:
    """For a model that predicts tokens."""

    sequences: Sequences
    label_places: Ints
    """The tokens at which something is predicted, as indices into `sequences`."""
    label_ids: Ints
    label_is_reply: NDArray[np.bool_]
    seeds: Sequence[int]
    wrong_pairs: Sequences | None = None
    """The same contexts with other rows' replies."""

    def by_example(self, label_values: NDArray[np.floating]) -> list[float]:
        """Each example's sum of a value that every label has."""
        owners = self.sequences.owners[self.label_places]
        sums: list[float] = np.bincount(owners, label_values.ravel(), len(self.sequences)).tolist()
        return sums

    def with_prefixes_merged(self) -> "Batch":
        """Merge each sequence into a longer one that it is a prefix of. For a causal model without types or roles."""
        given = self.sequences
        spelt = [given.token_ids[start:end].tobytes() for start, end in zip(given.starts, given.ends, strict=True)]
        hosts = np.arange(len(given))
        for later, earlier in pairwise(sorted(range(len(given)), key=spelt.__getitem__, reverse=True)):
            if spelt[later].startswith(spelt[earlier]):
                hosts[earlier] = hosts[later]
        kept, new_hosts = np.unique(hosts, return_inverse=True)
        rows = np.isin(given.owners, kept)
        merged = Sequences(
            given.token_ids[rows],
            given.type_ids[rows],
            given.pos_ids[rows],
            None,
            given.lengths[kept],
            given.context_lengths[kept],
            given.is_packed,
        )
        shifts = merged.starts[new_hosts] - given.starts
        return dataclasses.replace(
            self, sequences=merged, label_places=self.label_places + shifts[given.owners[self.label_places]]
        )

    @property
    def counts(self) -> dict[str, int]:
        """What sums are divided by. Known before the forward pass, so several batches can act as one."""
        return {
            "examples": len(self.sequences),
            "labels": len(self.label_ids),
            "reply_labels": int(self.label_is_reply.sum()),
        }


@dataclass(frozen=True, kw_only=True)
class PairBatch(Batch):
    """Contexts with replies. Its labels are the masked tokens, if there are any."""

    classes: Ints
    """[examples]: 1 where the reply fits, and 0 where it does not."""
