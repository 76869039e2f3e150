"""PlatoKAG and its selector without their layers, which is all that a job on ONNX Runtime needs of them."""

from knover.checkpoint.base import SELECTOR
from knover.data.batch import Sequences
from knover.models.layout import Layout
from knover.models.outlines import GeneratorOutline, ModelOutline, OnnxHead
from knover.models.weight_shapes import Shapes, linear
from knover.tasks.kag.options import JointOptions


class SelectorOutline(ModelOutline):
    onnx_head = OnnxHead("", pooler="pooler")

    def layout(self, sequences: Sequences) -> Layout:
        return Layout.of(sequences, sequences.lengths)

    def weight_shapes(self) -> Shapes:
        return super().weight_shapes() | linear("pooler", self.config.hidden_size, self.config.hidden_size)


class KagOutline(GeneratorOutline):
    heads: JointOptions

    def weight_shapes(self) -> Shapes:
        shapes = super().weight_shapes()
        if self.heads.do_kag_training:
            selector = SelectorOutline(self.config, None, self.mask_id)
            shapes |= {SELECTOR + name: shape for name, shape in selector.weight_shapes().items()}
        return shapes
