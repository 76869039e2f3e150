"""Llama, Qwen2 and GPT-2."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from knover.checkpoint.base import Array
from knover.checkpoint.hugging_face.family import Config, Family, Source, module, transposed
from knover.config.model_config import CAUSAL_DECODER

LLAMA_3_KEYS = {
    "rope_factor": "factor",
    "rope_low_freq_factor": "low_freq_factor",
    "rope_high_freq_factor": "high_freq_factor",
    "rope_original_positions": "original_max_position_embeddings",
}
SAME_IN_LLAMA = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size", "max_position_embeddings")
GPT2_KEYS = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "vocab_size": "vocab_size",
    "max_position_embeddings": "n_positions",
}


def _llama(config: Config) -> dict[str, Any]:
    config.insist(quantization_config=None, auto_map=None, partial_rotary_factor=1, rope_interleaved=False)
    config.ignore(("pretraining_tp", "is_llama_config"))
    has_bias = config.get("attention_bias", False)
    return {
        **CAUSAL_DECODER,
        **{key: config.need(key) for key in SAME_IN_LLAMA},
        **_rotary(config),
        "inner_hidden_size": config.need("intermediate_size"),
        "num_key_value_heads": config.get("num_key_value_heads"),
        "key_size": config.get("head_dim"),
        "value_size": config.get("head_dim"),
        "hidden_act": config.activation("hidden_act", "silu"),
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": config.get("attention_dropout", 0.0),
        "initializer_range": config.get("initializer_range", 0.02),
        "epsilon": config.get("rms_norm_eps", 1e-6),
        "norm_type": "rms_norm",
        "gated_mlp": True,
        "qkv_bias": has_bias,
        "attention_output_bias": has_bias,
        "mlp_bias": config.get("mlp_bias", False),
        "weight_sharing": config.get("tie_word_embeddings", False),
    }


def _rotary(config: Config) -> dict[str, Any]:
    """transformers 5 has rope_parameters where earlier releases had rope_theta and rope_scaling."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    theta = config.get("rope_parameters", {}).get("rope_theta", config.get("rope_theta", 10000.0))
    rope = Config({"rope_theta": theta, **config.get(key, {})})
    kind = rope.get("rope_type", rope.get("type", "default"))
    keys = {"position_type": "rotary", "rope_theta": rope.get("rope_theta")}
    rope.insist(partial_rotary_factor=1)
    if kind == "llama3":
        keys |= {ours: rope.need(theirs) for ours, theirs in LLAMA_3_KEYS.items()}
    elif kind != "default":
        rope.refuse("rope_type", kind)
    config.problems += [f"in {key}, {problem}" for problem in rope.problems]
    return keys


def _qwen2(config: Config) -> dict[str, Any]:
    config.insist(use_sliding_window=False, use_mrope=False)
    config.ignore(("sliding_window", "max_window_layers"))
    if other_kinds := set(config.get("layer_types", ())) - {"full_attention"}:
        config.refuse("layer_types", sorted(other_kinds))
    return _llama(config) | {"qkv_bias": True, "attention_output_bias": False, "mlp_bias": False}


def _llama_sources(keys: Mapping[str, Any], _config: Mapping[str, Any]) -> dict[str, Source]:
    sources = {"transformer.embeddings.token.weight": Source("embed_tokens.weight"), **_output_layer(keys)}
    sources |= module("transformer.after_layers.norm", "norm")
    for index in range(keys["num_hidden_layers"]):
        ours, theirs = f"transformer.layers.{index}", f"layers.{index}"
        sources |= module(f"{ours}.before_attention.norm", f"{theirs}.input_layernorm")
        sources |= module(f"{ours}.before_mlp.norm", f"{theirs}.post_attention_layernorm")
        for name in ("query", "key", "value", "output"):
            sources |= module(f"{ours}.attention.{name}", f"{theirs}.self_attn.{name[0]}_proj", is_transposed=True)
        for name in ("gate", "up", "down"):
            sources |= module(f"{ours}.mlp.{name}", f"{theirs}.mlp.{name}_proj", is_transposed=True)
    return sources


def _gpt2(config: Config) -> dict[str, Any]:
    config.insist(quantization_config=None, auto_map=None, add_cross_attention=False)
    config.insist(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
    config.ignore(("n_ctx", "reorder_and_upcast_attn", *(key for key in config.content if key.startswith("summary_"))))
    return {
        **CAUSAL_DECODER,
        **{ours: config.need(theirs) for ours, theirs in GPT2_KEYS.items()},
        "inner_hidden_size": config.get("n_inner"),
        "hidden_act": config.activation("activation_function", "gelu_new"),
        "hidden_dropout_prob": config.get("resid_pdrop", 0.1),
        "embedding_dropout_prob": config.get("embd_pdrop", 0.1),
        "attention_probs_dropout_prob": config.get("attn_pdrop", 0.1),
        "initializer_range": config.get("initializer_range", 0.02),
        "epsilon": config.get("layer_norm_epsilon", 1e-5),
        "weight_sharing": config.get("tie_word_embeddings", True),
    }


def _gpt2_sources(keys: Mapping[str, Any], _config: Mapping[str, Any]) -> dict[str, Source]:
    sources = {
        "transformer.embeddings.token.weight": Source("wte.weight"),
        "transformer.embeddings.position.weight": Source("wpe.weight"),
        **module("transformer.after_layers.norm", "ln_f"),
        **_output_layer(keys),
    }
    modules = {
        "before_attention.norm": "ln_1",
        "attention.output": "attn.c_proj",
        "before_mlp.norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
    }
    for index in range(keys["num_hidden_layers"]):
        layer = f"transformer.layers.{index}"
        for ours, theirs in modules.items():
            sources |= module(f"{layer}.{ours}", f"h.{index}.{theirs}")
        for third, name in enumerate(("query", "key", "value")):
            for kind in ("weight", "bias"):
                sources[f"{layer}.attention.{name}.{kind}"] = Source(
                    f"h.{index}.attn.c_attn.{kind}", partial(_third, third)
                )
    return sources


def _third(index: int, fused: Array) -> Array:
    return np.split(fused, 3, axis=-1)[index]


def _output_layer(keys: Mapping[str, Any]) -> dict[str, Source]:
    return {} if keys["weight_sharing"] else {"lm_head.weight": transposed("lm_head.weight")}


_LLAMA_EXTRAS = r"rotary_emb\.inv_freq$|^lm_head\.weight$"
DECODERS = {
    "llama": Family("UnifiedTransformer", _llama, _llama_sources, "model.", _LLAMA_EXTRAS),
    "qwen2": Family("UnifiedTransformer", _qwen2, _llama_sources, "model.", _LLAMA_EXTRAS),
    "gpt2": Family(
        "UnifiedTransformer", _gpt2, _gpt2_sources, "transformer.", r"\.attn\.(masked_)?bias$|^lm_head\.weight$"
    ),
}
