"""Wrong replies, for models that learn to tell a reply that fits from one that does not."""

from collections.abc import Sequence

import numpy as np

from knover.data.dataset import Example
from knover.data.record import Record


def draw_wrong_replies(pool: Sequence[Example], eos_id: int, rng: np.random.Generator) -> None:
    """Give each example another row's reply that differs from its own.

    The replies go round a shuffled ring, so each is about as often wrong as right and
    nothing can be learnt from a reply alone.
    """
    ring = [pool[index] for index in rng.permutation(len(pool))]
    replies = [example.record.reply_ids for example in ring]
    differing = next((index for index, reply in enumerate(replies) if reply != replies[-1]), None)
    for index in reversed(range(len(ring))):
        example, own = ring[index], replies[index]
        if differing is None:
            example.wrong_reply_ids = _echo(example, eos_id)
            continue
        if index + 1 < len(ring) and replies[index + 1] != own:
            differing = index + 1
        example.wrong_reply_ids = replies[differing]


def _echo(example: Example, eos_id: int) -> list[int]:
    """Where a pool has only one reply, repeating the last turn stands in for a wrong one."""
    turns = example.record.context_turns(eos_id) or [[]]
    return [*turns[-1][: len(example.record.reply_ids) - 1], eos_id]


def with_wrong_reply(example: Example, max_positions: int) -> Record:
    return with_other_reply(example.record, example.wrong_reply_ids or [], max_positions)


def with_other_reply(record: Record, reply_ids: list[int], max_positions: int) -> Record:
    """Cut to the position table: in numerical data, no budget promises that a reply fits after another context."""
    room = max_positions - record.pos_ids[record.reply_start] - 1
    return record.with_reply(reply_ids[:room])
