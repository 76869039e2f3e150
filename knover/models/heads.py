"""From hidden states to logits."""

from collections.abc import Callable

import paddle.nn.functional as F
from paddle import Tensor

from knover.config.model_config import ModelConfig
from knover.data.batch import Ints
from knover.models import narrow_products
from knover.models.layers import Linear, Module, Steps, activation, zeros
from knover.models.outlines import HEAD_EPSILON
from knover.runtime import kernels
from knover.runtime.tensors import tensor


class VocabularyHead(Module):
    """The output layer. With weight_sharing it has no matrix of its own, and uses the token table."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self._activation = activation(config)
        self._softcap = config.final_logit_softcap
        self.dense = Linear(config.hidden_size, config.emb_size) if config.head_transform else None
        if config.head_transform:
            self.steps = Steps(config.post_cls_cmd, config.emb_size, HEAD_EPSILON, 0.0, config.norm_type)
        self.weight = (
            None if config.weight_sharing else self.create_parameter([config.emb_size, config.vocab_size], zeros())
        )
        self.bias = self.create_parameter([config.vocab_size], is_bias=True) if config.cls_bias else None
        self.adjust_logits: Callable[[Tensor, Tensor], Tensor] | None = None
        """Set from outside to train added tokens beside LoRA. It takes the hidden states and the logits."""

    def forward(self, hidden: Tensor, token_embeddings: Tensor) -> Tensor:
        """[tokens, hidden_size] -> [tokens, vocab_size]"""
        if self.dense is not None:
            hidden = self.steps(self._activation(self.dense(hidden)))  # [tokens, emb_size]
        if self.weight is None:
            logits = narrow_products.project_onto_table(hidden, token_embeddings)
        else:
            logits = narrow_products.linear(hidden, self.weight, None)
        if self.adjust_logits:
            logits = self.adjust_logits(hidden, logits)
        if self.bias is not None:
            logits = kernels.add_bias(logits, self.bias)
        if self._softcap:
            logits = F.tanh(logits.astype("float32") / self._softcap) * self._softcap
        return logits


class Pooler(Module):
    """The dense layer between a sequence's pooled token and a classifier."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self._activation: Callable[[Tensor], Tensor] = getattr(F, config.pooler_act)
        self.pooler = Linear(config.hidden_size, config.hidden_size)

    def forward(self, hidden: Tensor) -> Tensor:
        """[sequences, hidden_size] to the same."""
        return self._activation(self.pooler(hidden))


class PairHead(Pooler):
    """Two logits: the reply does not fit its context (0), or does (1)."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.classifier = Linear(config.hidden_size, 2)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.classifier(super().forward(hidden))


def cross_entropies(logits: Tensor, labels: Ints) -> Tensor:
    """Each example's loss, from [examples, classes]. For a whole vocabulary, see cross_entropy.py."""
    return F.cross_entropy(logits.astype("float32"), tensor(labels), reduction="none")


def count_correct(logits: Tensor, labels: Ints) -> Tensor:
    return (logits.detach().argmax(-1) == tensor(labels)).astype("float32").sum()
