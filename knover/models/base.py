"""What every model provides."""

from typing import Any, NamedTuple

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
    """Of lm_loss: each label's share, so that evaluation can tell the rows apart."""


class DialogueModel(nn.Layer):
    """A transformer and heads. Calling it with a Batch gives a Term for each metric."""

    def __init__(self, config: ModelConfig, heads: Any, mask_id: int | None) -> None:
        """`heads` holds the options that the model's spec declares, or is None if it declares none."""
        super().__init__()
        self.config = config
        self.heads = heads
        self.mask_id = mask_id
        self.transformer = Transformer(config)

    @property
    def shape(self) -> ModelConfig:
        """The earlier name of `config`, which plugins may still use."""
        return self.config

    def embed(self, sequences: Sequences, latent_ids: Ints) -> Tensor:
        """The transformer's input: a row for each token, then one for each latent value, if the model has any."""
        return self.transformer.embeddings(sequences)

    def logits(self, hidden: Tensor) -> Tensor:
        """Of the head that inference uses."""
        raise NotImplementedError

    def trainable(self) -> dict[str, Any]:
        return {name: weight for name, weight in self.named_parameters() if not weight.stop_gradient}

    @property
    def token_embeddings(self) -> Tensor:
        return self.transformer.embeddings.token.weight
