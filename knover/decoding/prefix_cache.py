"""Keys and values of earlier prompts and replies, in blocks that all prompts with the same beginning share."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import takewhile

import numpy as np

from knover.backends.base import Backend, Cache, CacheIndex
from knover.data.batch import Ints, as_ints

_SEGMENT_LENGTH = 256
"""Memory is taken for so many tokens at a time, as they come."""


class PrefixCache:
    """A block is known by a digest of its tokens and all before them. The one that was used longest ago makes room.

    Entries are copied in and out, so no block is ever in use, and a running reply does not depend on one.
    """

    def __init__(self, backend: Backend, block_size: int, num_blocks: int) -> None:
        self._backend = backend
        self._block_size = block_size
        self._num_blocks = num_blocks
        self._blocks: OrderedDict[bytes, int] = OrderedDict()
        """Each digest's block number, from the least to the most recently used."""
        self._segments: list[Cache] = []

    def digests(self, id_table: Ints, salt: bytes = b"") -> list[bytes]:
        """One for each whole block of a sequence. `salt` is whatever else its keys and values depend on."""
        size, running, digests = self._block_size, hashlib.sha256(salt), []
        for block in range(min(len(id_table) // size, self._num_blocks)):
            running.update(id_table[block * size : (block + 1) * size].tobytes())
            digests.append(running.digest())
        return digests

    def load(self, digests: Sequence[bytes], cache: Cache, start: int, stop: int) -> int:
        """Fill positions `start` to `stop` of the cache's first slot, as far as they are known. Returns how many."""
        known = self._known(digests)
        positions = np.arange(start, min(stop, len(known) * self._block_size))
        for segment, index, chosen in self._locate(known, positions):
            cache.copy(CacheIndex(np.zeros_like(chosen), chosen), segment, index)
        self._touch(known)
        return len(positions)

    def store(self, digests: Sequence[bytes], cache: Cache, entries: CacheIndex) -> None:
        """Keep the whole blocks among a sequence's first tokens. `entries` says where in `cache` each of them is."""
        digests = digests[: len(entries.positions) // self._block_size]
        known = self._known(digests)
        self._touch(known)  # so that the new blocks do not take their place
        for digest in digests[len(known) :]:
            is_full = len(self._blocks) == self._num_blocks
            self._blocks[digest] = self._blocks.popitem(last=False)[1] if is_full else len(self._blocks)
        try:
            positions = np.arange(len(known) * self._block_size, len(digests) * self._block_size)
            for segment, index, chosen in self._locate(digests, positions):
                segment.copy(index, cache, CacheIndex(entries.slots[chosen], entries.positions[chosen]))
        except BaseException:  # after Ctrl-C in a chat, say, no digest may stand for a block that was not written
            self.clear()
            raise
        self._touch(digests)

    def clear(self) -> None:
        self._blocks.clear()

    def _known(self, digests: Sequence[bytes]) -> list[bytes]:
        return list(takewhile(self._blocks.__contains__, digests))

    def _touch(self, digests: Sequence[bytes]) -> None:
        """The last first, so that a block always outlives those that continue it."""
        for digest in reversed(digests):
            self._blocks.move_to_end(digest)

    def _locate(self, digests: Sequence[bytes], positions: Ints) -> Iterator[tuple[Cache, CacheIndex, Ints]]:
        """For each segment that has some of these positions of a sequence: where they are in it, and which they are."""
        blocks, offsets = np.divmod(positions, self._block_size)
        addresses = as_ints(map(self._blocks.__getitem__, digests))[blocks] * self._block_size + offsets
        segments, places = np.divmod(addresses, _SEGMENT_LENGTH)
        for number in np.unique(segments):
            while len(self._segments) <= number:
                rest = self._num_blocks * self._block_size - len(self._segments) * _SEGMENT_LENGTH
                self._segments.append(self._backend.cache(1, min(rest, _SEGMENT_LENGTH), growth=0))
            own = places[segments == number]
            yield self._segments[number], CacheIndex(np.zeros_like(own), own), positions[segments == number]
