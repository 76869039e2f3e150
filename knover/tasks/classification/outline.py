"""The classifier's batch, and the model without its layers. Importing this does not load Paddle."""

from dataclasses import dataclass

from knover.data.batch import Ints, Sequences
from knover.models.layout import Layout
from knover.models.outlines import ModelOutline, OnnxHead
from knover.models.weight_shapes import Shapes, linear
from knover.tasks.classification.options import ClassifierOptions


@dataclass(frozen=True)
class LabelledBatch:
    sequences: Sequences
    classes: Ints
    """[examples]: the index of each one's label."""

    @property
    def counts(self) -> dict[str, int]:
        return {"examples": len(self.classes)}


class ClassifierOutline(ModelOutline):
    heads: ClassifierOptions
    onnx_head = OnnxHead("cls_head", pooler="nsp_head.pooler")

    def layout(self, sequences: Sequences) -> tuple[Layout, Ints]:
        """Every token sees its whole sequence. Also returns the index of each sequence's first token."""
        return Layout.of(sequences, sequences.lengths), sequences.starts

    def weight_shapes(self) -> Shapes:
        width = self.config.hidden_size
        head = linear("nsp_head.pooler", width, width) | linear("cls_head", width, self.heads.num_classes)
        return super().weight_shapes() | head
