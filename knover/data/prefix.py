"""The first items of a sequence, without a copy."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar, overload

T = TypeVar("T")

_MOST_ITEMS_COPIED = 64


def prefix(items: Sequence[T], length: int) -> Sequence[T]:
    """`items[:length]` in constant time. The rows of a long conversation would otherwise take quadratic space."""
    if isinstance(items, Prefix):
        items = items.whole
    return tuple(items[:length]) if length <= _MOST_ITEMS_COPIED else Prefix(items, length)


class Prefix(Sequence[T]):
    """Behaves as the tuple of the first `length` items of `whole`, which must not change."""

    __slots__ = ("_length", "whole")

    def __init__(self, whole: Sequence[T], length: int) -> None:
        self.whole = whole
        self._length = length

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[T]: ...

    def __getitem__(self, index: int | slice) -> T | Sequence[T]:
        if isinstance(index, slice):
            return tuple(map(self.whole.__getitem__, range(self._length)[index]))
        return self.whole[range(self._length)[index]]

    def __iter__(self) -> Iterator[T]:
        return islice(self.whole, self._length)

    def __reversed__(self) -> Iterator[T]:
        return map(self.whole.__getitem__, reversed(range(self._length)))

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and tuple(self) == tuple(other)

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return repr(tuple(self))
