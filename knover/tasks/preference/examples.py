"""Preferences come as pairs or as thumbs. Each task takes both, and these functions convert one into the other."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from knover.common.plurals import counted_sentence
from knover.data.dataset import Example

logger = logging.getLogger(__name__)


def as_pairs(pool: Sequence[Example], rng: np.random.Generator) -> tuple[list[Example], int]:
    """Examples that each have a chosen reply and `rejected`, and the number of rows that are in no pair.

    Good and bad replies to one context are matched at random. The smaller side is reused, so that all are in a pair.
    """
    pairs = [example for example in pool if example.rejected]
    good: dict[tuple[int, ...], list[Example]] = defaultdict(list)
    bad: dict[tuple[int, ...], list[Example]] = defaultdict(list)
    for example in pool:
        if not example.rejected and example.label is not None:
            side = good if example.label else bad
            side[example.record.prompt_ids].append(example)

    unpaired = sum(len(rows) for prompt, rows in bad.items() if prompt not in good)
    for prompt, chosen in good.items():
        rejected = bad.get(prompt)
        if not rejected:
            unpaired += len(chosen)
            continue
        for index, other in enumerate(rng.permutation(max(len(chosen), len(rejected)))):
            worse = rejected[other % len(rejected)].record
            pairs.append(dataclasses.replace(chosen[index % len(chosen)], rejected=(worse,)))
    return sorted(pairs, key=lambda example: example.data_id), unpaired


class Pairing:
    """A task's `augment` that turns a pool into pairs, and warns once of the rows that are left without a partner."""

    def __init__(self) -> None:
        self._has_warned = False

    def __call__(self, pool: list[Example], rng: np.random.Generator) -> list[Example]:
        pairs, unpaired = as_pairs(pool, rng)
        if unpaired and not self._has_warned:
            self._has_warned = True
            problem = "rows have thumbs, but no reply with the opposite thumbs shares their context"
            logger.warning(f"{counted_sentence(unpaired, problem)}. Such rows are not used; task=KTO uses every row.")
        return pairs


def as_thumbs(pool: Sequence[Example]) -> list[Example]:
    """Examples that each have one reply and a label. A pair gives two."""
    examples = []
    for example in pool:
        if example.rejected:
            chosen = dataclasses.replace(example, label=1, rejected=())
            examples += [chosen, dataclasses.replace(chosen, record=example.rejected[0], label=0)]
        elif example.label is not None:
            examples.append(example)
    return examples


def chosen_then_rejected(pairs: Sequence[Example]) -> list[Example]:
    """Twice as many examples: every pair's chosen reply, and then every pair's rejected one."""
    chosen, rejected = [], []
    for pair in pairs:
        chosen.append(dataclasses.replace(pair, label=1))
        rejected.append(Example(pair.data_id, pair.rejected[0], label=0, seed_key=(pair.seed, "rejected")))
    return chosen + rejected
