"""PlatoKAG: two transformers of one architecture that share no weight.

The selector turns a query or a knowledge item into a vector. The generator is a UnifiedTransformer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from numpy.typing import NDArray
from paddle import Tensor

from knover.config.data_options import RecordOptions
from knover.config.model_config import ModelConfig
from knover.data.batch import Batch, Ints, Sequences, as_ints
from knover.data.record import Record
from knover.models.base import DialogueModel, Term
from knover.models.layers import Linear
from knover.models.unified_transformer import UnifiedTransformer
from knover.runtime.tensors import take, tensor, to_floats
from knover.tasks.kag.options import JointOptions
from knover.tasks.kag.outlines import KagOutline, SelectorOutline
from knover.tasks.kag.records import JointRecord, generator_record

_NEVER = -1e9  # a logarithm of 0 that keeps gradients finite


class KnowledgeSelector(DialogueModel, SelectorOutline):
    def __init__(self, config: ModelConfig, heads: Any, mask_id: int | None) -> None:
        super().__init__(config, heads, mask_id)
        self._activation: Callable[[Tensor], Tensor] = getattr(F, config.pooler_act)
        self.pooler = Linear(config.hidden_size, config.hidden_size)

    def forward(self, sequences: Sequences) -> Tensor:
        """[sequences, hidden_size]"""
        embedded = self.transformer.embeddings(sequences)
        return self.logits(
            self.transformer.encode(embedded, sequences.pos_ids, self.layout(sequences), sequences.starts)
        )

    def logits(self, hidden: Tensor) -> Tensor:
        """The vector, from the hidden state of a sequence's first token."""
        return self._activation(self.pooler(hidden))


@dataclass(frozen=True)
class JointBatch:
    sequences: Sequences
    """The selector's input: every row's query, and then every row's candidates."""
    rows: Sequence[JointRecord]
    options: RecordOptions
    top_k: int

    @classmethod
    def of(cls, rows: Sequence[JointRecord], options: RecordOptions, top_k: int) -> "JointBatch":
        records = [row.query for row in rows] + [candidate for row in rows for candidate in row.candidates]
        return cls(Sequences.of(records, is_packed=True), rows, options, top_k)

    @property
    def counts(self) -> dict[str, int]:
        # Which candidates the generator will read is not known yet, so assume the longest.
        longest = ((row, sorted(map(len, row.candidates))[-self.top_k :]) for row in self.rows)
        later_tokens = sum(len(row) * len(lengths) + sum(lengths) for row, lengths in longest)
        return {"examples": len(self.rows), "later_tokens": later_tokens}


class PlatoKAG(UnifiedTransformer, KagOutline):
    def __init__(self, config: ModelConfig, heads: JointOptions, mask_id: int | None) -> None:
        super().__init__(config, heads, mask_id)
        if heads.do_kag_training:
            self.selector = KnowledgeSelector(config, None, mask_id)

    def joint_terms(self, batch: JointBatch) -> dict[str, Term]:
        """A row's loss is -ln sum_j q_j exp(-l_j), over its best candidates j.

        q is the softmax of their matches, and l_j the mean loss of the reply's tokens after candidate j.
        """
        rows = batch.rows
        num_candidates = as_ints(len(row.candidates) for row in rows)
        vectors = self.selector(batch.sequences).astype("float32")  # [rows + candidates, hidden_size]
        queries = take(vectors, np.repeat(np.arange(len(rows)), num_candidates))
        matches = (queries * vectors[len(rows) :]).sum(-1)  # [candidates]

        starts = np.cumsum(num_candidates) - num_candidates
        matches_by_row = np.split(to_floats(matches), starts[1:])
        kept_by_row = [np.argsort(-own, kind="stable")[: batch.top_k] for own in matches_by_row]
        records = [
            generator_record(row.candidates[index], row.query, row.reply, batch.options)
            for row, kept in zip(rows, kept_by_row, strict=True)
            for index in kept
        ]
        kept_matches = take(
            matches, np.concatenate([start + kept for start, kept in zip(starts, kept_by_row, strict=True)])
        )
        reply_losses = self._mean_reply_losses(records)  # [kept]

        num_kept = as_ints(map(len, kept_by_row))
        log_q = F.log_softmax(_padded(kept_matches, num_kept, _NEVER))  # [rows, top_k]
        losses = _padded(reply_losses, num_kept, 0.0)  # [rows, top_k]
        mean_losses = losses.detach().sum(-1) / tensor(num_kept.astype(np.float32))
        hits = sum(map(_prefers_first_candidate, rows, matches_by_row))
        return {
            "marginal_loss": Term(-paddle.logsumexp(log_q - losses, axis=-1).sum(), "examples", weight=1.0),
            "mean_mlm_ce": Term(mean_losses.sum(), "examples"),
            "select_acc": Term(paddle.full([], float(hits)), "examples"),
        }

    def _mean_reply_losses(self, records: Sequence[Record]) -> Tensor:
        """[records]"""
        sequences = Sequences.of(records, drop_last=True)
        reply_starts = (sequences.starts + sequences.context_lengths)[sequences.owners]
        label_places = np.flatnonzero(np.arange(len(sequences.token_ids)) >= reply_starts)
        label_ids = as_ints(token for record in records for token in record.reply_ids)
        batch = Batch(sequences, label_places, label_ids, np.ones(len(label_ids), bool), seeds=())
        lengths = as_ints(len(record.reply_ids) for record in records)
        return _padded(self.label_losses(batch).flatten(), lengths, 0.0).sum(-1) / tensor(lengths.astype(np.float32))


def _padded(values: Tensor, lengths: Ints, filler: float) -> Tensor:
    """Runs of the given lengths that lie end to end, as [runs, longest]."""
    is_real = np.arange(lengths.max()) < lengths[:, None]
    indices = np.full(is_real.shape, len(values))
    indices[is_real] = np.arange(len(values))
    with_filler = paddle.concat([values, paddle.full([1], filler, values.dtype)])
    return take(with_filler, indices.ravel()).reshape(is_real.shape)


def _prefers_first_candidate(row: JointRecord, matches: NDArray[np.float32]) -> bool:
    """A tie is no preference, unless the two candidates are the same."""
    if row.first_candidate is None:
        return False
    first = row.candidates[row.first_candidate]
    return all(row.candidates[index] == first for index in np.flatnonzero(matches == matches.max()))
