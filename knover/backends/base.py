"""All that inference asks of a back end: a cache, and the logits of one forward pass."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from knover.data.batch import Ints, Sequences
from knover.models.layout import Layout
from knover.runtime.tensors import Floats


@dataclass(frozen=True)
class Pass:
    tokens: Sequences
    layout: Layout
    wanted: Ints
    """The rows whose logits are needed."""
    latent_ids: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    """One more row for each, after the tokens."""


class Cells(NamedTuple):
    lines: Ints
    columns: Ints


class Cache(Protocol):
    """Every layer's keys and values, on a grid that is written in place."""

    num_lines: int
    capacity: int
    """Its number of columns."""

    def copy(self, cells: Cells, source: "Cache", source_cells: Cells) -> None:
        """From another cache of the same back end."""


class Backend(Protocol):
    rows_at_once: int
    """How many tokens a pass should hold, where there is a choice."""

    def cache(self, num_lines: int, columns: int, growth: int) -> Cache:
        """With room to spare for some steps, each of which adds `growth` columns."""

    def logits(self, work: Pass, cache: Cache | None = None) -> Floats:
        """With a cache, the rows' keys and values are stored in it, and they may see those that it has."""
