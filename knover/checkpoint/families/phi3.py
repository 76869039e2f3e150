"""Phi-3 and Phi-4: Llama with joined projections, LongRoPE, and heads that may be rotated only in part."""

from knover.checkpoint.families.family import HubTensor, Json, linear
from knover.checkpoint.families.llama import LlamaLike
from knover.config.hub_config import HubConfig
from knover.config.model_config import ModelConfig


class Phi3(LlamaLike):
    model_type = "phi3"
    class_prefix = "Phi3"
    defaults = LlamaLike.defaults | {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}
    has_partial_rotary = True
    had_remote_code = True
    gguf_architecture = "phi3"

    def read_config(self, hub: HubConfig) -> Json:
        hub.expect(attention_bias=False, mlp_bias=False, lm_head_bias=False)
        hub.ignore("embd_pdrop", "full_attn_mod", "interpolate_factor")  # transformers does not use them
        return {
            **super().read_config(hub),
            "sliding_window": hub.get("sliding_window", 0),
            "hidden_dropout_prob": hub.get("resid_pdrop", 0.0),
            "embedding_dropout_prob": 0.0,
        }

    def rope_settings(self, hub: HubConfig) -> Json:
        settings = super().rope_settings(hub)
        if settings["rope_type"] in ("su", "yarn"):  # what the first Phi-3 configs called LongRoPE
            settings["rope_type"] = "longrope"
        if settings["rope_type"] not in ("default", "longrope"):
            hub.refuse("rope_type", settings["rope_type"])
        return settings

    def write_config(self, config: ModelConfig, hub: Json) -> None:
        super().write_config(config, hub)
        hub["sliding_window"] = config.sliding_window or None
        hub["resid_pdrop"] = config.hidden_dropout_prob
        hub["partial_rotary_factor"] = config.partial_rotary_factor
        hub["original_max_position_embeddings"] = config.max_position_embeddings
        if config.rope_type == "longrope":
            hub["original_max_position_embeddings"] = hub["rope_scaling"].pop("original_max_position_embeddings")
            hub["rope_scaling"]["type"] = hub["rope_scaling"].pop("rope_type")  # as in the published configs

    def layer_tensors(self, config: ModelConfig, ours: str, theirs: str) -> dict[str, HubTensor]:
        query_end = config.num_attention_heads * config.key_size
        key_end = query_end + config.num_key_value_heads * config.key_size
        gate_end = config.inner_hidden_size
        qkv, gate_up = f"{theirs}.self_attn.qkv_proj", f"{theirs}.mlp.gate_up_proj"
        return {
            **super().layer_tensors(config, ours, theirs),
            **linear(f"{ours}.attention.query", qkv, outputs=slice(0, query_end)),
            **linear(f"{ours}.attention.key", qkv, outputs=slice(query_end, key_end)),
            **linear(f"{ours}.attention.value", qkv, outputs=slice(key_end, None)),
            **linear(f"{ours}.mlp.gate", gate_up, outputs=slice(0, gate_end)),
            **linear(f"{ours}.mlp.up", gate_up, outputs=slice(gate_end, None)),
        }


FAMILY = Phi3()
