"""The operations that have a faster form on a CPU. Elsewhere they are plain Paddle."""

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from knover.runtime import cpu_kernels


def is_plain(hidden: Tensor) -> bool:
    return not hidden.place.is_cpu_place() or hidden.dtype != paddle.float32 or hidden.is_dist()


def linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None or is_plain(hidden):
        return F.linear(hidden, weight, bias)
    return cpu_kernels.Linear.run(hidden, weight, bias)


def add_bias(hidden: Tensor, bias: Tensor) -> Tensor:
    return hidden + bias if is_plain(hidden) else cpu_kernels.AddBias.run(hidden, bias)


def layer_norm(hidden: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    if is_plain(hidden):
        return F.layer_norm(hidden, weight.shape, weight, bias, epsilon)
    return cpu_kernels.Norm.run(epsilon, hidden, weight, bias)


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if is_plain(hidden):
        hidden = hidden.astype("float32")
        return hidden * paddle.rsqrt((hidden * hidden).mean(-1, keepdim=True) + epsilon) * weight
    return cpu_kernels.Norm.run(epsilon, hidden, weight)


def dropout(hidden: Tensor, rate: float) -> Tensor:
    if not rate:
        return hidden
    if hidden.is_dist():  # each rank's share of the mask that one process would draw
        return hidden * dropout(paddle.ones(hidden.shape, hidden.dtype), rate)
    return F.dropout(hidden, rate) if is_plain(hidden) else cpu_kernels.Dropout.run(hidden, rate)
