"""Whose turn it is: start-time fair queueing.

Each request has a clock, which the work done for it advances, and the one that is furthest behind goes next. So while
one request is served, any other gets at most as much work, plus one piece.
"""

from collections.abc import Sequence


class FairQueue:
    def __init__(self, piece: float) -> None:
        """`piece` is the size of a large piece of work."""
        self.piece = piece
        self.now = 0.0
        """The clock of the request whose turn it is."""

    def choose(self, shares: Sequence["Share"]) -> int:
        """The index of the one that goes next."""
        for share in shares:  # one that is new, or had nothing to do, has not saved up turns
            share.clock = max(share.clock, self.now)
        index = min(range(len(shares)), key=lambda index: shares[index].clock)
        self.now = shares[index].clock
        return index


class Share:
    def __init__(self, queue: FairQueue) -> None:
        self.clock = 0.0
        self._queue = queue

    def charge(self, work: float) -> None:
        self.clock += work

    def charge_shared(self, work: float) -> None:
        """For a pass that may have run in another's turn. Such passes must not add up to a long wait later."""
        furthest = self._queue.now + max(work, self._queue.piece)
        self.clock = max(self.clock, min(self.clock + work, furthest))
