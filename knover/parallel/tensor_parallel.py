"""Each rank holds some of every layer's heads, and a part of its MLP.

Paddle's `parallelize` splits the matrices and does the communication. Only the products see its distributed tensors:
between them, a rank works on its own heads as on a smaller model.
"""

import dataclasses
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import paddle.distributed as dist
from paddle import Tensor

from knover.models.base import DialogueModel
from knover.runtime.dist_tensors import REPLICATED, from_local, to_local
from knover.runtime.ranks import Ranks

_BY_ROWS = ("output", "down")


def split_layers(model: DialogueModel, ranks: Ranks) -> None:
    """Before the weights are filled, so that no rank ever holds them all."""
    mesh, parts = ranks.mesh("mp"), ranks.degrees.mp
    for layer in model.transformer.layers:
        for block in (layer.attention, layer.mlp):
            _split_block(block, mesh)
    config = model.config
    model.transformer.own_config = dataclasses.replace(
        config,
        num_attention_heads=config.num_attention_heads // parts,
        num_key_value_heads=config.num_key_value_heads // parts,
    )
    model.transformer.own_part = ranks.mp_index, parts


def _split_block(block: Any, mesh: Any) -> None:
    plan: dict[str, Any] = {}
    for name, linear in block.named_sublayers():
        if not hasattr(linear, "weight"):
            continue
        is_by_rows = name.rpartition(".")[2] in _BY_ROWS
        plan[name] = dist.RowWiseParallel() if is_by_rows else dist.ColWiseParallel()
        adapter, axis = ("lora_a", 0) if is_by_rows else ("lora_b", 1)
        if hasattr(linear, adapter):
            setattr(linear, adapter, dist.shard_tensor(getattr(linear, adapter), mesh, [dist.Shard(axis)]))
        linear.register_forward_pre_hook(partial(_enter, mesh, dist.Shard(1) if is_by_rows else REPLICATED))
        linear.register_forward_post_hook(partial(_leave, REPLICATED if is_by_rows else dist.Shard(1)))
    with _quietly():
        dist.parallelize(block, mesh=mesh, config={"mp_config": {"parallelize_plan": plan}})


def _enter(mesh: Any, placement: Any, _layer: object, inputs: tuple[Tensor]) -> Tensor:
    return from_local(inputs[0], mesh, placement)


def _leave(placement: Any, _layer: object, _inputs: object, output: Tensor) -> Tensor:
    return to_local(output, placement)


@contextmanager
def _quietly() -> Iterator[None]:
    """Paddle warns of each linear layer that is not its own class."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
