"""The operations that have a faster form on a CPU. Elsewhere they are plain Paddle. `hidden` is [tokens, width]."""

from typing import NamedTuple

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from knover.runtime import cpu_bfloat16, cpu_dropout, cpu_kernels, cpu_linear, onednn


class Adapter(NamedTuple):
    """LoRA adds `scale * hidden @ a @ b` to a linear layer's output."""

    a: Tensor
    b: Tensor
    scale: float
    dropped: Tensor | None = None
    """With dropout, what the adapter reads in the place of `hidden`."""

    def update(self, hidden: Tensor) -> Tensor:
        low_rank = (hidden if self.dropped is None else self.dropped) @ self.a * self.scale  # [tokens, rank]
        update: Tensor = low_rank @ self.b
        return update


def uses_cpu_kernels() -> bool:
    return bool(paddle.get_device() == "cpu")


def is_plain(hidden: Tensor) -> bool:
    """Whether Paddle's own operations have to be used, as on a GPU."""
    return not uses_cpu_kernels() or hidden.dtype != paddle.float32 or hidden.is_dist()


def autocast_dtype() -> str | None:
    """float16 or bfloat16 inside mixed precision, and None outside it."""
    return paddle.amp.get_autocast_dtype() if paddle.amp.is_autocast_enabled() else None


def _is_plain_product(hidden: Tensor, weight: Tensor) -> bool:
    return is_plain(hidden) or weight.is_dist() or hidden.ndim != 2


def linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if bias is not None and weight.is_dist():
        # On a GPU, F.linear with a bias would gather a split weight on every rank.
        product: Tensor = hidden @ weight
        return product + bias.astype(product.dtype)
    in_bfloat16 = cpu_bfloat16.applies_to(hidden)
    if (bias is None and not in_bfloat16) or _is_plain_product(hidden, weight):
        return F.linear(hidden, weight, bias)
    return cpu_linear.Linear.run(cpu_linear.Form(in_bfloat16), hidden, weight, bias)


def adapted_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None, adapter: Adapter) -> Tensor:
    if _is_plain_product(hidden, weight):
        update = adapter.update(hidden)
        return linear(hidden, weight, bias) + update
    form = cpu_linear.Form(cpu_bfloat16.applies_to(hidden), lora_scale=adapter.scale)
    return cpu_linear.Linear.run(form, hidden, weight, bias, adapter.a, adapter.b, adapter.dropped)


def linear_transposed(hidden: Tensor, weight: Tensor) -> Tensor:
    """`hidden @ weight.T`"""
    if cpu_bfloat16.applies_to(hidden) and not _is_plain_product(hidden, weight):
        return cpu_linear.Linear.run(cpu_linear.Form(in_bfloat16=True, is_transposed=True), hidden, weight)
    product: Tensor = paddle.matmul(hidden, weight, transpose_y=True)
    return product


def activate(name: str, hidden: Tensor, factor: Tensor | None = None) -> Tensor:
    """`name` is a value of hidden_act. A gated MLP multiplies the result by `factor`."""
    if name in onednn.ACTIVATIONS and onednn.is_available() and not is_plain(hidden):
        return cpu_kernels.Activation.run(name, hidden, factor)
    activated: Tensor = F.gelu(hidden, approximate=True) if name == "gelu_new" else getattr(F, name)(hidden)
    return activated if factor is None else activated * factor


def add_bias(hidden: Tensor, bias: Tensor) -> Tensor:
    return hidden + bias if is_plain(hidden) else cpu_kernels.AddBias.run(hidden, bias)


def layer_norm(hidden: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    if is_plain(hidden):
        return F.layer_norm(hidden, weight.shape, weight, bias, epsilon)
    if onednn.can_sum_over_threads() and hidden.size:
        return cpu_kernels.LayerNorm.run(epsilon, hidden, weight, bias)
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


def dropout(hidden: Tensor, rate: float, residual: Tensor | None = None) -> Tensor:
    """Then adds the residual, if there is one."""
    if rate and hidden.is_dist():  # each rank's share of the mask that one process would draw
        hidden = hidden * dropout(paddle.ones(hidden.shape, hidden.dtype), rate)
    elif rate and is_plain(hidden):
        hidden = F.dropout(hidden, rate)
    elif rate and residual is not None and not is_plain(residual):
        return cpu_dropout.Dropout.run(rate, hidden, residual)
    elif rate:
        hidden = cpu_dropout.Dropout.run(rate, hidden, None)
    return hidden if residual is None else hidden + residual


def cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """From [labels, vocab_size] to each label's negative log-probability, and to the likeliest token in its place."""
    if is_plain(logits):
        losses = F.cross_entropy(logits.astype("float32"), labels, reduction="none")
        return losses.flatten(), logits.detach().argmax(-1)
    likeliest = np.empty(len(labels), np.int64)
    return cpu_kernels.CrossEntropy.run(logits, labels.numpy(), likeliest), paddle.to_tensor(likeliest)
