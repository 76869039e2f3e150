"""Gemma 2: norms after each block too, scaled embeddings, soft caps, and a window in every other layer."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from knover.checkpoint.families.family import Conversion, HubTensor, Json, layer
from knover.checkpoint.families.layer_patterns import has_windows_as_in, layer_types, read_windows
from knover.checkpoint.families.llama import LlamaLike, read_attention_bias
from knover.config.hub_config import HubConfig
from knover.config.model_config import ModelConfig

# Gemma's norms multiply by 1 + weight, and ours by the weight.
_NORM_OFFSET = Conversion(from_hub=lambda weight: weight + 1, to_hub=lambda weight: weight - 1)


class Gemma2(LlamaLike):
    model_type = "gemma2"
    class_prefix = "Gemma2"
    activation_key = "hidden_activation"
    defaults = LlamaLike.defaults | {
        "hidden_activation": "gelu_pytorch_tanh",
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "vocab_size": 256000,
        "max_position_embeddings": 8192,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "tie_word_embeddings": True,
    }
    gguf_architecture = "gemma2"
    gguf_has_windows = True
    gguf_activations = ("gelu_new",)
    published_window_pattern = "SF"
    layers_of_27b = 46

    def read_config(self, hub: HubConfig) -> Json:
        hub.expect(use_bidirectional_attention=False)
        hub.ignore("hidden_act", "sliding_window_size")  # earlier names, which transformers does not read
        keys = super().read_config(hub)
        period = self.full_attention_period(hub)
        is_sliding = [(depth + 1) % period != 0 for depth in range(keys["num_hidden_layers"])]
        return {
            **keys,
            **read_attention_bias(hub),
            **read_windows(hub, hub.get("sliding_window"), is_sliding),
            "postprocess_cmd": "nda",
            "scale_embeddings": True,
            "query_pre_attn_scalar": hub.require("query_pre_attn_scalar"),
            "attention_softcap": hub.get("attn_logit_softcapping", 0.0),
            "final_logit_softcap": hub.get("final_logit_softcapping", 0.0),
        }

    def full_attention_period(self, hub: HubConfig) -> int:
        """One layer in this many has no window, in a config without layer_types."""
        return 2

    def write_config(self, config: ModelConfig, hub: Json) -> None:
        super().write_config(config, hub)
        hub["attention_bias"] = config.qkv_bias
        hub["query_pre_attn_scalar"] = int(config.query_pre_attn_scalar)
        hub["attn_logit_softcapping"] = config.attention_softcap or None
        hub["final_logit_softcapping"] = config.final_logit_softcap or None
        hub["layer_types"] = layer_types(config)
        if config.sliding_window:
            hub["sliding_window"] = config.sliding_window

    def tensors(self, config: ModelConfig, hub: Mapping[str, Any]) -> dict[str, HubTensor]:
        tensors = super().tensors(config, hub)
        for name, tensor in tensors.items():
            if name.endswith("norm.weight"):
                tensors[name] = dataclasses.replace(tensor, conversion=_NORM_OFFSET)
        return tensors

    def layer_tensors(self, config: ModelConfig, ours: str, theirs: str) -> dict[str, HubTensor]:
        return {
            **super().layer_tensors(config, ours, theirs),
            **layer(f"{ours}.after_attention.norm", f"{theirs}.post_attention_layernorm"),
            **layer(f"{ours}.before_mlp.norm", f"{theirs}.pre_feedforward_layernorm"),
            **layer(f"{ours}.after_mlp.norm", f"{theirs}.post_feedforward_layernorm"),
        }

    def gguf_differences(self, config: ModelConfig) -> list[str]:
        differences = []
        if not has_windows_as_in(config, self.published_window_pattern):
            differences.append("window_pattern")
        # llama.cpp knows the 27B model, which scales its attention differently, by its number of layers.
        is_27b = config.num_hidden_layers == self.layers_of_27b
        scalar = config.hidden_size // config.num_attention_heads if is_27b else config.key_size
        if config.query_pre_attn_scalar != scalar:
            differences.append("query_pre_attn_scalar")
        return differences


FAMILY = Gemma2()
