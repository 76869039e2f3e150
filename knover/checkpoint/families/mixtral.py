"""Mixtral: Mistral with a mixture of experts in every layer."""

from knover.checkpoint.families.experts import read_routing, write_routing
from knover.checkpoint.families.family import HubTensor, Json, linear
from knover.checkpoint.families.mistral import Mistral
from knover.config.hub_config import HubConfig
from knover.config.model_config import ModelConfig


class Mixtral(Mistral):
    model_type = "mixtral"
    class_prefix = "Mixtral"
    defaults = Mistral.defaults | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None}

    def read_config(self, hub: HubConfig) -> Json:
        hub.expect(router_jitter_noise=0, layer_types=None)
        if hub.get("num_experts_per_tok") == 1:  # Mixtral normalises a single weight to 1, and we never do
            hub.refuse("num_experts_per_tok", 1)
        return super().read_config(hub) | read_routing(hub)

    def write_config(self, config: ModelConfig, hub: Json) -> None:
        super().write_config(config, hub)
        write_routing(config, hub)
        hub["num_local_experts"] = config.num_experts

    def layer_tensors(self, config: ModelConfig, ours: str, theirs: str) -> dict[str, HubTensor]:
        tensors = super().layer_tensors(config, ours, theirs)
        block = f"{theirs}.block_sparse_moe"
        tensors[f"{ours}.mlp.router"] = HubTensor(f"{block}.gate.weight", is_transposed=True)
        for expert in range(config.num_experts):
            tensors |= linear(f"{ours}.mlp.experts.{expert}.gate", f"{block}.experts.{expert}.w1")
            tensors |= linear(f"{ours}.mlp.experts.{expert}.down", f"{block}.experts.{expert}.w2")
            tensors |= linear(f"{ours}.mlp.experts.{expert}.up", f"{block}.experts.{expert}.w3")
        return tensors


FAMILY = Mixtral()
