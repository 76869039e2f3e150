"""Mixtral and Qwen2-MoE: Llama and Qwen2 with experts."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from knover.checkpoint.hugging_face.decoders import DECODERS
from knover.checkpoint.hugging_face.family import Config, Family, Source, module, transposed

_LLAMA, _QWEN2 = DECODERS["llama"], DECODERS["qwen2"]
_PROJECTIONS = {name: f"{name}_proj" for name in ("gate", "up", "down")}


def _routing(config: Config, experts_key: str) -> dict[str, Any]:
    """transformers adds the balance loss only where output_router_logits is set. It counts each choice in full."""
    coefficient = config.get("router_aux_loss_coef", 0.001) * config.need("num_experts_per_tok")
    return {
        "num_experts": config.need(experts_key),
        "num_experts_per_token": config.need("num_experts_per_tok"),
        "expert_aux_loss_coef": coefficient if config.get("output_router_logits") else 0.0,
    }


def _mixtral(config: Config) -> dict[str, Any]:
    config.insist(sliding_window=None, router_jitter_noise=0)
    keys = _LLAMA.architecture(config) | _routing(config, "num_local_experts")
    if keys["num_experts_per_token"] == 1:  # its one weight is always 1
        config.refuse("num_experts_per_tok", 1)
    return keys | {"epsilon": config.get("rms_norm_eps", 1e-5)}


def _qwen2_moe(config: Config) -> dict[str, Any]:
    config.insist(decoder_sparse_step=1, qkv_bias=True)
    dense = sorted(config.get("mlp_only_layers", []))
    if dense != list(range(len(dense))):
        config.refuse("mlp_only_layers", dense)
    if config.get("num_experts_per_tok") == 1:
        config.insist(norm_topk_prob=False)
    return {
        **_QWEN2.architecture(config),
        **_routing(config, "num_experts"),
        "expert_hidden_size": config.need("moe_intermediate_size"),
        "num_shared_experts": 1,
        "shared_expert_hidden_size": config.need("shared_expert_intermediate_size"),
        "shared_expert_gate": True,
        "num_dense_layers": len(dense),
        "normalize_expert_weights": config.get("norm_topk_prob", False),
    }


def _sources(
    block: str, projections: Mapping[str, str], keys: Mapping[str, Any], config: Mapping[str, Any]
) -> dict[str, Source]:
    sources = _LLAMA.sources(keys, config)
    experts = {"shared": "shared_expert"} | {f"experts.{n}": f"experts.{n}" for n in range(keys["num_experts"])}
    for index in range(keys["num_hidden_layers"]):
        ours, theirs = f"transformer.layers.{index}.mlp", f"layers.{index}.{block}"
        sources[f"{ours}.router"] = transposed(f"{theirs}.gate.weight")
        sources[f"{ours}.shared_gate"] = transposed(f"{theirs}.shared_expert_gate.weight")
        for our_expert, expert in experts.items():
            for name, projection in projections.items():
                sources |= module(f"{ours}.{our_expert}.{name}", f"{theirs}.{expert}.{projection}", is_transposed=True)
    return sources


MIXTURES = {
    name: Family(_LLAMA.model, architecture, partial(_sources, block, projections), _LLAMA.prefix, _LLAMA.not_weights)
    for name, architecture, block, projections in (
        ("mixtral", _mixtral, "block_sparse_moe", {"gate": "w1", "up": "w3", "down": "w2"}),
        ("qwen2_moe", _qwen2_moe, "mlp", _PROJECTIONS),
    )
}
