"""The one transformer under every model."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from paddle import Tensor, nn

from knover.config.model_config import ModelConfig
from knover.data.batch import Ints, Sequences
from knover.models.attention import Attention, MaskedAttention
from knover.models.experts import Experts
from knover.models.layers import FeedForward, Linear, Module, Steps, TransformerLayer, zeros
from knover.models.layout import Layout
from knover.models.rotary import RotaryAttention
from knover.runtime.tensors import tensor

LayerCalls = Sequence[partial[Tensor]]


def run_in_order(layers: LayerCalls, hidden: Tensor) -> Tensor:
    for layer in layers:
        hidden = layer(hidden)
    return hidden


def _mlp(config: ModelConfig, depth: int) -> Module:
    is_sparse = config.num_experts and depth >= config.num_dense_layers
    return Experts(config) if is_sparse else FeedForward(config, config.inner_hidden_size)


class Embeddings(Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()

        def table(rows: int) -> nn.Embedding | None:
            return nn.Embedding(rows, config.emb_size, weight_attr=zeros()) if rows else None

        self.token = nn.Embedding(config.vocab_size, config.emb_size, weight_attr=zeros())
        self.token_type = table(config.type_vocab_size)
        self.position = table(config.max_position_embeddings if config.position_type == "learned" else 0)
        self.role = table(config.role_type_size if config.use_role else 0)

    def forward(self, sequences: Sequences) -> Tensor:
        total: Tensor = self.token(tensor(sequences.token_ids))
        for table, ids in (
            (self.token_type, sequences.type_ids),
            (self.position, sequences.pos_ids),
            (self.role, sequences.role_ids),
        ):
            if table is not None and ids is not None:
                total = total + table(tensor(ids))
        return total


class Transformer(Module):
    """From embeddings, [tokens, emb_size], to the hidden states of the rows that are wanted."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self._config = config
        self.embeddings = Embeddings(config)
        self.mapping = Linear(config.emb_size, config.hidden_size) if config.emb_mapping_in else None
        self.before_layers = Steps.of(config.pre_encoder_cmd, config, config.embedding_dropout_prob)
        depths = range(0, config.num_hidden_layers, config.n_layer_per_block)
        self.layers = nn.LayerList([TransformerLayer(config, _mlp(config, depth)) for depth in depths])
        self.after_layers = Steps.of(config.preprocess_cmd, config)
        self.run_layers: Callable[[LayerCalls, Tensor], Tensor] = run_in_order
        """Replaced from outside to recompute activations."""
        self.own_config, self.own_part = config, (0, 1)
        """Replaced from outside when ranks divide the heads: with this rank's heads, and which part of how many."""

    def forward(self, embedded: Tensor, positions: Ints, attention: Attention, wanted: Ints) -> Tensor:
        """Rows beyond `positions`, such as Plato's slots, have none."""
        if self._config.position_type == "rotary":
            attention = RotaryAttention(
                attention, np.pad(positions, (0, len(embedded) - len(positions))), self.own_config
            )
        hidden = self.before_layers(embedded if self.mapping is None else self.mapping(embedded))
        calls = [
            partial(self.layers[depth // self._config.n_layer_per_block], attention=attention, depth=depth)
            for depth in range(self._config.num_hidden_layers)
        ]
        if not np.array_equal(wanted, np.arange(len(embedded))):
            calls[-1] = partial(calls[-1], attention=attention.only(wanted), wanted=wanted)
        return self.after_layers(self.run_layers(calls, hidden))

    def encode(self, embedded: Tensor, positions: Ints, layout: Layout, wanted: Ints) -> Tensor:
        dropout = self._config.attention_probs_dropout_prob if self.training else 0.0
        return self(embedded, positions, MaskedAttention(layout, self.own_config, dropout, self.own_part), wanted)
