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
from paddle import Tensor, nn

from knover.models.base import DialogueModel
from knover.models.latent_attention import LatentAttention
from knover.models.layers import Norm
from knover.models.narrow_products import QuantizedMatrix
from knover.parallel.collectives import with_summed_gradient
from knover.parallel.quantized import TensorParallelQuantizedMatrix
from knover.runtime.dist_tensors import REPLICATED, all_reduce_sum, from_local, to_local
from knover.runtime.ranks import Ranks

_BY_ROWS = ("output", "down")


def split_layers(model: DialogueModel, ranks: Ranks) -> None:
    """Call it before the weights are loaded, so that no rank ever holds them all."""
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
    if isinstance(block, LatentAttention):
        _split_latent_attention(block, mesh)
        return
    for name, module in block.named_sublayers():
        if isinstance(module, Norm):
            _sum_grads_over_ranks(module, mesh)
        elif hasattr(module, "weight"):
            _split_linear(module, mesh, is_by_rows=name.rpartition(".")[2] in _BY_ROWS)


def _split_latent_attention(attention: Any, mesh: Any) -> None:
    """Every rank makes the whole latent vectors and the rotary key, and from them its own heads."""
    _split_linear(attention.query, mesh, is_by_rows=False)
    _split_linear(attention.kv_up, mesh, is_by_rows=False)
    _split_linear(attention.output, mesh, is_by_rows=True)

    def sum_grad_over_ranks(_layer: object, inputs: tuple[Tensor, int]) -> tuple[Tensor, int]:
        rotary_key, heads = inputs
        return with_summed_gradient(from_local(rotary_key, mesh, REPLICATED)), heads

    attention.shared_key.register_forward_pre_hook(sum_grad_over_ranks)


def _split_linear(linear: Any, mesh: Any, is_by_rows: bool) -> None:
    adapter, axis = ("lora_a", 0) if is_by_rows else ("lora_b", 1)
    if hasattr(linear, adapter):
        setattr(linear, adapter, dist.shard_tensor(getattr(linear, adapter), mesh, [dist.Shard(axis)]))
    linear.register_forward_pre_hook(partial(_enter, mesh, dist.Shard(1) if is_by_rows else REPLICATED))
    linear.register_forward_post_hook(partial(_leave, REPLICATED if is_by_rows else dist.Shard(1)))
    if isinstance(linear.weight, QuantizedMatrix):
        _split_quantized(linear, mesh, is_by_rows)
        return
    # Paddle makes every weight of what it is given distributed, so it is given no norm and no router.
    plan: Any = {"linear": dist.RowWiseParallel() if is_by_rows else dist.ColWiseParallel()}
    with _quietly():
        dist.parallelize(nn.LayerDict({"linear": linear}), mesh=mesh, config={"mp_config": {"parallelize_plan": plan}})


def _split_quantized(linear: Any, mesh: Any, is_by_rows: bool) -> None:
    linear.weight = TensorParallelQuantizedMatrix(linear.weight, mesh, axis=0 if is_by_rows else 1)
    if linear.bias is not None and not is_by_rows:
        linear.bias = dist.shard_tensor(linear.bias, mesh, [dist.Shard(0)])
    # As `parallelize` would. Otherwise the first product makes them distributed, after the optimiser has taken them.
    for name, weight in list(linear.named_parameters(include_sublayers=False)):
        if not weight.is_dist():
            setattr(linear, name, dist.shard_tensor(weight, mesh, [REPLICATED]))


def _sum_grads_over_ranks(norm: Norm, mesh: Any) -> None:
    """A QK-norm's weights are shared by all the heads, and a rank sees the gradient of its own heads alone."""
    for weight in norm.parameters():
        if not weight.stop_gradient:
            weight.register_hook(partial(all_reduce_sum, mesh=mesh))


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
