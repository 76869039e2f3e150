"""Summing the gradients of the ranks' batches."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import paddle
from paddle import Tensor, nn

from knover.models.base import DialogueModel, Term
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
        has_whole_weights = degrees.mp == degrees.pp == 1 and not degrees.shards_weights
        self._uses_data_parallel = degrees.data > 1 and has_whole_weights and not model.config.num_experts
        self.loss: Any = loss
        self.loss_factor = 1
        """What to multiply the loss by, so that the result is the sum over the ranks."""
        if self._uses_data_parallel:
            # A batch may have no use for a head.
            self.loss = paddle.DataParallel(_Loss(model, loss), find_unused_parameters=True)
            self.loss_factor = degrees.data  # DataParallel takes the mean

    def batch(self, is_last: bool) -> AbstractContextManager[Any]:
        """Enter this around a batch's forward and backward passes. Only a step's last batch communicates."""
        if self._uses_data_parallel and not is_last:
            no_sync: AbstractContextManager[Any] = self.loss.no_sync()
            return no_sync
        return nullcontext()

    def take(self) -> dict[str, Tensor]:
        """Return this rank's shard of each summed gradient, and clear the weights' own."""
        used = {name for name, weight in self._weights.items() if _has_grad(weight)}
        needs_all_reduce = self._ranks.degrees.data > 1 and not self._uses_data_parallel
        if needs_all_reduce:  # every rank must take part in the sum for a weight that any of them used
            used = set().union(*self._ranks.gather(used))
        grads = {}
        with paddle.no_grad():
            for name, weight in self._weights.items():
                if name in used:
                    grads[name] = self._all_reduced_grad(weight) if needs_all_reduce else _local_grad(weight)
                    weight.clear_gradient(False)  # by position: a keyword is ignored, and the memory zeroed
        return grads

    def _all_reduced_grad(self, weight: Any) -> Tensor:
        # The backward pass has already summed a sharded weight's gradient over the ranks that share that weight.
        is_summed_over_shards = weight.is_dist() and self._ranks.degrees.shards_weights
        return all_reduce_sum(_local_grad(weight), self._ranks.mesh("dp" if is_summed_over_shards else "data"))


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
