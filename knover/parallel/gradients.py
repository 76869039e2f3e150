"""Summing the gradients of the ranks' batches."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import paddle
from paddle import Tensor, nn

from knover.models.base import DialogueModel, Term
from knover.parallel.expert_parallel import is_expert_weight, routed_experts
from knover.parallel.weight_sharding import sharded_modules
from knover.runtime.backward_order import in_strict_order
from knover.runtime.dist_tensors import all_reduce_sum, local_value, to_local
from knover.runtime.ranks import Ranks

Loss = Callable[[Any], dict[str, Term]]


class _Loss(nn.Layer):
    """A task's loss as a layer. DataParallel must see the whole forward pass, which may call the model twice."""

    def __init__(self, model: DialogueModel, loss: Loss) -> None:
        super().__init__()
        self.model = model
        self._loss = loss

    def forward(self, batch: Any) -> dict[str, Term]:
        return self._loss(batch)


class GradientSum:
    """Paddle's DataParallel sums them during the backward pass. Where it cannot, `take` sums them afterwards."""

    def __init__(self, model: DialogueModel, loss: Loss, ranks: Ranks) -> None:
        degrees = ranks.degrees
        self._ranks = ranks
        self._weights = model.trainable()
        # DataParallel cannot take sharded weights. With experts it would miss gradients: each of a step's batches
        # uses other experts, and it looks only at those of the last.
        has_whole_weights = degrees.ranks == degrees.data and not degrees.shards_weights
        self._uses_data_parallel = degrees.data > 1 and has_whole_weights and not model.config.num_experts
        self.loss: Any = loss
        self.loss_factor = 1 / degrees.cp  # the ranks that divide a batch all compute its loss
        """What to multiply the loss by, so that the result is the sum over the ranks."""
        if self._uses_data_parallel:
            # A batch may have no use for a head.
            self.loss = paddle.DataParallel(_Loss(model, loss), find_unused_parameters=True)
            self.loss_factor = degrees.data  # DataParallel takes the mean
        elif modules := _communicating_modules(model, ranks):
            self.loss = partial(_loss_in_strict_order, loss, modules)

    def batch(self, is_last: bool) -> AbstractContextManager[Any]:
        """Enter this around a batch's forward and backward passes. Only a step's last batch communicates."""
        if self._uses_data_parallel and not is_last:
            no_sync: AbstractContextManager[Any] = self.loss.no_sync()
            return no_sync
        return nullcontext()

    def take(self) -> dict[str, Tensor]:
        """Return this rank's shard of each summed gradient, and clear the weights' own."""
        used = {name for name, weight in self._weights.items() if _has_grad(weight)}
        needs_all_reduce = self._ranks.degrees.data * self._ranks.degrees.cp > 1 and not self._uses_data_parallel
        if needs_all_reduce:  # every rank must take part in the sum for a weight that any of them used
            used = set().union(*self._ranks.gather_along("data_and_cp", used))
        grads = {}
        with paddle.no_grad():
            for name, weight in self._weights.items():
                if name in used:
                    grads[name] = self._all_reduced_grad(name, weight) if needs_all_reduce else _local_grad(weight)
                    weight.clear_gradient(False)  # by position: a keyword is ignored, and the memory zeroed
        return grads

    def _all_reduced_grad(self, name: str, weight: Any) -> Tensor:
        axes = ["data_and_cp"]
        if weight.is_dist() and self._ranks.degrees.shards_weights:
            axes = ["dp", "cp"]  # the backward pass has summed it over the ranks that share the weight
        elif self._ranks.degrees.ep > 1 and is_expert_weight(name):
            axes = ["expert_replicas", "cp"]  # it already covers the batches of all the ranks that sent it tokens
        grad = _local_grad(weight)
        for axis in axes:
            grad = all_reduce_sum(grad, self._ranks.mesh(axis))
        return grad


def _communicating_modules(model: DialogueModel, ranks: Ranks) -> list[nn.Layer]:
    """Those whose backward passes must come in one order, on ranks that have other batches or use other experts."""
    degrees = ranks.degrees
    modules = sharded_modules(model) if degrees.shards_weights else []
    if degrees.shards_weights or degrees.ep > 1 or degrees.cp > 1:
        modules += routed_experts(model)
    if modules:  # a loss may take several passes through the layers
        for transformer in model.transformers():
            modules += [transformer.before_layers, transformer.after_layers]
    return modules


def _loss_in_strict_order(loss: Loss, modules: list[nn.Layer], batch: Any) -> dict[str, Term]:
    with in_strict_order(modules):
        return loss(batch)


def _has_grad(weight: Any) -> bool:
    if weight.grad is None:
        return False
    # A distributed weight keeps an empty gradient after it is cleared.
    return not weight.is_dist() or bool(weight.grad._is_dense_tensor_hold_allocation())


def _local_grad(weight: Any) -> Tensor:
    if not _has_grad(weight):
        return paddle.zeros_like(local_value(weight))
    grad: Tensor = weight.grad.detach()
    if weight.is_dist():
        grad = to_local(grad, weight.placements[0])
    return grad.view(grad.shape)  # a view keeps the memory when the weight's gradient is cleared
