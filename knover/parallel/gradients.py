"""Adding up the gradients of the ranks' batches."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import paddle
from paddle import Tensor, nn

from knover.models.base import DialogueModel, Term
from knover.parallel.pieces import off_mesh, piece_of, summed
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
    """Paddle's DataParallel does it during the backward pass. It cannot take split weights: theirs are summed after."""

    def __init__(self, model: DialogueModel, loss: Loss, ranks: Ranks) -> None:
        degrees = ranks.degrees
        self._ranks = ranks
        self._weights = model.trainable()
        is_whole = degrees.mp == 1 and not degrees.shards_weights
        # Each of a step's batches uses other experts, and DataParallel looks only at the last.
        self._is_wrapped = degrees.data > 1 and is_whole and not model.config.num_experts
        self.loss: Any = loss
        if self._is_wrapped:  # a batch may have no use for a head
            self.loss = paddle.DataParallel(_Loss(model, loss), find_unused_parameters=True)
        self.loss_factor = degrees.data if self._is_wrapped else 1
        """DataParallel takes the mean."""

    def batch(self, is_last: bool) -> AbstractContextManager[Any]:
        """Around a batch's two passes."""
        return self.loss.no_sync() if self._is_wrapped and not is_last else nullcontext()

    def take(self) -> dict[str, Tensor]:
        """This rank's piece of each gradient. The weights are left without."""
        used = {name for name, weight in self._weights.items() if _has_gradient(weight)}
        owes_sums = self._ranks.degrees.data > 1 and not self._is_wrapped
        if owes_sums:
            used = set().union(*self._ranks.gather(used))
        gradients = {}
        with paddle.no_grad():
            for name, weight in self._weights.items():
                if name in used:
                    gradients[name] = self._summed(weight) if owes_sums else _own_gradient(weight)
                    weight.clear_gradient(False)  # by position: a keyword is ignored, and the memory zeroed
        return gradients

    def _summed(self, weight: Any) -> Tensor:
        is_summed_over_shards = weight.is_dist() and self._ranks.degrees.shards_weights
        return summed(_own_gradient(weight), self._ranks.mesh("dp" if is_summed_over_shards else "data"))


def _has_gradient(weight: Any) -> bool:
    """A split weight keeps an empty one after it is cleared."""
    return weight.grad is not None and (not weight.is_dist() or weight.grad._is_dense_tensor_hold_allocation())


def _own_gradient(weight: Any) -> Tensor:
    if not _has_gradient(weight):
        return paddle.zeros_like(piece_of(weight))
    gradient: Tensor = weight.grad.detach()
    piece = off_mesh(gradient, weight.placements[0]) if weight.is_dist() else gradient
    return piece.view(piece.shape)  # a view keeps the memory when the gradient is cleared
