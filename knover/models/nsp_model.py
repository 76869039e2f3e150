"""The reranker: does this reply fit this context?"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from paddle import Tensor

from knover.config.model_config import ModelConfig
from knover.data.batch import Batch, Ints, Sequences
from knover.models.base import DialogueModel, OnnxHead, Term
from knover.models.cross_entropy import chunked_cross_entropy
from knover.models.heads import PairHead, VocabularyHead, count_correct, cross_entropies
from knover.models.layout import Layout
from knover.models.options import NSPOptions


@dataclass(frozen=True, kw_only=True)
class PairBatch(Batch):
    """Contexts with replies. Its labels are the masked tokens, if there are any."""

    classes: Ints
    """[examples]: 1 where the reply fits, and 0 where it does not."""


class NSPModel(DialogueModel):
    heads: NSPOptions
    onnx_head = OnnxHead("nsp_head.classifier", pooler="nsp_head.pooler", unused=("lm_head.",))

    def __init__(self, config: ModelConfig, heads: NSPOptions, mask_id: int | None) -> None:
        super().__init__(config, heads, mask_id)
        self.nsp_head = PairHead(config)
        if heads.use_mlm:
            self.lm_head = VocabularyHead(config)

    def forward(self, batch: PairBatch) -> dict[str, Term]:
        sequences = batch.sequences
        layout, pooled = self.layout(sequences)
        wanted = np.append(pooled, batch.label_places)
        hidden = self.transformer.encode(self.transformer.embeddings(sequences), sequences.pos_ids, layout, wanted)
        logits = self.logits(hidden[: len(pooled)])
        log_odds = logits[:, 1].astype("float32") - logits[:, 0].astype("float32")  # [sequences]
        terms = {
            "log_odds": Term(log_odds.detach().sum(), per="", addends=log_odds),
            "nsp_loss": Term(cross_entropies(logits, batch.classes).sum(), "examples", weight=1.0),
            "nsp_acc": Term(count_correct(logits, batch.classes), "examples"),
        }
        if len(batch.label_ids):
            head = partial(self.lm_head, token_embeddings=self.token_embeddings)
            masked = chunked_cross_entropy(head, hidden[len(pooled) :], batch.label_ids, self.config.vocab_size)
            terms["mlm_loss"] = Term(masked.losses.sum(), "labels", weight=1.0)
        return terms

    def layout(self, sequences: Sequences) -> tuple[Layout, Ints]:
        """The layout, and for each sequence the index of the token that is pooled."""
        if self.heads.attention_style == "bidirectional":
            return Layout.of(sequences, sequences.lengths), sequences.starts
        if self.heads.attention_style == "causal":
            return Layout.of(sequences, np.zeros_like(sequences.lengths)), sequences.ends - 1
        return Layout.of(sequences, sequences.context_lengths), sequences.ends - 1

    def logits(self, hidden: Tensor) -> Tensor:
        return self.nsp_head(hidden)
