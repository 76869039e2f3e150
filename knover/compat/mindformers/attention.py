"""MindSpore Transformers' keys for latent attention, sliding windows and scaled positions."""

from typing import Any

import yaml

from knover.compat.mindformers.model_keys import LATENT_SIZES, MODEL
from knover.compat.translation import Translation
from knover.config.hub_config import HubConfig
from knover.config.hub_rope import latent_score_scalar, read_rope


def translate_attention(file: Translation) -> None:
    latent_key_size = _latent_attention(file)
    _sliding_window(file)
    if (name := MODEL + "rope_scaling") in file.nodes:
        with file.reading(name):
            for key, value in _rope_scaling(file, latent_key_size).items():
                file.set_config_key(key, value, name)


def _latent_attention(file: Translation) -> int:
    """Returns the size of a head's key, or 0 if the file gives none."""
    switch = MODEL + "multi_latent_attention"
    unrotated = file.first(MODEL + "qk_nope_head_dim", MODEL + "qk_head_dim")
    is_default = file.architecture_defaults.get("multi_latent_attention", unrotated is not None)
    if not file.get(switch, bool(is_default)):
        for name in LATENT_SIZES.split():
            file.skip(MODEL + name, "multi_latent_attention is off")
        return 0
    file.drop_config_keys(lambda key: key in ("key_size", "value_size"), "latent attention has its own sizes")
    rotated = file.first(MODEL + "qk_rope_head_dim", MODEL + "qk_pos_emb_head_dim")
    key_size = int(file.get(unrotated, 128) + file.get(rotated, 64))
    if file.architecture_defaults:  # without weights
        file.architecture_defaults |= {"multi_latent_attention": True, "key_size": key_size, "value_size": 128}
    sizes = {
        "key_size": (unrotated, key_size),
        "qk_rope_head_dim": (rotated, file.get(rotated, 0)),
        "value_size": (MODEL + "v_head_dim", file.get(MODEL + "v_head_dim", 0)),
        "q_lora_rank": (MODEL + "q_lora_rank", file.get(MODEL + "q_lora_rank", 0)),
        "kv_lora_rank": (MODEL + "kv_lora_rank", file.get(MODEL + "kv_lora_rank", 0)),
    }
    for key, (given, size) in sizes.items():
        if given in file.nodes:
            file.set_config_key(key, size, given)
    return key_size


def _sliding_window(file: Translation) -> None:
    """As in Qwen2, the layers from max_window_layers on have the window."""
    switch, size, first = (MODEL + name for name in ("use_sliding_window", "sliding_window", "max_window_layers"))
    if not file.get(switch, False):
        for name in (size, first):
            file.skip(name, "use_sliding_window is off")
        return
    file.set_config_key("sliding_window", file.get(size, 4096), size if size in file.nodes else switch)
    if num_full := file.get(first, 0):
        num_layers = int(file.config_value("num_hidden_layers") or 0)
        if not num_layers:
            file.problem(first, "it counts among the model's layers. Give num_hidden_layers too.")
        elif num_full >= num_layers:
            file.drop_config_keys(lambda key: key == "sliding_window", "max_window_layers leaves no layer a window")
        else:
            file.set_config_key("window_pattern", "F" * num_full + "S" * (num_layers - num_full), first)


def _rope_scaling(file: Translation, latent_key_size: int) -> dict[str, Any]:
    """The keys below rope_scaling are those of a config.json on the hub."""
    node = file.nodes[MODEL + "rope_scaling"]
    if not node.children or not node.children.keys() & {"type", "rope_type"}:
        raise ValueError("expected a kind and its settings, as in {rope_type: yarn, factor: 4}.")
    scaling = {key: _parse(child.plain()) for key, child in node.children.items()}
    scaling = {"rope_theta": 1.0, "rope_type": scaling.get("type"), **scaling}
    positions = file.config_value("max_position_embeddings") or scaling.get("original_max_position_embeddings")
    if not positions:
        raise ValueError("it extends the model's positions. Give max_position_embeddings too.")
    hub = HubConfig({"max_position_embeddings": int(positions)})
    try:
        keys = read_rope(scaling, hub)
        if latent_key_size and (scalar := latent_score_scalar(scaling, latent_key_size)):
            keys["query_pre_attn_scalar"] = scalar
    except KeyError as error:
        raise ValueError(f"{scaling['rope_type']} needs {error.args[0]}. Add it.") from None
    except TypeError:
        raise ValueError("expected numbers for its settings, as in {rope_type: yarn, factor: 4}.") from None
    if hub.problems:
        raise ValueError(f"{hub.problems[0]}. Choose from linear, dynamic, llama3, yarn and longrope.")
    # These have keys of their own.
    return {key: value for key, value in keys.items() if key not in ("rope_theta", "partial_rotary_factor")}


def _parse(value: Any) -> Any:
    """The file's values are still text."""
    if isinstance(value, list):
        return [_parse(item) for item in value]
    return yaml.safe_load(value) if isinstance(value, str) and value.replace(".", "").isalnum() else value
