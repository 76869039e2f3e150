"""The value of lora_target_modules."""

import re

from knover.common.errors import UserError, did_you_mean
from knover.config.model_config import ModelConfig

_ATTENTION = {name: (f"attention.{name}",) for name in ("query", "key", "value", "output")}
_MLP = {name: (f"mlp.{name}",) for name in ("gate", "up", "down")}
_EVERYTHING = tuple(path for paths in (_ATTENTION | _MLP).values() for path in paths)
_PATHS = {
    **_ATTENTION,
    **_MLP,
    **{f"{name[0]}_proj": paths for name, paths in _ATTENTION.items()},
    **{f"{name}_proj": paths for name, paths in _MLP.items()},
    "c_attn": _EVERYTHING[:3],
    "c_fc": ("mlp.up",),
    "c_proj": ("attention.output", "mlp.down"),
    "all": _EVERYTHING,
    "all-linear": _EVERYTHING,
}


def lora_targets(value: str, config: ModelConfig) -> list[str]:
    """The matrices' paths within a layer."""
    chosen: set[str] = set()
    for name in re.findall(r"[^\s,'\"\[\]]+", value) or [value]:
        if name not in _PATHS:
            hint = did_you_mean(name, _PATHS) or f" Choose from {', '.join(_ATTENTION | _MLP)}."
            raise UserError(f"lora_target_modules: there is no module {name!r}.{hint}")
        if _PATHS[name] == _MLP["gate"] and not config.gated_mlp:
            raise UserError(f"lora_target_modules: this model has no {name}. Leave it out.")
        chosen.update(_PATHS[name])
    return [path for path in _EVERYTHING if path in chosen and (path != "mlp.gate" or config.gated_mlp)]
