"""Gemma 3 without its vision tower: Gemma 2 with normalised queries and keys, and two rotary settings."""

from knover.checkpoint.families.family import Json
from knover.checkpoint.families.gemma2 import Gemma2
from knover.checkpoint.families.layer_patterns import FULL, SLIDING
from knover.config.hub_config import HubConfig
from knover.config.model_config import ModelConfig


class Gemma3(Gemma2):
    model_type = "gemma3_text"
    class_prefix = "Gemma3"
    defaults = Gemma2.defaults | {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 10000.0,
        "sliding_window_pattern": 6,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
    }
    gguf_architecture = "gemma3"
    published_window_pattern = "SSSSSF"
    layers_of_27b = 62

    def read_config(self, hub: HubConfig) -> Json:
        hub.expect(attn_logit_softcapping=None)  # transformers would not apply it
        local_rope = hub.get("rope_parameters", {}).get(SLIDING) or {}
        if local_rope.get("rope_type", "default") != "default":
            hub.refuse(f"rope_parameters.{SLIDING}", local_rope)
        local_theta = local_rope.get("rope_theta", hub.get("rope_local_base_freq"))
        return super().read_config(hub) | {"qk_norm": True, "rope_local_theta": local_theta}

    def rope_settings(self, hub: HubConfig) -> Json:
        """Those of the layers without a window."""
        settings = {
            "rope_theta": hub.get("rope_theta"),
            **(hub.get("rope_parameters", {}).get(FULL) or {}),
            **hub.get("rope_scaling", {}),
        }
        return {"rope_type": settings.get("type", "default"), **settings}

    def full_attention_period(self, hub: HubConfig) -> int:
        return int(hub.require("sliding_window_pattern"))

    def write_config(self, config: ModelConfig, hub: Json) -> None:
        super().write_config(config, hub)
        hub["rope_local_base_freq"] = config.rope_local_theta


FAMILY = Gemma3()
