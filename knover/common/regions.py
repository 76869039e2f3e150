"""Rectangular parts of a tensor."""

import math
from collections.abc import Sequence

Region = tuple[range, ...]
"""The indices that a part covers on each axis."""


def whole_region(shape: Sequence[int]) -> Region:
    return tuple(map(range, shape))


def shape_of(region: Region) -> tuple[int, ...]:
    return tuple(map(len, region))


def overlap(first: Region, second: Region) -> Region | None:
    common = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))
    return common if all(common) else None


def slices(region: Region, within: Region | None = None) -> tuple[slice, ...]:
    """The index that selects `region` from the whole tensor, or from an array that holds only the part `within`."""
    origin = [axis.start for axis in within] if within else [0] * len(region)
    return tuple(slice(axis.start - start, axis.stop - start) for axis, start in zip(region, origin, strict=True))


def flat_regions(region: Region, elements: range) -> list[Region]:
    """The regions that a run of the flattened `region` covers, in order.

    For a matrix, those are at most the end of one row, some whole rows, and the start of another.
    """
    if not elements:
        return []
    rows, rest = region[0], region[1:]
    if not rest:
        return [(rows[elements.start : elements.stop],)]
    row_size = math.prod(shape_of(rest))
    regions: list[Region] = []
    start = elements.start
    while start < elements.stop:
        row, offset = divmod(start, row_size)
        whole_rows = 0 if offset else (elements.stop - start) // row_size
        if whole_rows:
            regions.append((rows[row : row + whole_rows], *rest))
            start += whole_rows * row_size
        else:
            in_row = range(offset, min(row_size, offset + elements.stop - start))
            regions += [(rows[row : row + 1], *inner) for inner in flat_regions(rest, in_row)]
            start += len(in_row)
    return regions
