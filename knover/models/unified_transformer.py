"""The plain generator: the context attends both ways, and the reply left to right."""

from typing import Any

import numpy as np
from paddle import Tensor

from knover.config.model_config import ModelConfig
from knover.data.batch import Batch, Sequences
from knover.models.base import DialogueModel, Term
from knover.models.heads import VocabularyHead, count_correct, cross_entropies
from knover.models.layout import Layout


class UnifiedTransformer(DialogueModel):
    def __init__(self, config: ModelConfig, heads: Any, mask_id: int | None) -> None:
        super().__init__(config, heads, mask_id)
        self.lm_head = VocabularyHead(config)

    @property
    def has_slot(self) -> bool:
        """Whether a latent value stands in front of each sequence."""
        return False

    @property
    def num_latents(self) -> int:
        """How many times each context is decoded, each time encoded differently."""
        return 1

    @property
    def needs_wrong_pairs(self) -> bool:
        return False

    def forward(self, batch: Batch) -> dict[str, Term]:
        return self.language_terms(self.label_states(batch), batch)

    def label_losses(self, batch: Batch) -> Tensor:
        return cross_entropies(self.logits(self.label_states(batch)), batch.label_ids)

    def label_states(self, batch: Batch) -> Tensor:
        """The hidden states from which the labels are predicted."""
        sequences = batch.sequences
        embedded = self.transformer.embeddings(sequences)
        return self.transformer.encode(embedded, sequences.pos_ids, self.layout(sequences), batch.label_places)

    def layout(self, sequences: Sequences) -> Layout:
        is_causal = self.config.context_attention == "causal"
        open_lengths = np.zeros_like(sequences.lengths) if is_causal else sequences.context_lengths
        return Layout.of(sequences, open_lengths, self.has_slot)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden, self.token_embeddings)

    def language_terms(self, label_states: Tensor, batch: Batch) -> dict[str, Term]:
        logits = self.logits(label_states)
        losses = cross_entropies(logits, batch.label_ids)
        return {
            "lm_loss": Term(losses.sum(), "labels", weight=1.0, addends=losses),
            "acc": Term(count_correct(logits, batch.label_ids), "labels"),
        }
