"""Multi-head latent attention, from DeepSeek-V2: all the heads' keys and values come from one small vector per token.

A head's key has two parts. The first is made from the latent vector, as its value is, and has no position. The second
is rotated, and is the same for all heads. So a cache needs only the latent vector and that rotary key.
"""

import paddle
from paddle import Tensor

from knover.config.model_config import ModelConfig
from knover.models.attention import Attention, MaskedAttention, Rotations
from knover.models.layers import Linear, Module, Norm
from knover.runtime.attention import Settings

LATENT_EPSILON = 1e-6
"""Of the two latent norms. transformers fixes it, whatever the model's other norms have."""


class CachedLatents(MaskedAttention):
    """Attention over a compressed cache: one key head, whose entries are a latent vector and a rotary key.

    The entries serve as the values too. Cutting off their rotary part would copy the cache at every step.
    """

    @staticmethod
    def settings(config: ModelConfig, expanded: Settings) -> Settings:
        return expanded._replace(kv_heads=1, key_size=config.cached_values, value_size=config.cached_values)


class SharedKey(Module):
    """A module of its own, so that tensor parallelism can add up the gradients that the ranks' heads give the key."""

    def forward(self, rotary_key: Tensor, heads: int) -> Tensor:
        """[tokens, 1, size] -> [tokens, heads, size]"""
        return paddle.tile(rotary_key, [1, heads, 1])


class LatentAttention(Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self._rank, self._rotary_size = config.kv_lora_rank, config.qk_rope_head_dim
        self._plain_size, self._value_size = config.key_size - config.qk_rope_head_dim, config.value_size
        heads, query_rank = config.num_attention_heads, config.q_lora_rank

        def norm(width: int) -> Norm | None:
            return Norm(width, LATENT_EPSILON, config.norm_type) if width and config.qk_norm else None

        self.query_down = Linear(config.hidden_size, query_rank, config.qkv_bias) if query_rank else None
        self.query_norm = norm(query_rank)
        self.query = Linear(query_rank or config.hidden_size, heads * config.key_size, bias=False)
        self.kv_down = Linear(config.hidden_size, self._rank + self._rotary_size, config.qkv_bias)
        self.kv_norm = norm(self._rank)
        self.kv_up = Linear(self._rank, heads * (self._plain_size + self._value_size), bias=False)
        self.shared_key = SharedKey()
        self.output = Linear(heads * config.value_size, config.hidden_size, config.attention_output_bias)
        self._frozen_kv_up: tuple[Tensor, Tensor] | None = None

    def forward(
        self, hidden: Tensor, attention: Attention, depth: int, rotations: Rotations | None, wanted: Tensor | None
    ) -> Tensor:
        """`hidden` is [tokens, hidden_size]. With `wanted`, only those tokens have queries, and so outputs."""
        query = self._queries(hidden if wanted is None else paddle.gather(hidden, wanted))
        plain_query, rotary_query = paddle.split(query, [self._plain_size, self._rotary_size], axis=2)
        latent, rotary_key = paddle.split(self.kv_down(hidden), [self._rank, self._rotary_size], axis=1)
        if self.kv_norm is not None:
            latent = self.kv_norm(latent)  # [tokens, rank]
        rotary_key = rotary_key.unsqueeze(1)  # [tokens, 1, rotary_size]
        if rotations is not None:
            rotary_query, rotary_key = rotations.query(rotary_query), rotations.key(rotary_key)

        attend = self._attend_to_latents if isinstance(attention, CachedLatents) else self._attend_to_heads
        output = attend(attention, depth, plain_query, rotary_query, latent, rotary_key)  # [tokens, heads, value_size]
        return self.output(output.reshape([len(query), -1]))

    def _queries(self, hidden: Tensor) -> Tensor:
        """[tokens, heads, key_size]. The number of heads is left open, because tensor parallelism divides them."""
        if self.query_down is not None:
            hidden = self.query_down(hidden)
        if self.query_norm is not None:
            hidden = self.query_norm(hidden)
        return self.query(hidden).reshape([len(hidden), -1, self._plain_size + self._rotary_size])

    def _attend_to_heads(
        self, attention: Attention, depth: int, query: Tensor, rotary_query: Tensor, latent: Tensor, rotary_key: Tensor
    ) -> Tensor:
        """Without a cache: make each head's keys and values, and attend as usual."""
        key, value = self._keys_and_values(latent)
        key = paddle.concat([key, self.shared_key(rotary_key, key.shape[1]).astype(key.dtype)], axis=2)
        return attention(depth, paddle.concat([query, rotary_query], axis=2), key, value)

    def _attend_to_latents(
        self, attention: Attention, depth: int, query: Tensor, rotary_query: Tensor, latent: Tensor, rotary_key: Tensor
    ) -> Tensor:
        """With a cache: apply kv_up to the few queries and outputs, and not to the many cached tokens."""
        key_up, value_up = self._kv_up_by_head()
        query = _multiply_by_head(query, key_up)  # [tokens, heads, rank]
        query = paddle.concat([query, rotary_query.astype(query.dtype)], axis=2)
        entry = paddle.concat([latent.unsqueeze(1).astype(rotary_key.dtype), rotary_key], axis=2)
        mixed_latents = attention(depth, query, entry, entry)[:, :, : self._rank]
        return _multiply_by_head(mixed_latents, value_up)

    def _keys_and_values(self, latent: Tensor) -> list[Tensor]:
        """[tokens, heads, plain_size] and [tokens, heads, value_size]"""
        both = self.kv_up(latent).reshape([len(latent), -1, self._plain_size + self._value_size])
        return paddle.split(both, [self._plain_size, self._value_size], axis=2)

    def _kv_up_by_head(self) -> tuple[Tensor, Tensor]:
        """[heads, plain_size, rank] and [heads, rank, value_size]"""
        if self._frozen_kv_up is not None:
            return self._frozen_kv_up
        # The product with the identity is the matrix itself, however it is adapted, quantised or split between ranks.
        key_up, value_up = self._keys_and_values(paddle.eye(self._rank))
        matrices = key_up.transpose([1, 2, 0]).contiguous(), value_up.transpose([1, 0, 2]).contiguous()
        if all(weight.stop_gradient for weight in self.kv_up.parameters()):
            self._frozen_kv_up = matrices
        return matrices


def _multiply_by_head(states: Tensor, matrices: Tensor) -> Tensor:
    """[tokens, heads, inputs] and [heads, inputs, outputs] -> [tokens, heads, outputs]"""
    product: Tensor = states.transpose([1, 0, 2]) @ matrices
    return product.transpose([1, 0, 2])
