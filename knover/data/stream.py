"""The batches of an epoch, in an order that depends on the seed alone and can be entered anywhere."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from knover.common.errors import UserError, counted, some_of
from knover.common.garbage import without_garbage_collection
from knover.common.seeds import random_stream
from knover.config.data_options import BatchOptions
from knover.data.batching import batches, chunks
from knover.data.dataset import DataSet, Example, Reader
from knover.data.rows import Cursor
from knover.data.sharing import Sharing

logger = logging.getLogger(__name__)

Augment = Callable[[list[Example], np.random.Generator], list[Example]]
"""Turns a pool of examples into those to learn from, for instance by adding negatives."""

_UNPOOLED_WINDOW = 1024


class Position(NamedTuple):
    """A window of rows is read and ordered as a whole, so resuming reads at most one window again."""

    epoch: int = 1
    window: Cursor = Cursor()
    examples_done: int = 0


@dataclass(frozen=True)
class PlacedBatch:
    examples: list[Example]
    position_after: Position
    share_of_epoch: float
    """An estimate, from the bytes read."""


class _Placed(NamedTuple):
    example: Example
    position_after: Position
    share_of_epoch: float


def pool_sizes(options: BatchOptions) -> tuple[int, int]:
    """The sort pool and the shuffle pool, at most one of them above 0."""
    any_size = options.sort_pool_size or options.shuffle_pool_size
    if options.group_by_length:
        return any_size or BatchOptions.sort_pool_size, 0
    if options.group_by_length is None and options.sort_pool_size:
        return options.sort_pool_size, 0
    return 0, options.shuffle_pool_size or any_size


class BatchStream:
    def __init__(
        self,
        data: DataSet,
        options: BatchOptions,
        seed: int,
        augment: Augment | None,
        shuffled: bool,
        sharing: Sharing | None = None,
    ) -> None:
        """With `sharing`, the ranks divide the tokenizing, so all must take the same batches from their streams."""
        self.data = data
        self._options = options
        self._seed = seed
        self._augment = augment
        self._sharing = sharing
        self._sort_pool, self._shuffle_pool = pool_sizes(options) if shuffled else (0, 0)
        self._window_size = max(self._sort_pool, self._shuffle_pool, options.neg_pool_size if augment else 0)
        self._drops_remainder = shuffled and options.drop_remainder and not options.in_tokens
        self._reader: Reader | None = None

    def __iter__(self) -> Iterator[list[Example]]:
        return (batch.examples for batch in self.epoch(Position()))

    def epoch(self, start: Position) -> Iterator[PlacedBatch]:
        """The rest of one epoch."""
        windows = self._windows(start)
        groups: Iterator[list[_Placed]]
        if self._sort_pool:
            groups = (group for window in windows for group in window)
        else:
            placed = (item for window in windows for group in window for item in group)
            groups = batches(placed, self._options, lambda item: record_length(item.example))
        kept = dropped = 0
        is_first_pass = not self.data.has_reported
        for group in groups:
            if self._drops_remainder and len(group) < self._options.batch_size:
                dropped += len(group)
                continue
            kept += 1
            yield PlacedBatch([item.example for item in group], group[-1].position_after, group[-1].share_of_epoch)
        if dropped and not kept and start == Position(start.epoch):
            raise UserError(
                f"drop_remainder leaves no batch of the {counted(dropped, 'row')}. Lower batch_size, or unset it."
            )
        if not kept and start == Position(start.epoch) and self.data.reading.needs_preferences:
            names = some_of(map(str, self.data.paths), limit=2)
            raise UserError(f"{names} has nothing for this task. {self.data.reading.needs_preferences}")
        if dropped and is_first_pass:
            logger.info(f"drop_remainder leaves {counted(dropped, 'row')} out of an epoch.")
        self.report()

    def report(self) -> None:
        if self._reader:
            self._reader.report()

    def _windows(self, start: Position) -> Iterator[Iterator[list[_Placed]]]:
        paths = self.data.paths
        if self._sort_pool or self._shuffle_pool:
            paths = [paths[index] for index in random_stream(self._seed, "files", start.epoch).permutation(len(paths))]
        position, window_size = start, self._window_size or _UNPOOLED_WINDOW
        sharing = self._sharing and replace(self._sharing, chunk_size=min(self._sharing.chunk_size, window_size))
        self._reader = reader = Reader(self.data, paths, start.window, sharing=sharing)
        rows = iter(reader)
        while True:
            with without_garbage_collection():
                examples = list(islice(rows, window_size))
                groups = self._ordered(examples, position)
            if not examples:
                return
            if len(examples) < window_size:  # the files have ended
                reader.report()
            else:
                reader.warn_so_far()
            share_after = reader.rows.share_read
            share_before = share_after * position.window.data_id / reader.cursor.data_id
            yield _placed(groups, position, share_before, share_after)
            position = Position(start.epoch, reader.cursor)
            del examples, groups  # or two windows would be in memory at once

    def _ordered(self, examples: list[Example], position: Position) -> list[list[Example]]:
        """Whole batches where pools are sorted; otherwise runs of examples, to be batched later."""
        rng = random_stream(self._seed, "window", position.epoch, position.window.data_id)
        for example in examples:
            example.seed_key = (self._seed, "example", position.epoch, example.data_id)
            if not self.data.keeps_text:  # it would double a pool's memory
                example.dialogue = example.unplaced = None
        if self._augment:
            pools = chunks(examples, self._options.neg_pool_size)
            examples = [example for pool in pools for example in self._augment(pool, rng)]
        groups = []
        for pool in chunks(examples, self._sort_pool or self._shuffle_pool or len(examples) or 1):
            if self._sort_pool or self._shuffle_pool:
                pool = self._rearranged(pool, rng)
            if self._sort_pool:
                by_length = list(batches(pool, self._options, record_length))
                groups += [by_length[index] for index in rng.permutation(len(by_length))]
            else:
                groups.append(pool)
        return groups

    def _rearranged(self, pool: list[Example], rng: np.random.Generator) -> list[Example]:
        """A row's examples stay together: in one batch, a right and a wrong reply cancel what their context adds."""
        rows = [list(examples) for _, examples in groupby(pool, lambda example: example.data_id)]
        rows = [rows[index] for index in rng.permutation(len(rows))]
        if self._sort_pool:
            rows.sort(key=lambda examples: max(map(record_length, examples)))
        return [example for examples in rows for example in examples]


def record_length(example: Example) -> int:
    """The tokens that an example puts into a batch."""
    if example.rejected:
        return len(example.record.token_ids) + sum(map(len, example.rejected))
    return len(example.record.token_ids)


def _placed(
    groups: list[list[Example]], position: Position, share_before: float, share_after: float
) -> Iterator[list[_Placed]]:
    share_of_one = (share_after - share_before) / max(sum(map(len, groups)), 1)
    done = 0
    for group in groups:
        placed = [
            _Placed(example, Position(position.epoch, position.window, count), share_before + count * share_of_one)
            for count, example in enumerate(group, done + 1)
            if count > position.examples_done
        ]
        done += len(group)
        if placed:
            yield placed
