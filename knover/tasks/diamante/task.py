"""Diamante's task. An example is a triple: a chosen, a rejected and a random reply to one context."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import paddle

from knover.config.data_options import BatchOptions
from knover.data.batch import Sequences, as_ints
from knover.data.batching import batches
from knover.data.dataset import Example
from knover.data.negatives import draw_wrong_replies, with_wrong_reply
from knover.data.record import Record
from knover.data.stream import Augment
from knover.decoding.judge import SelfRanker
from knover.evaluation.rows import Row
from knover.models.base import Term
from knover.runtime.tensors import to_floats
from knover.tasks.diamante.model import Diamante, TripleBatch
from knover.tasks.diamante.spec import ROWS_OF_A_TRIPLE
from knover.tasks.generation.task import DialogGeneration
from knover.tasks.preference.examples import Pairing
from knover.tasks.totals import Totals


class RankedGeneration(DialogGeneration):
    model: Diamante

    @property
    def augment(self) -> Augment:
        return self._as_triples

    @cached_property
    def _pairing(self) -> Pairing:
        return Pairing()

    def _as_triples(self, pool: list[Example], rng: np.random.Generator) -> list[Example]:
        """Knover's triples stay as they are. Any other pair gets another pair's chosen reply as its random one."""
        triples, others, index = [], [], 0
        while index < len(pool):
            rows = pool[index : index + ROWS_OF_A_TRIPLE]
            if [row.label for row in rows] == [1, 0, 0] and len({row.record.prompt_ids for row in rows}) == 1:
                chosen, rejected, random = rows
                triples.append(dataclasses.replace(chosen, rejected=(rejected.record, random.record)))
                index += ROWS_OF_A_TRIPLE
            else:
                others.append(pool[index])
                index += 1
        pairs = self._pairing(others, rng)
        if pairs:
            draw_wrong_replies(pairs, self.tokenizer.eos_id, rng)
        for pair in pairs:
            random_record = with_wrong_reply(pair, self.model.config.max_position_embeddings)
            triples.append(dataclasses.replace(pair, rejected=(pair.rejected[0], random_record), wrong_reply_ids=None))
        return sorted(triples, key=lambda example: example.data_id)

    @property
    def batch_options(self) -> BatchOptions:
        """batch_size counts all three rows of a triple, as in Knover."""
        options = super().batch_options
        if options.in_tokens:
            return options
        return dataclasses.replace(options, batch_size=max(options.batch_size // ROWS_OF_A_TRIPLE, 1))

    def make_batch(self, examples: Sequence[Example], for_training: bool) -> TripleBatch:
        chosen = [example.record for example in examples]
        rejected = [example.rejected[0] for example in examples]
        random = [example.rejected[1] for example in examples]
        sequences = Sequences.of(chosen + rejected + random, is_packed=self.options.batches.sample_packing)
        label_places = as_ints(  # each token is predicted at the place before it
            start + place
            for start, record in zip(sequences.starts, chosen, strict=False)
            for place in range(record.reply_start, len(record) - 1)
        )
        return TripleBatch(
            sequences,
            label_places,
            label_ids=sequences.token_ids[label_places + 1],
            label_is_reply=np.ones(len(label_places), bool),
            seeds=[example.seed for example in examples],
        )

    def results_by_example(self, batch: Any, terms: Mapping[str, Term]) -> list[Any]:
        """Each chosen reply's negative log-likelihood, and its score less the rejected reply's."""
        losses, margins = super().results_by_example(batch, terms), terms["acc"].addends
        assert losses is not None and margins is not None
        return list(zip(losses, to_floats(margins[0]).tolist(), strict=False))

    def measure_rows(self, rows: Sequence[Row], examples: Sequence[Example], totals: Totals) -> None:
        rows_by_id, losses = {row.data_id: row for row in rows}, {}
        for data_id, (loss, margin) in totals.results:
            losses[data_id] = loss
            rows_by_id[data_id].pair_margins.append(margin)
        self.measure_good_rows(rows, examples, losses)

    @property
    def self_ranker(self) -> SelfRanker:
        return self._ranking_scores

    def _ranking_scores(self, records: Sequence[Record]) -> list[float]:
        last_position = self.model.config.max_position_embeddings - 1
        scores: list[float] = []
        for group in batches(records, BatchOptions(in_tokens=True, batch_size=self.backend.tokens_per_pass), len):
            sequences = Sequences.of(group)
            # A reply that stopped at the end of the position table leaves no position for its end token.
            sequences = dataclasses.replace(sequences, pos_ids=np.minimum(sequences.pos_ids, last_position))
            with paddle.no_grad(), self.precision.autocast():
                scores += to_floats(self.model.ranking_scores(sequences)).tolist()
        return scores

    def _score(self, examples: Sequence[Example]) -> list[dict[str, Any]]:
        predictions = super()._score(examples)
        if "ranking_score" in self.options.files.output_names:
            scores = self._ranking_scores([example.record for example in examples])
            for fields, score in zip(predictions, scores, strict=True):
                fields["ranking_score"] = score
        return predictions
