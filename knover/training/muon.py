"""Muon: momentum whose singular values are evened out, so that a matrix learns in all its directions at once.

The method and its coefficients are Keller Jordan's (2024). The size of a step is that of Liu et al. (2025), "Muon is
Scalable for LLM Training", which lets it share AdamW's rate and weight decay.
"""

from collections.abc import Mapping

import paddle
from paddle import Tensor

from knover.config.training_options import StepOptions
from knover.runtime.tensors import Floats
from knover.training.adamw import Trained

_ITERATIONS = 5
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
_RMS_OF_AN_ADAM_STEP = 0.2


def orthogonalised(matrix: Tensor) -> Tensor:
    """The same singular vectors, with values of about 1, by Newton-Schulz iterations."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    flat = matrix.flatten()
    matrix = matrix * (flat @ flat + 1e-30).rsqrt()  # divide by the Frobenius norm
    for _ in range(_ITERATIONS):
        # X <- aX + (bA + cA^2)X, where A is the smaller of X X^T and X^T X.
        gram = paddle.matmul(matrix, matrix, transpose_x=is_tall, transpose_y=not is_tall)
        factor = paddle.addmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        if is_tall:
            matrix = paddle.addmm(matrix, matrix, factor, beta=_LINEAR)
        else:
            matrix = paddle.addmm(matrix, factor, matrix, beta=_LINEAR)
    return matrix


class Muon:
    SLOTS: tuple[str, ...] = ("moment1",)

    def __init__(self, matrices: Mapping[str, Trained], options: StepOptions) -> None:
        self._matrices = matrices
        self._options = options
        self._moments = {name: paddle.zeros_like(item.values) for name, item in matrices.items()}

    def step(self, learning_rate: float, grads: Mapping[str, Tensor]) -> None:
        beta = self._options.muon_momentum
        for name, matrix in self._matrices.items():
            if name not in grads:
                continue
            weighted_grad = grads[name] * (1 - beta)  # [inputs, outputs]
            momentum = self._moments[name].scale_(beta).add_(weighted_grad)
            update = orthogonalised(weighted_grad.add_(momentum * beta))  # Nesterov momentum
            lr = learning_rate * matrix.lr_scale
            update_scale = _RMS_OF_AN_ADAM_STEP * max(update.shape) ** 0.5
            weight = matrix.values.detach()
            weight.scale_(1 - lr * self._options.weight_decay)
            weight.add_(update.scale_(-lr * update_scale))

    def slot(self, kind: str, name: str) -> Tensor:
        return self._moments[name]

    def set_slot(self, kind: str, name: str, values: Floats) -> None:
        self._moments[name].set_value(values)

    def state_bytes(self) -> int:
        return sum(4 * int(moment.size) for moment in self._moments.values())
