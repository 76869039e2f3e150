"""The classifier: a transformer, a pooler on its first token, and a linear layer with an output for each class."""

import paddle.nn.functional as F
from paddle import Tensor

from knover.config.model_config import ModelConfig
from knover.models.base import DialogueModel, Term
from knover.models.heads import Pooler, cross_entropies
from knover.models.layers import Linear
from knover.runtime.tensors import tensor
from knover.tasks.classification.options import ClassifierOptions
from knover.tasks.classification.outline import ClassifierOutline, LabelledBatch


class Classifier(DialogueModel, ClassifierOutline):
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

    def logits(self, hidden: Tensor) -> Tensor:
        return self.cls_head(self.nsp_head(hidden))
