"""The values of lora_target_modules and lora_modules_to_save."""

import re
from collections.abc import Iterable

from knover.common.errors import UserError, did_you_mean
from knover.config.model_config import ModelConfig

TOKEN_DELTA = "lora_tokens"
"""The weight beside a frozen token table or output layer that trains its last tokens: [tokens, emb_size]."""

_PATHS = {
    "query": "attention.query",
    "key": "attention.key",
    "value": "attention.value",
    "query_down": "attention.query_down",
    "kv_down": "attention.kv_down",
    "kv_up": "attention.kv_up",
    "output": "attention.output",
    "gate": "mlp.gate",
    "up": "mlp.up",
    "down": "mlp.down",
}
"""Where each matrix lies within a layer."""
_OTHER_NAMES = {
    "q_proj": ("query",),
    "k_proj": ("key",),
    "v_proj": ("value",),
    "o_proj": ("output",),
    "q_a_proj": ("query_down",),
    "q_b_proj": ("query",),
    "kv_a_proj_with_mqa": ("kv_down",),
    "kv_b_proj": ("kv_up",),
    "gate_proj": ("gate",),
    "up_proj": ("up",),
    "down_proj": ("down",),
    "qkv_proj": ("query", "key", "value"),
    "gate_up_proj": ("gate", "up"),
    "c_attn": ("query", "key", "value"),
    "c_fc": ("up",),
    "c_proj": ("output", "down"),
    "all": tuple(_PATHS),
    "all-linear": tuple(_PATHS),
}

_TOKEN_TABLE = r"transformer\.embeddings\.token\."
_SAVED_MODULES = {
    "embed_tokens": _TOKEN_TABLE,
    "wte": _TOKEN_TABLE,
    "word_embeddings": _TOKEN_TABLE,
    "lm_head": r"lm_head\.",
    "norm": r"transformer\..*norm\.",
}
"""For each module that can be trained whole, a pattern for the start of its weights' names."""


def lora_targets(value: str, config: ModelConfig) -> list[str]:
    """The paths, within a layer, of the matrices that lora_target_modules names."""
    present = _matrices_of(config)
    chosen: set[str] = set()
    for name in _split(value) or [value]:
        if name not in _PATHS and name not in _OTHER_NAMES:
            if name in _SAVED_MODULES:
                raise UserError(f"lora_target_modules: {name} takes no adapter. Move it to lora_modules_to_save.")
            hint = did_you_mean(name, [*_PATHS, *_OTHER_NAMES]) or f" Choose from {', '.join(present)}."
            raise UserError(f"lora_target_modules: there is no module {name!r}.{hint}")
        matrices = _OTHER_NAMES.get(name, (name,))
        if set(matrices).isdisjoint(present):
            raise UserError(f"lora_target_modules: this model has no {name}. Choose from {', '.join(present)}.")
        chosen.update(matrices)
    return [_PATHS[name] for name in present if name in chosen]


def _matrices_of(config: ModelConfig) -> list[str]:
    absent = {"key", "value"} if config.multi_latent_attention else {"kv_down", "kv_up"}
    if not config.q_lora_rank:
        absent.add("query_down")
    if not config.gated_mlp:
        absent.add("gate")
    return [name for name in _PATHS if name not in absent]


def modules_to_save(value: str) -> list[str]:
    """The modules that lora_modules_to_save names."""
    names = _split(value)
    for name in names:
        if name not in _SAVED_MODULES:
            hint = did_you_mean(name, _SAVED_MODULES) or " Choose from embed_tokens, lm_head and norm."
            raise UserError(f"lora_modules_to_save: there is no module {name!r}.{hint}")
    return names


def weights_to_save(value: str, config: ModelConfig, weight_names: Iterable[str]) -> set[str]:
    """Those of a model's weights that belong to the modules in lora_modules_to_save."""
    modules = modules_to_save(value)
    if "lm_head" in modules and config.weight_sharing:  # the output layer is the token table
        modules.append("embed_tokens")
    return {name for name in weight_names if any(re.match(_SAVED_MODULES[module], name) for module in modules)}


def _split(value: str) -> list[str]:
    """Names may be separated by commas or spaces, or written as a Python or JSON list."""
    return re.findall(r"[^\s,'\"\[\]]+", value)
