"""FSDP, DeepSpeed, and tensor and context parallelism, as our sharding and degrees."""

import json
import re
from enum import IntEnum
from typing import Any

from knover.common.paths import locate
from knover.compat.translation import Translation


class Sharded(IntEnum):
    """What the ranks divide between them."""

    NOTHING = 0
    OPTIMIZER_STATE = 1
    WEIGHTS = 2


_CONTEXT_DEGREES = ("context_parallel_size", "context_parallel.size", "sequence_parallel_degree")
_ZERO_STAGES = {"0": Sharded.NOTHING, "1": Sharded.OPTIMIZER_STATE, "2": Sharded.OPTIMIZER_STATE, "3": Sharded.WEIGHTS}


def translate_sharding(file: Translation) -> None:
    splits_layers = file.get("tensor_parallel_size", 1) > 1
    if splits_layers:
        file.copy("mp_degree", "tensor_parallel_size")
    fsdp_keys = [name for name in file.nodes if name in ("fsdp", "fsdp_config") or name.startswith("fsdp_config.")]
    if not file.is_training:
        for name in ("deepspeed", "dp_shard_size", "dp_replicate_size", *_CONTEXT_DEGREES, *fsdp_keys):
            file.skip(name, "only training reads it")
        return

    if file.get(file.first(*_CONTEXT_DEGREES), 1) > 1:
        file.copy("cp_degree", *_CONTEXT_DEGREES)
        file.default(is_distributed=True)
    if file.get("dp_replicate_size", 1) > 1:
        file.copy("dp_degree", "dp_replicate_size")
    if file.get("dp_shard_size", 1) > 1:
        file.copy("sharding_degree", "dp_shard_size")
    if splits_layers or file.get("dp_replicate_size", 1) > 1:
        file.default(is_distributed=True)

    if "deepspeed" in file.nodes:
        name, sharded = "deepspeed", Sharded.NOTHING
        with file.reading(name):
            sharded = _deepspeed(file)
    elif fsdp_keys:
        name, sharded = fsdp_keys[0], _fsdp(file)
    elif file.get("dp_shard_size", 1) > 1:
        name, sharded = "dp_shard_size", Sharded.WEIGHTS
    else:
        return

    file.default(is_distributed=True)
    if sharded >= Sharded.OPTIMIZER_STATE:
        file.set("use_sharding", True, name)
    if sharded == Sharded.WEIGHTS:
        if splits_layers:
            file.note(f"{name}: beside tensor_parallel_size, only the optimiser's state is sharded.")
        else:
            file.set("shard_weights", True, name)


def _fsdp(file: Translation) -> Sharded:
    strategies = [*file.get_list("fsdp"), file.get("fsdp_config.fsdp_sharding_strategy", "")]
    strategies = [strategy.lower() for strategy in strategies]
    if "no_shard" in strategies or "false" in strategies:
        return Sharded.NOTHING
    reshards = file.first("fsdp_config.reshard_after_forward", "fsdp_config.fsdp_reshard_after_forward")
    if "shard_grad_op" in strategies or not file.get(reshards, True):
        return Sharded.OPTIMIZER_STATE
    return Sharded.WEIGHTS


def _deepspeed(file: Translation) -> Sharded:
    config = _deepspeed_config(file)
    if "scheduler" in config or _value(config, "optimizer", "type").lower() not in ("", "adam", "adamw"):
        raise ValueError(
            "refused, because DeepSpeed's own optimisers and schedules are not implemented. "
            "Take them out of its config, and set optimizer and lr_scheduler in this file."
        )
    devices = {_value(config, "zero_optimization", part, "device") for part in ("offload_optimizer", "offload_param")}
    if devices - {"", "none"}:
        file.note("deepspeed: nothing is offloaded, so the job needs more device memory; dry_run=true estimates it.")
    stage = _value(config, "zero_optimization", "stage") or "0"
    if stage not in _ZERO_STAGES:
        raise ValueError(f"expected a ZeRO stage from 0 to 3, found {stage!r}.")
    return _ZERO_STAGES[stage]


def _deepspeed_config(file: Translation) -> Any:
    """The key holds the config itself, or names a JSON file."""
    node = file.nodes["deepspeed"]
    if node.children:
        return node.plain()
    path = locate(node.text, file.folders)
    if path.is_file():
        try:
            return dict(json.loads(path.read_bytes()))
        except (OSError, TypeError, ValueError) as error:
            raise ValueError(f"cannot read {path} as a JSON object ({error}). Check the file.") from None
    # The files that come with Axolotl say in their names all that matters here.
    shipped = re.fullmatch(r"zero([123])\w*\.json", path.name)
    if not shipped:
        raise ValueError(f"there is no file {node.text}. Check the path.")
    device = "cpu" if "offload" in path.name else "none"
    return {"zero_optimization": {"stage": shipped[1], "offload_param": {"device": device}}}


def _value(config: Any, *keys: str) -> str:
    """The value below these nested keys as text, or nothing."""
    for key in keys:
        if not isinstance(config, dict) or key not in config:
            return ""
        config = config[key]
    return str(config)
