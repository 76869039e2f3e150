"""A generator with one more output: a score of a finished reply, from the hidden state of its last token."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from knover.config.model_config import ModelConfig
from knover.data.batch import Batch, Ints, Sequences
from knover.models.base import Term
from knover.models.layers import Linear
from knover.models.unified_transformer import UnifiedTransformer
from knover.tasks.diamante.spec import GAPS, ROWS_OF_A_TRIPLE

_EPSILON = 1e-4  # Knover adds it inside the logarithm


@dataclass(frozen=True)
class TripleBatch(Batch):
    """The chosen replies, then the rejected ones, then random ones. The labels are the chosen replies' tokens."""

    @property
    def counts(self) -> dict[str, int]:
        return super().counts | {"examples": len(self.sequences) // ROWS_OF_A_TRIPLE}


class Diamante(UnifiedTransformer):
    def __init__(self, config: ModelConfig, heads: Any, mask_id: int | None) -> None:
        super().__init__(config, heads, mask_id)
        self.ranking_head = Linear(config.hidden_size, 1)

    def forward(self, batch: Batch) -> dict[str, Term]:
        sequences, num_labels = batch.sequences, len(batch.label_places)
        hidden = self._states(sequences, np.append(batch.label_places, sequences.ends - 1))
        scores = self.ranking_head(hidden[num_labels:]).astype("float32")  # [3 * triples, 1]
        chosen, rejected, random = scores.reshape([ROWS_OF_A_TRIPLE, -1])
        margins = paddle.stack([chosen - rejected, chosen - random, rejected - random])  # [3, triples]
        gaps = F.sigmoid(margins)
        # Each sum over the triples is of the mean over a triple's three margins.
        return {
            "lm_loss": self.language_terms(hidden[:num_labels], batch)["lm_loss"],
            "ranking_loss": Term(-paddle.log(gaps + _EPSILON).mean(0).sum(), "examples", weight=1.0),
            "acc": Term((margins.detach() > 0).astype("float32").mean(0).sum(), "examples", addends=margins.detach()),
            "score_gap": Term(gaps.detach().mean(0).sum(), "examples"),
            **{name: Term(gap.sum(), "examples") for name, gap in zip(GAPS, gaps.detach(), strict=True)},
        }

    def ranking_scores(self, sequences: Sequences) -> Tensor:
        """[sequences], each between 0 and 1."""
        scores = self.ranking_head(self._states(sequences, sequences.ends - 1))
        return F.sigmoid(scores.astype("float32")).flatten()

    def _states(self, sequences: Sequences, wanted: Ints) -> Tensor:
        """[wanted, hidden_size]"""
        embedded = self.transformer.embeddings(sequences)
        return self.transformer.encode(embedded, sequences.pos_ids, self.layout(sequences), wanted)
