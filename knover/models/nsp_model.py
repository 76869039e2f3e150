"""The reranker: does this reply fit this context?"""

import numpy as np
from paddle import Tensor

from knover.common.registry import MODELS
from knover.config.job_options import HeadOptions
from knover.config.model_config import ModelConfig
from knover.data.batch import Batch, Ints, Sequences
from knover.models.base import DialogueModel, Term
from knover.models.heads import PairHead, VocabularyHead, count_correct, cross_entropies
from knover.models.layout import Layout


@MODELS.register(
    "NSPModel",
    task="NextSentencePrediction",
    needs_mask="use_mlm",
    onnx_work=("score",),
    record_styles=("knover", "pair"),
    metrics={"nsp_loss": "", "nsp_acc": "", "mlm_loss": "use_mlm"},
)
class NSPModel(DialogueModel):
    def __init__(self, config: ModelConfig, heads: HeadOptions, mask_id: int | None) -> None:
        super().__init__(config, heads, mask_id)
        self.nsp_head = PairHead(config)
        if heads.use_mlm:
            self.lm_head = VocabularyHead(config)

    def forward(self, batch: Batch) -> dict[str, Term]:
        assert batch.classes is not None
        sequences = batch.sequences
        layout, pooled = self.layout(sequences)
        wanted = np.append(pooled, batch.label_places)
        hidden = self.transformer.encode(self.transformer.embeddings(sequences), sequences.pos_ids, layout, wanted)
        logits = self.logits(hidden[: len(pooled)])
        terms = {
            "nsp_loss": Term(cross_entropies(logits, batch.classes).sum(), "examples", weight=1.0),
            "nsp_acc": Term(count_correct(logits, batch.classes), "examples"),
        }
        if len(batch.label_ids):
            token_logits = self.lm_head(hidden[len(pooled) :], self.token_embeddings)
            terms["mlm_loss"] = Term(cross_entropies(token_logits, batch.label_ids).sum(), "labels", weight=1.0)
        return terms

    def layout(self, sequences: Sequences) -> tuple[Layout, Ints]:
        """Also the row of each sequence that is pooled."""
        if self.heads.attention_style == "bidirectional":
            return Layout.of(sequences, sequences.lengths), sequences.starts
        return Layout.of(sequences, sequences.context_lengths), sequences.ends - 1

    def logits(self, hidden: Tensor) -> Tensor:
        return self.nsp_head(hidden)
