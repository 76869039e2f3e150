"""The plain generator: the context attends both ways, and the reply left to right."""

import numpy as np
from paddle import Tensor

from knover.common.registry import MODELS
from knover.config.architecture import Architecture
from knover.config.job_options import HeadOptions
from knover.data.batch import Batch, Ints, Sequences
from knover.models.attention import Layout
from knover.models.base import DialogueModel, Term
from knover.models.heads import VocabularyHead, count_correct, cross_entropies
from knover.runtime.tensors import take


@MODELS.register(
    "UnifiedTransformer",
    task="DialogGeneration",
    record_styles=("knover", "chat"),
    metrics={"lm_loss": "", "ppl": "", "acc": ""},
)
class UnifiedTransformer(DialogueModel):
    def __init__(self, shape: Architecture, heads: HeadOptions, mask_id: int | None) -> None:
        super().__init__(shape, heads, mask_id)
        self.lm_head = VocabularyHead(shape)

    @property
    def num_latents(self) -> int:
        """How many times each context is decoded, each time encoded differently."""
        return 1

    @property
    def needs_wrong_pairs(self) -> bool:
        return False

    def forward(self, batch: Batch) -> dict[str, Term]:
        return self.language_terms(self.hidden_states(batch), batch)

    def label_losses(self, batch: Batch) -> Tensor:
        return cross_entropies(self.logits(take(self.hidden_states(batch), batch.label_places)), batch.label_ids)

    def hidden_states(self, batch: Batch) -> Tensor:
        sequences = batch.sequences
        return self.transformer.encode(
            self.transformer.embeddings(sequences), sequences.pos_ids, self.layout(sequences)
        )

    def prompt(self, sequences: Sequences, latent_ids: Ints) -> tuple[Tensor, Layout]:
        """The transformer's input for the first step of decoding."""
        return self.transformer.embeddings(sequences), self.layout(sequences)

    def layout(self, sequences: Sequences, with_slot: bool = False) -> Layout:
        is_causal = self.shape.context_attention == "causal"
        return Layout.of(
            sequences, np.zeros_like(sequences.lengths) if is_causal else sequences.context_lengths, with_slot
        )

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden, self.token_embeddings)

    def language_terms(self, hidden: Tensor, batch: Batch) -> dict[str, Term]:
        logits = self.logits(take(hidden, batch.label_places))
        return {
            "lm_loss": Term(cross_entropies(logits, batch.label_ids).sum(), "labels", weight=1.0),
            "acc": Term(count_correct(logits, batch.label_ids), "labels"),
        }
