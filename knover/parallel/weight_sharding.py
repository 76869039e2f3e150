"""Each rank holds a shard of the layers' matrices, and gathers one only while it multiplies with it."""

from typing import Any

import paddle
import paddle.distributed as dist
from paddle.distributed.auto_parallel.api import dtensor_to_local

from knover.models.base import DialogueModel
from knover.models.narrow_products import QuantizedMatrix
from knover.parallel.quantized import ShardedQuantizedMatrix
from knover.runtime.dist_tensors import PARTIAL_SUM, REPLICATED
from knover.runtime.ranks import Ranks


def shard_layers(model: DialogueModel, ranks: Ranks) -> None:
    """Call it before the weights are loaded. A matrix whose rows do not divide evenly stays whole."""
    mesh = ranks.mesh("sharding")
    modules: list[Any] = model.transformer.layers.sublayers()
    for module in modules:
        weight = getattr(module, "weight", None)
        if isinstance(weight, QuantizedMatrix):
            module.weight = ShardedQuantizedMatrix(weight, mesh)
        elif weight is not None and weight.ndim == 2 and weight.shape[0] % ranks.degrees.sharding == 0:
            module.weight = dist.shard_tensor(weight, mesh, [dist.Shard(0)])
            if weight.dtype == paddle.float32:  # narrow_products gathers the others, in both passes
                module.register_forward_pre_hook(_gather)
                module.register_forward_post_hook(_release)


def _gather(module: Any, _inputs: object) -> None:
    mesh = module.weight.process_mesh
    whole = dist.reshard(module.weight, mesh, [REPLICATED])
    # This does nothing in the forward pass. In the backward pass it all-reduces the gradient before the call above
    # shards it, since gloo has no reduce-scatter.
    whole = dist.reshard(whole, mesh, [REPLICATED])
    vars(module)["weight"] = dtensor_to_local(whole, mesh, [PARTIAL_SUM])  # hides the parameter until _release


def _release(module: Any, _inputs: object, _output: object) -> None:
    del vars(module)["weight"]
