"""DeepSeek-V3 and the models built on it: latent attention, and experts that a sigmoid router picks within groups."""

import math
import re
from collections.abc import Mapping
from typing import Any

from knover.checkpoint.families.experts import qwen_expert_tensors
from knover.checkpoint.families.family import HubTensor, Json, layer, linear
from knover.checkpoint.families.llama import LlamaLike, mlp_tensors, read_attention_bias
from knover.config.hub_config import HubConfig
from knover.config.hub_rope import latent_score_scalar, yarn_attention_factor
from knover.config.model_config import ModelConfig

_EXPERTS_SCORING_A_GROUP = 2


class DeepseekV3(LlamaLike):
    model_type = "deepseek_v3"
    class_prefix = "DeepseekV3"
    defaults = LlamaLike.defaults | {
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "rope_interleave": True,
        "first_k_dense_replace": 3,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    }
    had_remote_code = True

    def read_config(self, hub: HubConfig) -> Json:
        # The first two are worked out from other keys. transformers adds no balance loss for this family.
        hub.ignore("head_dim", "qk_head_dim", "aux_loss_alpha", "seq_aux", "output_router_logits", "ep_size")
        hub.ignore("num_nextn_predict_layers", "num_mtp_layers")
        hub.expect(num_key_value_heads=hub.require("num_attention_heads"))
        key_size = hub.require("qk_nope_head_dim") + hub.require("qk_rope_head_dim")
        return {
            **super().read_config(hub),
            **read_attention_bias(hub),
            **_read_experts(hub),
            "multi_latent_attention": True,
            "qk_norm": True,
            "q_lora_rank": hub.get("q_lora_rank", 0),
            "kv_lora_rank": hub.require("kv_lora_rank"),
            "qk_rope_head_dim": hub.require("qk_rope_head_dim"),
            "key_size": key_size,
            "value_size": hub.require("v_head_dim"),
            "rope_interleaved": hub.get("rope_interleave", False),
            "query_pre_attn_scalar": latent_score_scalar(self.rope_settings(hub), key_size),
        }

    def write_config(self, config: ModelConfig, hub: Json) -> None:
        super().write_config(config, hub)
        del hub["head_dim"]  # transformers would rotate that many coordinates
        hub["q_lora_rank"] = config.q_lora_rank or None
        hub["kv_lora_rank"] = config.kv_lora_rank
        hub["qk_nope_head_dim"] = config.key_size - config.qk_rope_head_dim
        hub["qk_rope_head_dim"] = config.qk_rope_head_dim
        hub["v_head_dim"] = config.value_size
        hub["rope_interleave"] = config.rope_interleaved
        hub["attention_bias"] = config.qkv_bias
        hub["num_nextn_predict_layers"] = 0
        if config.query_pre_attn_scalar and config.rope_factor > 1:
            hub["rope_scaling"] |= _mscales(config)
        _write_experts(config, hub)

    def layer_tensors(self, config: ModelConfig, ours: str, theirs: str) -> dict[str, HubTensor]:
        attention, self_attn = f"{ours}.attention", f"{theirs}.self_attn"
        return {
            **layer(f"{ours}.before_attention.norm", f"{theirs}.input_layernorm"),
            **linear(f"{attention}.query_down", f"{self_attn}.q_a_proj"),
            **layer(f"{attention}.query_norm", f"{self_attn}.q_a_layernorm"),
            **linear(f"{attention}.query", f"{self_attn}.q_b_proj" if config.q_lora_rank else f"{self_attn}.q_proj"),
            **linear(f"{attention}.kv_down", f"{self_attn}.kv_a_proj_with_mqa"),
            **layer(f"{attention}.kv_norm", f"{self_attn}.kv_a_layernorm"),
            **linear(f"{attention}.kv_up", f"{self_attn}.kv_b_proj"),
            **linear(f"{attention}.output", f"{self_attn}.o_proj"),
            **layer(f"{ours}.before_mlp.norm", f"{theirs}.post_attention_layernorm"),
            **mlp_tensors(f"{ours}.mlp", f"{theirs}.mlp"),
            **qwen_expert_tensors(config, ours, theirs),
            **mlp_tensors(f"{ours}.mlp.shared", f"{theirs}.mlp.shared_experts"),
            f"{ours}.mlp.router_bias": HubTensor(f"{theirs}.mlp.gate.e_score_correction_bias"),
        }

    def is_ignored(self, name: str, hub: Mapping[str, Any]) -> bool:
        """The layers that predict further tokens are numbered after the model's own. No logit depends on them."""
        first = hub["num_hidden_layers"]
        count = hub.get("num_nextn_predict_layers", hub.get("num_mtp_layers")) or 0
        depth = re.match(r"layers\.(\d+)\.", name)
        return super().is_ignored(name, hub) or bool(depth and first <= int(depth[1]) < first + count)


def _read_experts(hub: HubConfig) -> Json:
    hub.expect(scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    per_token, groups_per_token = hub.require("num_experts_per_tok"), hub.get("topk_group", 1)
    keys = {
        "num_experts": hub.require("n_routed_experts"),
        "num_experts_per_token": per_token,
        "expert_hidden_size": hub.require("moe_intermediate_size"),
        "num_shared_experts": hub.get("n_shared_experts", 0),
        "num_dense_layers": hub.get("first_k_dense_replace", 0),
        "router_activation": "sigmoid",
        "normalize_expert_weights": hub.get("norm_topk_prob", False),
        "expert_weight_scale": hub.require("routed_scaling_factor"),
        "num_expert_groups": hub.get("n_group", 1),
        "expert_bias": True,
        "expert_bias_update_rate": 0.0,  # as in transformers, fine-tuning leaves the bias as it is
    }
    if keys["num_dense_layers"] >= hub.require("num_hidden_layers"):
        return {}
    if per_token == 1 and keys["normalize_expert_weights"]:  # we never normalise a single weight to 1
        hub.refuse("norm_topk_prob", True)
    if groups_per_token != keys["num_expert_groups"]:
        keys["expert_groups_per_token"] = groups_per_token
        if per_token // groups_per_token != _EXPERTS_SCORING_A_GROUP:  # otherwise our default says the same
            keys["experts_scoring_a_group"] = _EXPERTS_SCORING_A_GROUP
    return keys


def _write_experts(config: ModelConfig, hub: Json) -> None:
    if not config.num_experts:
        hub["first_k_dense_replace"] = config.num_hidden_layers
        return
    hub["first_k_dense_replace"] = config.num_dense_layers
    hub["n_routed_experts"] = config.num_experts
    hub["num_experts_per_tok"] = config.num_experts_per_token
    hub["moe_intermediate_size"] = config.expert_hidden_size
    hub["n_shared_experts"] = config.num_shared_experts
    hub["norm_topk_prob"] = config.normalize_expert_weights
    hub["routed_scaling_factor"] = config.expert_weight_scale
    hub["n_group"] = config.num_expert_groups
    hub["topk_group"] = config.expert_groups_per_token or config.num_expert_groups
    hub["scoring_func"], hub["topk_method"] = "sigmoid", "noaux_tc"  # other programs have other defaults


def _mscales(config: ModelConfig) -> Json:
    """The inverse of latent_score_scalar and of read_rope's attention factor. Rounding gives back what was read."""
    slope = 0.1 * math.log(config.rope_factor)
    all_dim = round(((config.key_size / config.query_pre_attn_scalar) ** 0.25 - 1) / slope, 10)
    rotary_factor = config.rope_attention_factor * yarn_attention_factor(config.rope_factor, all_dim)
    return {"mscale_all_dim": all_dim, "mscale": round((rotary_factor - 1) / slope, 10)}


FAMILY = DeepseekV3()
