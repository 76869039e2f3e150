"""Llama, and `LlamaLike`: the config keys and the weights that most current decoders share with it."""

from collections.abc import Mapping
from typing import Any, ClassVar

from knover.checkpoint.families.family import Family, HubTensor, Json, layer, linear
from knover.config.hub_config import HubConfig
from knover.config.hub_rope import read_rope, rope_settings, write_rope
from knover.config.model_config import CAUSAL_DECODER, ModelConfig

# The hub's key for each of ours.
_SIZE_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "inner_hidden_size": "intermediate_size",
    "num_hidden_layers": "num_hidden_layers",
    "num_attention_heads": "num_attention_heads",
    "epsilon": "rms_norm_eps",
    "initializer_range": "initializer_range",
}


class LlamaLike(Family):
    """A pre-norm decoder with RMS norms, rotary positions, a gated MLP and no biases."""

    body_prefix = "model."
    ignored_tensors = r"rotary_emb\.inv_freq$|^lm_head\.weight$"
    defaults: ClassVar[Json] = {
        "hidden_act": "silu",
        "initializer_range": 0.02,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
    }
    activation_key = "hidden_act"
    has_partial_rotary = False
    had_remote_code = False
    """Its publisher's configs name code of their own in auto_map, which transformers has since taken over."""

    def read_config(self, hub: HubConfig) -> Json:
        hub.ignore("pretraining_tp")
        if self.had_remote_code:
            hub.ignore("auto_map")
        else:
            hub.expect(auto_map=None)
        rope = read_rope(self.rope_settings(hub), hub)
        if rope["partial_rotary_factor"] != 1 and not self.has_partial_rotary:
            hub.refuse("partial_rotary_factor", rope["partial_rotary_factor"])
        return {
            **CAUSAL_DECODER,
            **{ours: hub.require(theirs) for ours, theirs in _SIZE_KEYS.items()},
            **rope,
            "num_key_value_heads": hub.get("num_key_value_heads"),
            "key_size": hub.get("head_dim"),
            "value_size": hub.get("head_dim"),
            "hidden_act": hub.activation(self.activation_key),
            "hidden_dropout_prob": 0.0,
            "attention_probs_dropout_prob": hub.get("attention_dropout", 0.0),
            "norm_type": "rms_norm",
            "gated_mlp": True,
            "qkv_bias": False,
            "attention_output_bias": False,
            "mlp_bias": False,
            "weight_sharing": hub.get("tie_word_embeddings", False),
        }

    def rope_settings(self, hub: HubConfig) -> Json:
        return rope_settings(hub)

    def write_config(self, config: ModelConfig, hub: Json) -> None:
        hub.update({theirs: getattr(config, ours) for ours, theirs in _SIZE_KEYS.items()})
        hub[self.activation_key] = "gelu_pytorch_tanh" if config.hidden_act == "gelu_new" else config.hidden_act
        hub["num_key_value_heads"] = config.num_key_value_heads
        hub["head_dim"] = config.key_size
        hub["attention_dropout"] = config.attention_probs_dropout_prob
        hub["tie_word_embeddings"] = config.weight_sharing
        write_rope(config, hub)

    def tensors(self, config: ModelConfig, hub: Mapping[str, Any]) -> dict[str, HubTensor]:
        tensors = {"transformer.embeddings.token.weight": HubTensor("embed_tokens.weight")}
        for depth in range(config.num_hidden_layers):
            tensors |= self.layer_tensors(config, f"transformer.layers.{depth}", f"layers.{depth}")
        tensors |= layer("transformer.after_layers.norm", "norm")
        if not config.weight_sharing:
            tensors["lm_head.weight"] = HubTensor("lm_head.weight", is_transposed=True, is_in_head=True)
        return tensors

    def layer_tensors(self, config: ModelConfig, ours: str, theirs: str) -> dict[str, HubTensor]:
        """The tensors of one layer, whose names begin with `ours` and `theirs`."""
        return {
            **layer(f"{ours}.before_attention.norm", f"{theirs}.input_layernorm"),
            **linear(f"{ours}.attention.query", f"{theirs}.self_attn.q_proj"),
            **linear(f"{ours}.attention.key", f"{theirs}.self_attn.k_proj"),
            **linear(f"{ours}.attention.value", f"{theirs}.self_attn.v_proj"),
            **linear(f"{ours}.attention.output", f"{theirs}.self_attn.o_proj"),
            **layer(f"{ours}.attention.query_norm", f"{theirs}.self_attn.q_norm"),
            **layer(f"{ours}.attention.key_norm", f"{theirs}.self_attn.k_norm"),
            **layer(f"{ours}.before_mlp.norm", f"{theirs}.post_attention_layernorm"),
            **mlp_tensors(f"{ours}.mlp", f"{theirs}.mlp"),
        }


def mlp_tensors(ours: str, theirs: str) -> dict[str, HubTensor]:
    return {
        **linear(f"{ours}.gate", f"{theirs}.gate_proj"),
        **linear(f"{ours}.up", f"{theirs}.up_proj"),
        **linear(f"{ours}.down", f"{theirs}.down_proj"),
    }


def read_attention_bias(hub: HubConfig) -> Json:
    has_bias = hub.get("attention_bias", False)
    return {"qkv_bias": has_bias, "attention_output_bias": has_bias}


class Llama(LlamaLike):
    model_type = "llama"
    class_prefix = "Llama"
    gguf_architecture = "llama"
    gguf_interleaves_rope = True

    def read_config(self, hub: HubConfig) -> Json:
        hub.expect(rope_interleaved=False)
        hub.ignore("is_llama_config")
        return super().read_config(hub) | read_attention_bias(hub) | {"mlp_bias": hub.get("mlp_bias", False)}

    def write_config(self, config: ModelConfig, hub: Json) -> None:
        super().write_config(config, hub)
        hub["attention_bias"] = config.qkv_bias
        hub["mlp_bias"] = config.mlp_bias


FAMILY = Llama()
