"""Whose turn it is: start-time fair queueing.

Each request has a clock, which the work done for it advances, and the one that is furthest behind goes next. So while
one request is served, any other gets at most as much work, plus one piece.
"""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(eq=False)
class Share:
    """One request's account."""

    clock: float = 0.0

    def charge(self, work: float) -> None:
        self.clock += work


class FairQueue:
    def __init__(self) -> None:
        self._now = 0.0
        """The clock of the request that had the last turn, as that began."""

    def choose(self, shares: Sequence[Share]) -> int:
        """The index of the one that goes next."""
        for share in shares:  # one that is new, or had nothing to do, has not saved up turns
            share.clock = max(share.clock, self._now)
        index = min(range(len(shares)), key=lambda index: shares[index].clock)
        self._now = shares[index].clock
        return index
