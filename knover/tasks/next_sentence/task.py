"""Judging whether a reply fits its context."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from knover.backends.scoring import pair_scores
from knover.common.seeds import random_stream
from knover.data.batch import Ints, Sequences, as_ints
from knover.data.batching import sample
from knover.data.dataset import Example
from knover.data.negatives import draw_wrong_replies, with_wrong_reply
from knover.data.stream import Augment
from knover.evaluation.rows import Row
from knover.models.nsp_model import NSPModel, PairBatch
from knover.tasks.base import Task
from knover.tasks.next_sentence.ranking import rank_among_distractors
from knover.tasks.next_sentence.spec import NextSentenceOptions
from knover.tasks.totals import Totals

_SHARE_PREDICTED = 0.15
_SHARE_MASKED, _SHARE_REPLACED = 0.8, 0.1


class NextSentencePrediction(Task[NSPModel, PairBatch]):
    @property
    def augment(self) -> Augment:
        return self._with_negatives

    def _with_negatives(self, pool: list[Example], rng: np.random.Generator) -> list[Example]:
        paired = (None, 1) if self.options.of(NextSentenceOptions).mix_negative_sample else (None,)
        if any(example.label in paired for example in pool):
            draw_wrong_replies(pool, self.tokenizer.eos_id, rng)
        examples = []
        for example in pool:
            examples.append(example)
            if example.label in paired and example.wrong_reply_ids:
                record = with_wrong_reply(example, self.model.config.max_position_embeddings)
                examples.append(Example(example.data_id, record, label=0, seed_key=(example.seed, "negative")))
        return examples

    def make_batch(self, examples: Sequence[Example], for_training: bool) -> PairBatch:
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
