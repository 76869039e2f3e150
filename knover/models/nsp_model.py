"""The reranker: does this reply fit this context?"""

from functools import partial

import numpy as np
from paddle import Tensor

from knover.config.model_config import ModelConfig
from knover.data.batch import PairBatch
from knover.models.base import DialogueModel, Term
from knover.models.heads import PairHead, VocabularyHead, count_correct, cross_entropies
from knover.models.options import NSPOptions
from knover.models.outlines import RerankerOutline


class NSPModel(DialogueModel, RerankerOutline):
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
            masked = self.cross_entropy(head, hidden[len(pooled) :], batch.label_ids, self.config.vocab_size)
            terms["mlm_loss"] = Term(masked.losses.sum(), "labels", weight=1.0)
        return terms

    def logits(self, hidden: Tensor) -> Tensor:
        return self.nsp_head(hidden)
