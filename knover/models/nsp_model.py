"""The reranker: does this reply fit this context?"""

import paddle.nn.functional as F
from paddle import Tensor

from knover.common.registry import MODELS
from knover.config.architecture import Architecture
from knover.config.job_options import HeadOptions
from knover.data.batch import Batch, Sequences
from knover.models.attention import Layout
from knover.models.base import DialogueModel, Term
from knover.models.heads import PairHead, VocabularyHead, count_correct, cross_entropies
from knover.runtime.tensors import Floats, take, to_floats


@MODELS.register(
    "NSPModel",
    task="NextSentencePrediction",
    needs_mask="use_mlm",
    record_styles=("knover", "pair"),
    metrics={"nsp_loss": "", "nsp_acc": "", "mlm_loss": "use_mlm"},
)
class NSPModel(DialogueModel):
    def __init__(self, shape: Architecture, heads: HeadOptions, mask_id: int | None) -> None:
        super().__init__(shape, heads, mask_id)
        self.nsp_head = PairHead(shape)
        if heads.use_mlm:
            self.lm_head = VocabularyHead(shape)

    def forward(self, batch: Batch) -> dict[str, Term]:
        assert batch.classes is not None
        hidden, logits = self._encode(batch.sequences)
        terms = {
            "nsp_loss": Term(cross_entropies(logits, batch.classes).sum(), "examples", weight=1.0),
            "nsp_acc": Term(count_correct(logits, batch.classes), "examples"),
        }
        if len(batch.label_ids):
            token_logits = self.lm_head(take(hidden, batch.label_places), self.token_embeddings)
            terms["mlm_loss"] = Term(cross_entropies(token_logits, batch.label_ids).sum(), "labels", weight=1.0)
        return terms

    def scores(self, sequences: Sequences) -> Floats:
        """The probability that each reply fits."""
        return to_floats(F.softmax(self._encode(sequences)[1].astype("float32")))[:, 1]

    def _encode(self, sequences: Sequences) -> tuple[Tensor, Tensor]:
        if self.heads.attention_style == "bidirectional":
            open_lengths, pooled = sequences.lengths, sequences.starts
        else:
            open_lengths, pooled = sequences.context_lengths, sequences.ends - 1
        hidden = self.transformer.encode(
            self.transformer.embeddings(sequences), sequences.pos_ids, Layout.of(sequences, open_lengths)
        )
        return hidden, self.nsp_head(take(hidden, pooled))
