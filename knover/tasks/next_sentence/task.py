"""Judging whether a reply fits its context."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from knover.backends.scoring import pair_scores
from knover.common.seeds import random_stream
from knover.data.batch import Ints, PairBatch, Sequences, as_ints
from knover.data.batching import sample
from knover.data.dataset import Example
from knover.data.stream import Augment
from knover.evaluation.rows import Row
from knover.tasks.base import Task
from knover.tasks.next_sentence.examples import AddNegatives, ungrouped
from knover.tasks.next_sentence.ranking import rank_among_distractors
from knover.tasks.next_sentence.spec import NextSentenceOptions
from knover.tasks.totals import Totals

if TYPE_CHECKING:
    from knover.models.base import Term
    from knover.models.nsp_model import NSPModel  # noqa: F401  (named in a string)

_SHARE_PREDICTED = 0.15
_SHARE_MASKED, _SHARE_REPLACED = 0.8, 0.1


@dataclass(frozen=True, kw_only=True)
class GroupedBatch(PairBatch):
    """Each right reply is followed by its wrong ones."""

    group_sizes: Ints
    """[groups]"""

    @property
    def counts(self) -> dict[str, int]:
        return super().counts | {"groups": len(self.group_sizes)}


class NextSentencePrediction(Task["NSPModel", PairBatch]):
    @cached_property
    def augment(self) -> Augment:
        return AddNegatives(self.options, self.tokenizer.eos_id, self.model.config.max_position_embeddings)

    def make_batch(self, examples: Sequence[Example], for_training: bool) -> PairBatch:
        if not self.options.of(NextSentenceOptions).group_loss:
            return self.pair_batch(examples)
        pairs = self.pair_batch([pair for group in examples for pair in ungrouped(group)])
        return GroupedBatch(**vars(pairs), group_sizes=as_ints(1 + len(group.rejected) for group in examples))

    def loss(self, batch: PairBatch) -> dict[str, Term]:
        import paddle

        from knover.models.base import Term

        terms = self.terms(batch)
        if isinstance(batch, GroupedBatch):
            log_odds = terms["log_odds"].addends  # [sequences]
            assert log_odds is not None
            groups = paddle.split(log_odds, batch.group_sizes.tolist())
            losses = paddle.stack([paddle.logsumexp(group) - group[0] for group in groups])  # [groups]
            is_first = paddle.stack([(group[1:] < group[0]).all() for group in groups])  # a tie does not count
            terms["group_loss"] = Term(losses.sum(), "groups", weight=1.0)
            terms["group_acc"] = Term(is_first.astype("float32").sum(), "groups")
        return terms

    def pair_batch(self, examples: Sequence[Example]) -> PairBatch:
        """One sequence for each example."""
        sequences = Sequences.of(
            [example.record for example in examples], is_packed=self.options.batches.sample_packing
        )
        seeds = [example.seed for example in examples]
        original = sequences.token_ids
        places = as_ints([])
        if self.model.heads.use_mlm:
            places, corrupted = self._corrupt(sequences, seeds)
            sequences = dataclasses.replace(sequences, token_ids=corrupted)
        classes = as_ints(example.label != 0 for example in examples)
        return PairBatch(sequences, places, original[places], np.zeros(len(places), bool), seeds, classes=classes)

    def _corrupt(self, sequences: Sequences, seeds: Sequence[int]) -> tuple[Ints, Ints]:
        """The places to predict, and the tokens with most of those places masked or replaced."""
        tokenizer, tokens = self.tokenizer, sequences.token_ids
        assert tokenizer.mask_id is not None
        choice, fate, pick = np.concatenate(
            [
                random_stream(seed, "mask").random((3, length))
                for seed, length in zip(seeds, sequences.lengths, strict=True)
            ],
            axis=1,
        )
        chosen = (choice < _SHARE_PREDICTED) & (tokens != tokenizer.bos_id) & (tokens != tokenizer.eos_id)
        random_ids = self._known_ids[(pick * len(self._known_ids)).astype(int)]
        changed = np.select(
            [fate < _SHARE_MASKED, fate < _SHARE_MASKED + _SHARE_REPLACED], [tokenizer.mask_id, random_ids], tokens
        )
        return np.flatnonzero(chosen), np.where(chosen, changed, tokens)

    @cached_property
    def _known_ids(self) -> Ints:
        return as_ints(sorted(self.tokenizer.tokens))

    def predict(self, examples: Sequence[Example]) -> list[dict[str, Any]]:
        scores = pair_scores(self.model, self.backend, [example.record for example in examples])
        return [{"score": score} for score in scores]

    def measure_rows(self, rows: Sequence[Row], examples: Sequence[Example], totals: Totals) -> None:
        if self.options.of(NextSentenceOptions).ranking_metrics:
            rank_among_distractors(self, sample(rows, self.options.evaluation.probe_rows), examples)
