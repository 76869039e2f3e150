"""What inference asks of a back end: a key-value cache, and the logits of one forward pass."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from knover.data.batch import Ints, Sequences
from knover.models.layout import Layout
from knover.runtime.tensors import Floats


@dataclass(frozen=True)
class Pass:
    """The inputs of one forward pass."""

    tokens: Sequences
    layout: Layout
    wanted: Ints
    """The indices of the tokens whose logits are needed."""
    latent_ids: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    """Plato's latent tokens. In `layout` and `wanted` they come after the others."""


class CacheIndex(NamedTuple):
    """Entry i of a cache is at (slots[i], positions[i])."""

    slots: Ints
    positions: Ints


class Cache(Protocol):
    """Every layer's keys and values, as [slots, positions], preallocated and written in place."""

    num_slots: int
    capacity: int
    """The number of positions in each slot."""

    def copy(self, index: CacheIndex, source: "Cache", source_index: CacheIndex) -> None:
        """Copy entries from another cache of the same back end."""


class Backend(Protocol):
    tokens_per_pass: int
    """How many tokens a pass should hold, where there is a choice."""

    def cache(self, num_slots: int, length: int, growth: int) -> Cache:
        """A cache with `length` positions, and room for some decoding steps that each fill `growth` more."""

    def logits(self, inputs: Pass, cache: Cache | None = None) -> Floats:
        """[wanted, outputs]. With a cache, the tokens' keys and values are stored in it, and they see earlier ones."""
