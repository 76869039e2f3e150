"""FSDP, DeepSpeed and tensor parallelism, as our sharding and degrees."""

import re
from enum import IntEnum
from pathlib import Path

from knover.common.errors import UserError
from knover.common.paths import locate
from knover.compat.translation import Translation
from knover.compat.yaml_file import Node, read_yaml


class Sharded(IntEnum):
    """What the ranks divide between them."""

    NOTHING = 0
    OPTIMIZER_STATE = 1
    WEIGHTS = 2


def translate_sharding(file: Translation) -> None:
    splits_layers = file.get("tensor_parallel_size", 1) > 1
    if splits_layers:
        file.copy("mp_degree", "tensor_parallel_size")
    fsdp_keys = [name for name in file.nodes if name in ("fsdp", "fsdp_config") or name.startswith("fsdp_config.")]
    if not file.is_training:
        for name in ("deepspeed", "dp_shard_size", "dp_replicate_size", *fsdp_keys):
            file.skip(name, "only training reads it")
        return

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
        is_quantised = file.get("adapter", "").lower() == "qlora" or any(
            file.get(key, False) for key in ("load_in_4bit", "load_in_8bit")
        )
        if is_quantised or splits_layers:
            file.note(
                f"{name}: with a quantised base or tensor parallelism, only the optimiser's state is sharded, "
                "so each rank needs more memory."
            )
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
    config = file.nodes["deepspeed"]
    if not config.children:
        path = locate(config.text, file.folders)
        if path.is_file():
            config = _read_json(path)
        elif shipped := re.fullmatch(r"zero([123])\w*\.json", path.name):  # Axolotl's own files are named by stage
            return _sharded_by_stage(file, shipped[1], is_offloaded="offload" in path.name)
        else:
            raise ValueError(f"there is no file {config.text}. Check the path.")

    optimizer = _value(config, "optimizer", "type")
    if "scheduler" in config.children or optimizer.lower() not in ("", "adam", "adamw"):
        raise ValueError(
            "refused, because DeepSpeed's own optimisers and schedules are not implemented. "
            "Take them out of its config, and set optimizer and lr_scheduler in this file."
        )
    devices = {_value(config, "zero_optimization", part, "device") for part in ("offload_optimizer", "offload_param")}
    stage = _value(config, "zero_optimization", "stage")
    return _sharded_by_stage(file, stage, is_offloaded=bool(devices - {"", "none"}))


def _read_json(path: Path) -> Node:
    try:
        return read_yaml(path)  # JSON is YAML
    except UserError as error:
        raise ValueError(str(error)) from None


def _sharded_by_stage(file: Translation, stage: str, is_offloaded: bool) -> Sharded:
    if is_offloaded:
        file.note("deepspeed: nothing is offloaded, so the job needs more device memory; dry_run=true estimates it.")
    if stage == "3":
        return Sharded.WEIGHTS
    if stage in ("1", "2"):
        return Sharded.OPTIMIZER_STATE
    if stage in ("", "0"):
        return Sharded.NOTHING
    raise ValueError(f"expected a ZeRO stage from 0 to 3, found {stage!r}.")


def _value(node: Node, *keys: str) -> str:
    """The text below these nested keys, or nothing."""
    for key in keys:
        if key not in node.children:
            return ""
        node = node.children[key]
    return node.text
