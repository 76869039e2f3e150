"""The one transformer under every model."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import paddle
from paddle import Tensor, nn

from knover.config.model_config import ModelConfig
from knover.data.batch import Ints, Sequences
from knover.models.attention import Attention, KeyValues, MaskedAttention, Rotations, SelfAttention, without_cache
from knover.models.experts import Experts
from knover.models.latent_attention import CachedLatents, LatentAttention
from knover.models.layers import FeedForward, Linear, Module, Steps, zeros
from knover.models.layout import Layout
from knover.models.rotary import Rotary, has_local_rope
from knover.runtime.attention import Settings
from knover.runtime.tensors import tensor

LayerCalls = Sequence[partial[Tensor]]
"""Each layer with all its arguments but the hidden states."""


def run_in_order(layers: LayerCalls, hidden: Tensor) -> Tensor:
    for layer in layers:
        hidden = layer(hidden)
    return hidden


class Embeddings(Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()

        def table(rows: int) -> nn.Embedding | None:
            return nn.Embedding(rows, config.emb_size, weight_attr=zeros()) if rows else None

        self.token = nn.Embedding(config.vocab_size, config.emb_size, weight_attr=zeros())
        self.token_type = table(config.type_vocab_size)
        self.position = table(config.max_position_embeddings if config.position_type == "learned" else 0)
        self.role = table(config.role_type_size if config.use_role else 0)
        self._token_scale = math.sqrt(config.emb_size) if config.scale_embeddings else None

    def forward(self, sequences: Sequences) -> Tensor:
        """[tokens, emb_size]"""
        total = self.of_tokens(sequences.token_ids)
        for table, ids in (
            (self.token_type, sequences.type_ids),
            (self.position, sequences.pos_ids),
            (self.role, sequences.role_ids),
        ):
            if table is not None and ids is not None:
                total = total + table(tensor(ids))
        return total

    def of_tokens(self, token_ids: Ints) -> Tensor:
        """Without type, position or role."""
        embedded: Tensor = self.token(tensor(token_ids))
        return embedded if self._token_scale is None else embedded * self._token_scale


class TransformerLayer(Module):
    def __init__(self, config: ModelConfig, depth: int) -> None:
        super().__init__()
        self.before_attention = Steps.of(config.preprocess_cmd, config)
        self.attention = LatentAttention(config) if config.multi_latent_attention else SelfAttention(config)
        self.after_attention = Steps.of(config.postprocess_cmd, config)
        self.before_mlp = Steps.of(config.preprocess_cmd, config)
        self.mlp = Experts(config) if config.has_experts(depth) else FeedForward(config, config.inner_hidden_size)
        self.after_mlp = Steps.of(config.postprocess_cmd, config)

    def forward(
        self, hidden: Tensor, attention: Attention, depth: int, rotations: Rotations | None, wanted: Tensor | None
    ) -> Tensor:
        """`hidden` is [tokens, hidden_size]. With `wanted`, the other tokens give keys and values, and no output."""
        attended = self.attention(self.before_attention(hidden), attention, depth, rotations, wanted)
        residual = hidden if wanted is None else paddle.gather(hidden, wanted)
        hidden = self.after_attention(attended, residual)
        return self.after_mlp(self.mlp(self.before_mlp(hidden)), hidden)


class Transformer(Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self._config = config
        self.embeddings = Embeddings(config)
        self.mapping = Linear(config.emb_size, config.hidden_size) if config.emb_mapping_in else None
        self.before_layers = Steps.of(config.pre_encoder_cmd, config, config.embedding_dropout_prob)
        depths = range(0, config.num_hidden_layers, config.n_layer_per_block)
        self.layers = nn.LayerList([TransformerLayer(config, depth) for depth in depths])
        self.after_layers = Steps.of(config.preprocess_cmd, config)
        self.run_layers: Callable[[LayerCalls, Tensor], Tensor] = run_in_order
        """Replaced from outside to recompute activations."""
        self.own_config, self.own_part = config, (0, 1)
        """Tensor parallelism replaces these: with this rank's numbers of heads, and with (mp_rank, mp_degree)."""

    def forward(
        self, embedded: Tensor, positions: Ints, layout: Layout, wanted: Ints, kv_cache: KeyValues | None = None
    ) -> Tensor:
        """From embeddings, [tokens, emb_size], to the hidden states of the `wanted` tokens, [wanted, hidden_size].

        Plato's latent tokens come last. They have no entry in `positions`, and are at position 0.
        """
        positions = np.pad(positions, (0, len(embedded) - len(positions)))
        settings, attention_class = self.attention_settings(), MaskedAttention
        if kv_cache and self._config.multi_latent_attention:
            settings, attention_class = CachedLatents.settings(self._config, settings), CachedLatents
        key_values = kv_cache or without_cache(layout)
        layers = self.layer_calls(positions, layout, wanted, key_values, settings, attention_class)
        hidden = self.before_layers(embedded if self.mapping is None else self.mapping(embedded))
        return self.after_layers(self.run_layers(layers, hidden))

    def encode(self, embedded: Tensor, positions: Ints, layout: Layout, wanted: Ints) -> Tensor:
        """`forward`, without a cache. Context parallelism replaces it."""
        return self(embedded, positions, layout, wanted)

    def layer_calls(
        self,
        positions: Ints,
        layout: Layout,
        wanted: Ints,
        key_values: KeyValues,
        settings: Settings,
        attention_class: type[MaskedAttention] = MaskedAttention,
    ) -> LayerCalls:
        """Masks, rotations and indices go to the device here, once for all layers, which then never wait for the host.

        Only the last layer can skip the tokens that are not wanted: the others supply the next layer's keys.
        """
        config = self._config

        @cache
        def attention(window: int, only_wanted: bool) -> Attention:
            return attention_class(layout.only(wanted) if only_wanted else layout, key_values, window, settings)

        @cache
        def rotary(is_local: bool, only_wanted: bool) -> Rotary:
            tokens = wanted if only_wanted else slice(None)
            return Rotary(config, is_local, positions[tokens], layout.sequence_lengths(positions)[tokens])

        is_all_wanted = np.array_equal(wanted, np.arange(len(positions)))
        calls = []
        for depth in range(config.num_hidden_layers):
            only_wanted = depth == config.num_hidden_layers - 1 and not is_all_wanted
            rotations = None
            if config.is_rotary(depth):
                is_local = has_local_rope(config, depth)
                rotations = Rotations(query=rotary(is_local, only_wanted), key=rotary(is_local, False))
            call = partial(
                self.layers[depth // config.n_layer_per_block],
                attention=attention(config.window(depth), only_wanted),
                depth=depth,
                rotations=rotations,
                wanted=tensor(wanted) if only_wanted else None,
            )
            calls.append(call)
        return calls

    def attention_settings(self) -> Settings:
        config = self.own_config
        mp_rank, mp_degree = self.own_part
        return Settings(
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            key_size=config.key_size,
            value_size=config.value_size,
            scale=config.attention_scale,
            softcap=config.attention_softcap,
            dropout=config.attention_probs_dropout_prob if self.training else 0.0,
            mp_rank=mp_rank,
            mp_degree=mp_degree,
        )
