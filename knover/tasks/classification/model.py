"""The classifier: a transformer, a pooler on its first token, and a linear layer with an output for each class."""

from dataclasses import dataclass

import paddle.nn.functional as F
from paddle import Tensor

from knover.config.model_config import ModelConfig
from knover.data.batch import Ints, Sequences
from knover.models.base import DialogueModel, OnnxHead, Term
from knover.models.heads import Pooler, cross_entropies
from knover.models.layers import Linear
from knover.models.layout import Layout
from knover.runtime.tensors import tensor
from knover.tasks.classification.options import ClassifierOptions


@dataclass(frozen=True)
class LabelledBatch:
    sequences: Sequences
    classes: Ints
    """[examples]: the index of each one's label."""

    @property
    def counts(self) -> dict[str, int]:
        return {"examples": len(self.classes)}


class Classifier(DialogueModel):
    heads: ClassifierOptions
    onnx_head = OnnxHead("cls_head", pooler="nsp_head.pooler")

    def __init__(self, config: ModelConfig, heads: ClassifierOptions, mask_id: int | None) -> None:
        super().__init__(config, heads, mask_id)
        # The pooler has the name that it has in NSPModel, so a reranker's or an encoder's weights carry over.
        self.nsp_head = Pooler(config)
        self.cls_head = Linear(config.hidden_size, heads.num_classes)

    def forward(self, batch: LabelledBatch) -> dict[str, Term]:
        sequences = batch.sequences
        layout, first_tokens = self.layout(sequences)
        embeddings = self.transformer.embeddings(sequences)  # [tokens, hidden_size]
        hidden = self.transformer.encode(embeddings, sequences.pos_ids, layout, first_tokens)  # [examples, hidden_size]
        logits = self.logits(hidden)  # [examples, num_classes]
        predicted = F.one_hot(logits.detach().argmax(-1), self.heads.num_classes)  # [examples, num_classes]
        labelled = F.one_hot(tensor(batch.classes), self.heads.num_classes)  # [examples, num_classes]
        return {
            "cls_loss": Term(cross_entropies(logits, batch.classes).sum(), "examples", weight=1.0),
            "cls_acc": Term((predicted * labelled).sum(), "examples"),
            # Counts for each class. Precision and recall come from their sums over all the batches.
            "true_positives": Term((predicted * labelled).sum(0), per=""),
            "predicted": Term(predicted.sum(0), per="", addends=predicted),
            "labelled": Term(labelled.sum(0), per=""),
        }

    def layout(self, sequences: Sequences) -> tuple[Layout, Ints]:
        """Every token sees its whole sequence. Also returns the index of each sequence's first token."""
        return Layout.of(sequences, sequences.lengths), sequences.starts

    def logits(self, hidden: Tensor) -> Tensor:
        return self.cls_head(self.nsp_head(hidden))
