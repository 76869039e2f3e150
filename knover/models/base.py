"""What every model provides."""

from typing import Any, ClassVar, NamedTuple

from paddle import Tensor, nn

from knover.config.model_config import ModelConfig
from knover.data.batch import Ints, Sequences
from knover.models.transformer import Transformer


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


class OnnxHead(NamedTuple):
    """What a model's `logits` computes, by the names of its modules, so that the ONNX back end can do the same."""

    output_layer: str
    """A VocabularyHead or, after a pooler, a Linear with any number of outputs. Empty: the hidden states."""
    pooler: str | None = None
    """A Linear, which is followed by the activation pooler_act."""
    unused: tuple[str, ...] = ()
    """The starts of the names of the weights that inference does not need. Any other unread weight is an error."""


class DialogueModel(nn.Layer):
    """A transformer and heads. Calling it with a Batch gives a Term for each metric."""

    onnx_head: ClassVar[OnnxHead | None] = None
    """Without one, the model runs only on Paddle."""

    def __init__(self, config: ModelConfig, heads: Any, mask_id: int | None) -> None:
        """`heads` holds the options that the model's spec declares, or is None if it declares none."""
        super().__init__()
        self.config = config
        self.heads = heads
        self.mask_id = mask_id
        self.transformer = Transformer(config)
        self.weights_elsewhere: dict[str, tuple[int, ...]] = {}
        """The shapes of the weights that a layout has taken out of this rank's model, because other ranks hold them."""

    @property
    def shape(self) -> ModelConfig:
        """The earlier name of `config`, which plugins may still use."""
        return self.config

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
