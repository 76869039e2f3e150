"""A reranker's examples: each right reply with wrong ones, which the data gives or which are made from other rows."""

import dataclasses
import logging
from collections import defaultdict

import numpy as np

from knover.common.errors import UserError, counted
from knover.config.options import Options
from knover.data.dataset import Example
from knover.data.negatives import draw_wrong_replies, with_other_reply
from knover.data.record import Record
from knover.tasks.next_sentence.hard_negatives import NegativeSampler
from knover.tasks.next_sentence.spec import NextSentenceOptions, split_kinds

logger = logging.getLogger(__name__)


class AddNegatives:
    """The task's `augment`. With group_loss, an example is a whole group. Otherwise it is one context and one reply."""

    def __init__(self, options: Options, eos_id: int, max_positions: int) -> None:
        self._options = options.of(NextSentenceOptions)
        self._max_reply_length = options.records.max_tgt_len
        self._eos_id = eos_id
        self._max_positions = max_positions
        self._has_warned = False

    def __call__(self, pool: list[Example], rng: np.random.Generator) -> list[Example]:
        if self._options.group_loss:
            return self._groups(pool, rng)
        gets_negatives = [self._asks_for_negatives(example) for example in pool]
        return [pair for example in self._with_made_negatives(pool, gets_negatives, rng) for pair in ungrouped(example)]

    def _asks_for_negatives(self, example: Example) -> bool:
        return example.label is None or (example.label == 1 and self._options.mix_negative_sample)

    def _groups(self, pool: list[Example], rng: np.random.Generator) -> list[Example]:
        """Each right reply with up to num_negatives of the rows that are labelled 0 for its context, and made ones."""
        wrong_rows: dict[tuple[int, ...], list[Record]] = defaultdict(list)
        for example in pool:
            if example.label == 0:
                wrong_rows[example.record.prompt_ids].append(example.record)
        groups = []
        for example in pool:
            if example.label != 0:
                given = wrong_rows.get(example.record.prompt_ids, [])
                drawn = [given[index] for index in rng.permutation(len(given))[: self._options.num_negatives]]
                groups.append(dataclasses.replace(example, rejected=(*example.rejected, *drawn)))
        if not groups:
            raise UserError("group_loss needs right replies, but a whole pool of rows is labelled 0. Shuffle the file.")
        prompts = {group.record.prompt_ids for group in groups}
        unused = sum(len(rows) for prompt, rows in wrong_rows.items() if prompt not in prompts)
        if unused and not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"group_loss does not use {counted(unused, 'row')} labelled 0, as no right reply has the same context."
            )
        gets_negatives = [self._asks_for_negatives(group) or not group.rejected for group in groups]
        return self._with_made_negatives(groups, gets_negatives, rng)

    def _with_made_negatives(
        self, pool: list[Example], gets_negatives: list[bool], rng: np.random.Generator
    ) -> list[Example]:
        if not any(gets_negatives):
            return pool
        options = self._options
        draw_wrong_replies(pool, self._eos_id, rng)  # one random reply each, and always one that differs
        is_plain = options.num_negatives == 1 and options.negative_kinds == "random"
        sampler = None if is_plain else NegativeSampler(pool, self._eos_id, rng)
        for index, example in enumerate(pool):
            if not gets_negatives[index]:
                continue
            replies = []
            if sampler:
                drawn = sampler.draw(index, split_kinds(options.negative_kinds), options.num_negatives)
                replies = [ids[: self._max_reply_length] for ids in drawn]  # a context turn may be longer
            if not replies and example.wrong_reply_ids:
                replies = [example.wrong_reply_ids]
            example.rejected += tuple(with_other_reply(example.record, ids, self._max_positions) for ids in replies)
        return pool


def ungrouped(example: Example) -> list[Example]:
    """The example's own reply, and then each of its wrong ones, as examples of their own."""
    examples = [dataclasses.replace(example, rejected=())]
    seed = example.seed
    for record in example.rejected:
        examples.append(Example(example.data_id, record, label=0, seed_key=(seed, "negative")))
        seed = examples[-1].seed
    return examples
