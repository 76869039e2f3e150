"""What the mixture-of-experts families share."""

from knover.checkpoint.families.family import HubTensor, Json
from knover.checkpoint.families.llama import mlp_tensors
from knover.config.hub_config import HubConfig
from knover.config.model_config import ModelConfig


def read_routing(hub: HubConfig) -> Json:
    experts_per_token = hub.require("num_experts_per_tok")
    # transformers adds the balance loss only with output_router_logits. Its loss counts each of a token's choices
    # in full, so it is experts_per_token times ours.
    coefficient = hub.get("router_aux_loss_coef", 0.001) * experts_per_token
    return {
        "num_experts": hub.get("num_local_experts") or hub.require("num_experts"),
        "num_experts_per_token": experts_per_token,
        "expert_aux_loss_coef": coefficient if hub.get("output_router_logits") else 0.0,
    }


def write_routing(config: ModelConfig, hub: Json) -> None:
    hub["num_experts_per_tok"] = config.num_experts_per_token
    if config.expert_aux_loss_coef:
        hub["output_router_logits"] = True
        hub["router_aux_loss_coef"] = config.expert_aux_loss_coef / config.num_experts_per_token


def read_qwen_experts(hub: HubConfig) -> Json:
    hub.expect(decoder_sparse_step=1)
    dense_layers = sorted(hub.get("mlp_only_layers", []))
    if dense_layers != list(range(len(dense_layers))):  # ours must be the first layers
        hub.refuse("mlp_only_layers", dense_layers)
    if hub.get("num_experts_per_tok") == 1:  # we never normalise a single weight to 1
        hub.expect(norm_topk_prob=False)
    return {
        **read_routing(hub),
        "expert_hidden_size": hub.require("moe_intermediate_size"),
        "num_dense_layers": len(dense_layers),
        "normalize_expert_weights": hub.get("norm_topk_prob", False),
    }


def write_qwen_experts(config: ModelConfig, hub: Json) -> None:
    write_routing(config, hub)
    hub["num_experts"] = config.num_experts
    hub["moe_intermediate_size"] = config.expert_hidden_size
    hub["mlp_only_layers"] = list(range(config.num_dense_layers))
    hub["norm_topk_prob"] = config.normalize_expert_weights


def qwen_expert_tensors(config: ModelConfig, ours: str, theirs: str) -> dict[str, HubTensor]:
    """The router and the routed experts of one layer."""
    tensors = {f"{ours}.mlp.router": HubTensor(f"{theirs}.mlp.gate.weight", is_transposed=True)}
    for expert in range(config.num_experts):
        tensors |= mlp_tensors(f"{ours}.mlp.experts.{expert}", f"{theirs}.mlp.experts.{expert}")
    return tensors
