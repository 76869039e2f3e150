"""The operations that have a faster form on a CPU. Elsewhere they are plain Paddle. `hidden` is [tokens, width]."""

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from knover.runtime import cpu_bfloat16, cpu_kernels


def uses_cpu_kernels() -> bool:
    return bool(paddle.get_device() == "cpu")


def is_plain(hidden: Tensor) -> bool:
    """Whether Paddle's own operations have to be used, as on a GPU."""
    return not uses_cpu_kernels() or hidden.dtype != paddle.float32 or hidden.is_dist()


def autocast_dtype() -> str | None:
    """float16 or bfloat16 inside mixed precision, and None outside it."""
    return paddle.amp.get_autocast_dtype() if paddle.amp.is_autocast_enabled() else None


def linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if bias is not None and weight.is_dist():
        # On a GPU, F.linear with a bias would gather a split weight on every rank.
        product: Tensor = hidden @ weight
        return product + bias.astype(product.dtype)
    if cpu_bfloat16.applies_to(hidden) and not (is_plain(hidden) or weight.is_dist()):
        return cpu_bfloat16.Linear.run(False, hidden, weight, *([] if bias is None else [bias]))
    if bias is None or is_plain(hidden):
        return F.linear(hidden, weight, bias)
    return cpu_kernels.Linear.run(hidden, weight, bias)


def linear_transposed(hidden: Tensor, weight: Tensor) -> Tensor:
    """`hidden @ weight.T`"""
    if cpu_bfloat16.applies_to(hidden) and not (is_plain(hidden) or weight.is_dist()):
        return cpu_bfloat16.Linear.run(True, hidden, weight)
    product: Tensor = paddle.matmul(hidden, weight, transpose_y=True)
    return product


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


def rotate(states: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turn pairs of coordinates of [tokens, heads, size] by angles of shape [tokens, 1, pairs].

    A pair is two neighbours if `interleaved`, or else one coordinate from each half. Any beyond the pairs stay.
    """
    pairs = cos.shape[-1]
    if interleaved:
        halves = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        halves = slice(0, pairs), slice(pairs, 2 * pairs)
    if not is_plain(states):
        return cpu_kernels.Rotate.run(states, cpu_kernels.as_array(cos), cpu_kernels.as_array(sin), halves)
    wide = states.astype("float32")
    first, second = wide[:, :, halves[0]], wide[:, :, halves[1]]
    turned = [first * cos - second * sin, second * cos + first * sin]
    rotated = paddle.stack(turned, axis=3 if interleaved else 2).flatten(2)
    if 2 * pairs < states.shape[-1]:
        rotated = paddle.concat([rotated, wide[:, :, 2 * pairs :]], axis=-1)
    return rotated.astype(states.dtype)


def dropout(hidden: Tensor, rate: float) -> Tensor:
    if not rate:
        return hidden
    if hidden.is_dist():  # each rank's share of the mask that one process would draw
        return hidden * dropout(paddle.ones(hidden.shape, hidden.dtype), rate)
    return F.dropout(hidden, rate) if is_plain(hidden) else cpu_kernels.Dropout.run(hidden, rate)
