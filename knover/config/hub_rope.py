"""Rotary position settings, which all the Llama-like families write in the same way."""

import math
from collections.abc import Mapping
from typing import Any

from knover.config.hub_config import HubConfig
from knover.config.model_config import ModelConfig, parse_factors


def rope_settings(hub: HubConfig) -> dict[str, Any]:
    """transformers 5 has rope_parameters where earlier releases had rope_theta and rope_scaling."""
    settings = {"rope_theta": hub.get("rope_theta"), "partial_rotary_factor": hub.get("partial_rotary_factor")}
    parameters = hub.get("rope_parameters", {})
    if scaling := hub.get("rope_scaling"):
        parameters = {"rope_theta": parameters.get("rope_theta", settings["rope_theta"]), **scaling}
    return {**settings, "rope_type": parameters.get("type", "default"), **parameters}


def read_rope(settings: Mapping[str, Any], hub: HubConfig) -> dict[str, Any]:
    """Our keys for these settings. They include max_position_embeddings, which some scalings extend."""
    rope = HubConfig(settings)
    kind = rope.get("rope_type", "default")
    positions = hub.require("max_position_embeddings")
    # Phi-3 keeps this beside the other settings, not among them.
    original = hub.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings", positions)
    keys = {
        "position_type": "rotary",
        "max_position_embeddings": positions,
        "rope_theta": rope.require("rope_theta"),
        "partial_rotary_factor": rope.get("partial_rotary_factor", 1.0),
    }
    if kind == "default":
        return keys

    keys["rope_type"] = kind
    if kind == "linear":
        keys["rope_factor"] = rope.require("factor")
    elif kind == "dynamic":
        keys["rope_factor"] = rope.require("factor")
        keys["rope_original_positions"] = positions
        keys["max_position_embeddings"] = int(positions * keys["rope_factor"])
    elif kind == "llama3":
        keys["rope_factor"] = rope.require("factor")
        keys["rope_low_freq_factor"] = rope.require("low_freq_factor")
        keys["rope_high_freq_factor"] = rope.require("high_freq_factor")
        keys["rope_original_positions"] = original
    elif kind == "yarn":
        factor = rope.get("factor", positions / original)
        attention_factor = yarn_attention_factor(factor)
        if rope.get("mscale") and rope.get("mscale_all_dim"):
            attention_factor = yarn_attention_factor(factor, rope.get("mscale"))
            attention_factor /= yarn_attention_factor(factor, rope.get("mscale_all_dim"))
        keys["rope_factor"] = factor
        keys["rope_attention_factor"] = rope.get("attention_factor", attention_factor)
        keys["rope_beta_fast"] = rope.get("beta_fast") or 32.0
        keys["rope_beta_slow"] = rope.get("beta_slow") or 1.0
        keys["rope_truncate"] = rope.get("truncate", True)
        keys["rope_original_positions"] = original
        # Qwen's model cards tell users to add YaRN without raising max_position_embeddings.
        keys["max_position_embeddings"] = max(positions, int(original * factor))
    elif kind == "longrope":
        attention_factor = _longrope_attention_factor(rope.get("factor", positions / original), original)
        keys["rope_attention_factor"] = rope.get("attention_factor", attention_factor)
        keys["rope_short_factors"] = ",".join(str(float(factor)) for factor in rope.require("short_factor"))
        keys["rope_long_factors"] = ",".join(str(float(factor)) for factor in rope.require("long_factor"))
        keys["rope_original_positions"] = original
    else:
        hub.refuse("rope_type", kind)
    return keys


def write_rope(config: ModelConfig, hub: dict[str, Any]) -> None:
    """In the earlier form, which transformers 4 and 5 both read."""
    kind, original = config.rope_type, config.rope_original_positions
    hub["rope_theta"] = config.rope_theta
    hub["max_position_embeddings"] = original if kind == "dynamic" else config.max_position_embeddings
    if kind == "llama3" and config.rope_factor == 1:  # our defaults: no scaling
        return

    scaling: dict[str, Any] = {"rope_type": kind}
    if kind in ("llama3", "yarn", "longrope"):
        scaling["original_max_position_embeddings"] = original
    if kind == "longrope":
        scaling["short_factor"] = parse_factors(config.rope_short_factors)
        scaling["long_factor"] = parse_factors(config.rope_long_factors)
        if config.rope_attention_factor != _longrope_attention_factor(
            config.max_position_embeddings / original, original
        ):
            scaling["attention_factor"] = config.rope_attention_factor
    else:
        scaling["factor"] = config.rope_factor
    if kind == "llama3":
        scaling["low_freq_factor"] = config.rope_low_freq_factor
        scaling["high_freq_factor"] = config.rope_high_freq_factor
    if kind == "yarn":
        scaling["attention_factor"] = config.rope_attention_factor
        scaling["beta_fast"] = config.rope_beta_fast
        scaling["beta_slow"] = config.rope_beta_slow
        if not config.rope_truncate:
            scaling["truncate"] = False
    hub["rope_scaling"] = scaling


def yarn_attention_factor(factor: float, mscale: float = 1.0) -> float:
    return 0.1 * mscale * math.log(max(factor, 1)) + 1


def latent_score_scalar(settings: Mapping[str, Any], key_size: int) -> float:
    """query_pre_attn_scalar for latent attention, where mscale_all_dim scales the whole of each query and key."""
    if settings["rope_type"] == "default" or not settings.get("mscale_all_dim") or settings["factor"] <= 1:
        return 0.0
    return key_size / yarn_attention_factor(settings["factor"], settings["mscale_all_dim"]) ** 4


def _longrope_attention_factor(factor: float, original_positions: int) -> float:
    return math.sqrt(1 + math.log(max(factor, 1)) / math.log(original_positions))
