"""Qwen3-MoE: Qwen3 with routed experts."""

from knover.checkpoint.families.experts import qwen_expert_tensors, read_qwen_experts, write_qwen_experts
from knover.checkpoint.families.family import HubTensor, Json
from knover.checkpoint.families.qwen3 import Qwen3
from knover.config.hub_config import HubConfig
from knover.config.model_config import ModelConfig


class Qwen3Moe(Qwen3):
    model_type = "qwen3_moe"
    class_prefix = "Qwen3Moe"
    defaults = Qwen3.defaults | {"head_dim": None, "num_key_value_heads": 4}
    gguf_architecture = "qwen3moe"

    def read_config(self, hub: HubConfig) -> Json:
        keys = super().read_config(hub) | read_qwen_experts(hub)
        if keys.get("window_pattern", "S") != "S":  # transformers gives the window to all the layers or to none
            hub.refuse("layer_types", hub.get("layer_types"))
        return keys

    def is_sliding(self, depth: int, max_window_layers: int) -> bool:
        return True

    def write_config(self, config: ModelConfig, hub: Json) -> None:
        super().write_config(config, hub)
        write_qwen_experts(config, hub)

    def layer_tensors(self, config: ModelConfig, ours: str, theirs: str) -> dict[str, HubTensor]:
        return super().layer_tensors(config, ours, theirs) | qwen_expert_tensors(config, ours, theirs)

    def gguf_differences(self, config: ModelConfig) -> list[str]:
        return [] if config.normalize_expert_weights else ["normalize_expert_weights"]


FAMILY = Qwen3Moe()
