"""Each rank holds a shard of the layers' matrices, and gathers one only while it multiplies with it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor, nn

from knover.data.batch import Ints
from knover.models.base import DialogueModel
from knover.models.experts import DROPPED
from knover.models.narrow_products import QuantizedMatrix
from knover.parallel.collectives import all_gather
from knover.parallel.expert_parallel import is_expert_weight, routed_experts
from knover.parallel.quantized import ShardedQuantizedMatrix
from knover.runtime.backward_order import together
from knover.runtime.dist_tensors import all_reduce_sum, to_local
from knover.runtime.ranks import Ranks
from knover.runtime.tensors import tensor


def shard_layers(model: DialogueModel, ranks: Ranks) -> None:
    """Call it before the weights are loaded. A matrix whose rows do not divide evenly stays whole."""
    mesh = ranks.mesh("sharding")
    has_own_experts = any(map(is_expert_weight, model.weights_elsewhere))
    expert_mesh = _mesh_of_own_experts(ranks) if has_own_experts else mesh
    for name, module in model.transformer.layers.named_sublayers(prefix="transformer.layers"):
        if not is_expert_weight(name):
            _shard_matrix(module, mesh)
        elif expert_mesh is not None:
            _shard_matrix(module, expert_mesh)
    if expert_mesh is not None:
        for experts in routed_experts(model):
            experts.run = partial(_run_the_same_experts, experts.run, len(experts), expert_mesh)


def sharded_modules(model: DialogueModel) -> list[nn.Layer]:
    """Those that gather their matrix from other ranks."""
    found = []
    for module in model.transformer.layers.sublayers():
        weight: Any = getattr(module, "weight", None)
        if isinstance(weight, ShardedQuantizedMatrix) or (isinstance(weight, Tensor) and weight.is_dist()):
            found.append(module)
    return found


def _mesh_of_own_experts(ranks: Ranks) -> Any:
    """The ranks of this sharding group that hold this rank's experts. None if the experts stay whole."""
    sharding, ep = ranks.degrees.sharding, ranks.degrees.ep
    if sharding == ep or sharding % ep:
        return None
    return dist.ProcessMesh(ranks.along("sharding")[ranks.ep_index :: ep], dim_names=["sharding"])


def _shard_matrix(module: Any, mesh: Any) -> None:
    weight = getattr(module, "weight", None)
    if isinstance(weight, QuantizedMatrix):
        module.weight = ShardedQuantizedMatrix(weight, mesh)
    elif weight is not None and weight.ndim == 2 and weight.shape[0] % len(mesh.process_ids) == 0:
        module.weight = dist.shard_tensor(weight, mesh, [dist.Shard(0)])
        if weight.dtype == paddle.float32:  # narrow_products gathers the others, in both passes
            module.register_forward_pre_hook(_gather)
            module.register_forward_post_hook(_release)


def _gather(module: Any, inputs: tuple[Tensor]) -> Tensor:
    hidden, shard = inputs[0], to_local(module.weight, dist.Shard(0))
    if not module.weight.stop_gradient:  # the backward pass goes on only once it has summed the weight's gradient
        hidden, shard = together(hidden, shard)
    vars(module)["weight"] = all_gather(shard, module.weight.process_mesh)  # hides the parameter until _release
    return hidden


def _release(module: Any, _inputs: object, _output: object) -> None:
    del vars(module)["weight"]


def _run_the_same_experts(
    run: Callable[[Tensor, Ints], Tensor], num_experts: int, mesh: Any, hidden: Tensor, chosen: Ints
) -> Tensor:
    """An expert that one rank gathers, all must gather. A rank with no token for it gives it a row of zeros."""
    own_load = np.bincount(chosen[chosen != DROPPED], minlength=num_experts)
    load: Ints = all_reduce_sum(tensor(own_load), mesh).numpy()
    idle = np.flatnonzero((load > 0) & (own_load == 0))
    if not len(idle):
        return run(hidden, chosen)
    more_choices = np.full((len(idle), chosen.shape[1]), DROPPED)
    more_choices[:, 0] = idle
    zeros = paddle.zeros([len(idle), hidden.shape[1]], hidden.dtype)
    return run(paddle.concat([hidden, zeros]), np.concatenate([chosen, more_choices]))[: len(hidden)]
