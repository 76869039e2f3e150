"""Qwen1.5-MoE and Qwen2-MoE: Qwen2 with routed experts, and a gated expert that every token goes to."""

from knover.checkpoint.families.experts import qwen_expert_tensors, read_qwen_experts, write_qwen_experts
from knover.checkpoint.families.family import HubTensor, Json
from knover.checkpoint.families.llama import mlp_tensors
from knover.checkpoint.families.qwen2 import Qwen2
from knover.config.hub_config import HubConfig
from knover.config.model_config import ModelConfig


class Qwen2Moe(Qwen2):
    model_type = "qwen2_moe"
    class_prefix = "Qwen2Moe"
    gguf_architecture = "qwen2moe"

    def read_config(self, hub: HubConfig) -> Json:
        hub.expect(qkv_bias=True)
        return {
            **super().read_config(hub),
            **read_qwen_experts(hub),
            "num_shared_experts": 1,
            "shared_expert_hidden_size": hub.require("shared_expert_intermediate_size"),
            "shared_expert_gate": True,
        }

    def is_sliding(self, depth: int, max_window_layers: int) -> bool:
        return depth % 2 == 0 and depth < max_window_layers

    def write_config(self, config: ModelConfig, hub: Json) -> None:
        super().write_config(config, hub)
        write_qwen_experts(config, hub)
        hub["shared_expert_intermediate_size"] = config.shared_expert_hidden_size

    def layer_tensors(self, config: ModelConfig, ours: str, theirs: str) -> dict[str, HubTensor]:
        return {
            **super().layer_tensors(config, ours, theirs),
            **qwen_expert_tensors(config, ours, theirs),
            **mlp_tensors(f"{ours}.mlp.shared", f"{theirs}.mlp.shared_expert"),
            f"{ours}.mlp.shared_gate": HubTensor(f"{theirs}.mlp.shared_expert_gate.weight", is_transposed=True),
        }

    def gguf_differences(self, config: ModelConfig) -> list[str]:
        return ["normalize_expert_weights"] if config.normalize_expert_weights else []


FAMILY = Qwen2Moe()
