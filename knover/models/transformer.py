"""The one transformer under every model."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from paddle import Tensor, nn

from knover.config.architecture import Architecture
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


def _mlp(shape: Architecture, depth: int) -> Module:
    is_sparse = shape.num_experts and depth >= shape.num_dense_layers
    return Experts(shape) if is_sparse else FeedForward(shape, shape.inner_hidden_size)


class Embeddings(Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()

        def table(rows: int) -> nn.Embedding | None:
            return nn.Embedding(rows, shape.emb_size, weight_attr=zeros()) if rows else None

        self.token = nn.Embedding(shape.vocab_size, shape.emb_size, weight_attr=zeros())
        self.token_type = table(shape.type_vocab_size)
        self.position = table(shape.max_position_embeddings if shape.position_type == "learned" else 0)
        self.role = table(shape.role_type_size if shape.use_role else 0)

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

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self._shape = shape
        self.embeddings = Embeddings(shape)
        self.mapping = Linear(shape.emb_size, shape.hidden_size) if shape.emb_mapping_in else None
        self.before_layers = Steps.of(shape.pre_encoder_cmd, shape, shape.embedding_dropout_prob)
        depths = range(0, shape.num_hidden_layers, shape.n_layer_per_block)
        self.layers = nn.LayerList([TransformerLayer(shape, _mlp(shape, depth)) for depth in depths])
        self.after_layers = Steps.of(shape.preprocess_cmd, shape)
        self.run_layers: Callable[[LayerCalls, Tensor], Tensor] = run_in_order
        """Replaced from outside to recompute activations."""
        self.own_shape, self.own_part = shape, (0, 1)
        """Replaced from outside when ranks divide the heads: with this rank's heads, and which part of how many."""

    def forward(self, embedded: Tensor, positions: Ints, attention: Attention, wanted: Ints) -> Tensor:
        """Rows beyond `positions`, such as Plato's slots, have none."""
        if self._shape.position_type == "rotary":
            attention = RotaryAttention(
                attention, np.pad(positions, (0, len(embedded) - len(positions))), self.own_shape
            )
        hidden = self.before_layers(embedded if self.mapping is None else self.mapping(embedded))
        calls = [
            partial(self.layers[depth // self._shape.n_layer_per_block], attention=attention, depth=depth)
            for depth in range(self._shape.num_hidden_layers)
        ]
        if not np.array_equal(wanted, np.arange(len(embedded))):
            calls[-1] = partial(calls[-1], attention=attention.only(wanted), wanted=wanted)
        return self.after_layers(self.run_layers(calls, hidden))

    def encode(self, embedded: Tensor, positions: Ints, layout: Layout, wanted: Ints) -> Tensor:
        dropout = self._shape.attention_probs_dropout_prob if self.training else 0.0
        return self(embedded, positions, MaskedAttention(layout, self.own_shape, dropout, self.own_part), wanted)
