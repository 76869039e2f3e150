"""The plain generator: the context attends both ways, and the reply left to right."""

from typing import Any

from paddle import Tensor

from knover.config.model_config import ModelConfig
from knover.data.batch import Batch
from knover.models.base import DialogueModel, Term
from knover.models.cross_entropy import TokenLosses
from knover.models.heads import VocabularyHead
from knover.models.outlines import GeneratorOutline


class UnifiedTransformer(DialogueModel, GeneratorOutline):
    def __init__(self, config: ModelConfig, heads: Any, mask_id: int | None) -> None:
        super().__init__(config, heads, mask_id)
        self.lm_head = VocabularyHead(config)

    @property
    def passes_per_row(self) -> int:
        """How many times training encodes a row."""
        return 1

    def forward(self, batch: Batch) -> dict[str, Term]:
        return self.language_terms(self.label_states(batch), batch)

    def label_losses(self, batch: Batch) -> Tensor:
        """[labels]: each label's negative log-probability."""
        return self._token_losses(self.label_states(batch), batch).losses

    def label_states(self, batch: Batch) -> Tensor:
        """[labels, hidden_size]: the hidden states from which the labels are predicted."""
        sequences = batch.sequences
        embedded = self.transformer.embeddings(sequences)
        return self.transformer.encode(embedded, sequences.pos_ids, self.layout(sequences), batch.label_places)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden, self.token_embeddings)

    def language_terms(self, label_states: Tensor, batch: Batch) -> dict[str, Term]:
        """The language model's loss and accuracy, from the result of `label_states`."""
        losses, num_correct = self._token_losses(label_states, batch)
        return {"lm_loss": Term(losses.sum(), "labels", weight=1.0, addends=losses), "acc": Term(num_correct, "labels")}

    def _token_losses(self, label_states: Tensor, batch: Batch) -> TokenLosses:
        return self.cross_entropy(self.logits, label_states, batch.label_ids, self.config.vocab_size)
