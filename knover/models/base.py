"""What every model provides."""

from typing import Any, NamedTuple

from paddle import Tensor, nn

from knover.config.model_config import ModelConfig
from knover.data.batch import Ints, Sequences
from knover.models.cross_entropy import chunked_cross_entropy
from knover.models.outlines import ModelOutline
from knover.models.transformer import Transformer
from knover.models.weight_shapes import Shapes


class Term(NamedTuple):
    """A sum over a batch. The metric is this over a count; the loss is the metrics' weighted sum."""

    total: Tensor
    per: str
    """The count that the total is divided by: a key of the batch's `counts`.

    If it is empty, the total is no metric itself. It may then be a vector, and the task computes metrics from it.
    """
    weight: float = 0.0
    addends: Tensor | None = None
    """For lm_loss: each label's loss, so that evaluation can report each example's."""


class DialogueModel(nn.Layer, ModelOutline):
    """A transformer and heads. Calling it with a Batch gives a Term for each metric."""

    def __init__(self, config: ModelConfig, heads: Any, mask_id: int | None) -> None:
        nn.Layer.__init__(self)
        ModelOutline.__init__(self, config, heads, mask_id)
        self.transformer = Transformer(config)
        self.cross_entropy = chunked_cross_entropy
        """Wrapped from outside where ranks divide the tokens."""
        self.weights_elsewhere: Shapes = {}
        """The shapes of the weights that a layout has taken out of this rank's model, because other ranks hold them."""

    def weight_shapes(self) -> Shapes:
        return {name: tuple(weight.shape) for name, weight in self.named_parameters()}

    def embed(self, sequences: Sequences, latent_ids: Ints) -> Tensor:
        """The transformer's input, [tokens, emb_size]. A model with latent values appends a token for each."""
        return self.transformer.embeddings(sequences)

    def logits(self, hidden: Tensor) -> Tensor:
        """Apply the head that inference uses: [tokens, hidden_size] -> [tokens, outputs]."""
        raise NotImplementedError

    def transformers(self) -> list[Transformer]:
        """`transformer`, and any other that the model has, such as PlatoKAG's selector."""
        return [layer for layer in self.sublayers() if isinstance(layer, Transformer)]

    def trainable(self) -> dict[str, Any]:
        return {name: weight for name, weight in self.named_parameters() if not weight.stop_gradient}

    @property
    def token_embeddings(self) -> Tensor:
        return self.transformer.embeddings.token.weight
