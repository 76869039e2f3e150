"""The one transformer under every model."""

from collections.abc import Callable, Sequence
from functools import partial

from paddle import Tensor, nn

from knover.config.architecture import Architecture
from knover.data.batch import Sequences
from knover.models.attention import Attention, Layout, MaskedAttention
from knover.models.layers import Module, Steps, TransformerLayer, linear, zeros
from knover.runtime.tensors import tensor

LayerCalls = Sequence[Callable[[Tensor], Tensor]]


def run_in_order(layers: LayerCalls, hidden: Tensor) -> Tensor:
    for layer in layers:
        hidden = layer(hidden)
    return hidden


class Embeddings(Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.token = nn.Embedding(shape.vocab_size, shape.emb_size, weight_attr=zeros())
        self.token_type = nn.Embedding(shape.type_vocab_size, shape.emb_size, weight_attr=zeros())
        self.position = nn.Embedding(shape.max_position_embeddings, shape.emb_size, weight_attr=zeros())
        self.role = nn.Embedding(shape.role_type_size, shape.emb_size, weight_attr=zeros()) if shape.use_role else None

    def forward(self, sequences: Sequences) -> Tensor:
        summed = self.token(tensor(sequences.token_ids)) + self.token_type(tensor(sequences.type_ids))
        total: Tensor = summed + self.position(tensor(sequences.pos_ids))
        if self.role is not None and sequences.role_ids is not None:
            total = total + self.role(tensor(sequences.role_ids))
        return total


class Transformer(Module):
    """From embeddings, [tokens, emb_size], to hidden states, [tokens, hidden_size]."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self._shape = shape
        self.embeddings = Embeddings(shape)
        self.mapping = linear(shape.emb_size, shape.hidden_size) if shape.emb_mapping_in else None
        self.before_layers = Steps.of(shape.pre_encoder_cmd, shape)
        distinct_layers = shape.num_hidden_layers // shape.n_layer_per_block
        self.layers = nn.LayerList([TransformerLayer(shape) for _ in range(distinct_layers)])
        self.after_layers = Steps.of(shape.preprocess_cmd, shape)
        self.run_layers: Callable[[LayerCalls, Tensor], Tensor] = run_in_order
        """Replaced from outside to recompute activations."""

    def forward(self, embedded: Tensor, attention: Attention) -> Tensor:
        hidden = self.before_layers(embedded if self.mapping is None else self.mapping(embedded))
        calls = [
            partial(self.layers[depth // self._shape.n_layer_per_block], attention=attention, depth=depth)
            for depth in range(self._shape.num_hidden_layers)
        ]
        return self.after_layers(self.run_layers(calls, hidden))

    def encode(self, embedded: Tensor, layout: Layout) -> Tensor:
        dropout = self._shape.attention_probs_dropout_prob if self.training else 0.0
        return self(embedded, MaskedAttention(layout, self._shape.num_attention_heads, dropout))
