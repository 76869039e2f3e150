"""Whether offloaded activations come back as they left, and whether they leave the GPU's memory."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import paddle
from paddle import Tensor

from knover.commands.doctor.check import Check, Result
from knover.runtime.device import is_gpu
from knover.runtime.tensors import Floats, tensor, to_floats
from knover.training.offloading import Offloader, recompute_from_host

_TOKENS, _WIDTH, _LAYERS = 1024, 64, 8

Layer = Callable[[Tensor], Tensor]
RunLayer = Callable[[Layer, Tensor], Tensor]


def offloading_checks() -> Iterator[Check]:
    why_skipped = "" if is_gpu() else "on a CPU it saves nothing"
    yield Check("offloaded activations give the same gradients", _gives_the_same_gradients)
    yield Check("offloaded activations leave the device", _frees_memory, why_skipped)


def _gives_the_same_gradients() -> Result:
    expected = _train(_run_plainly)[0]
    errors = [np.abs(_train(run)[0] - expected).max() for run in (_run_offloaded, recompute_from_host)]
    error = float(np.max(errors) / np.abs(expected).max())
    return Result(error <= 1e-6, f"error {error:.0e}, limit 1e-06")


def _frees_memory() -> Result:
    plain, *offloaded = (_train(run)[1] for run in (_run_plainly, _run_offloaded, recompute_from_host))
    return Result(max(offloaded) < plain / _LAYERS, f"{max(offloaded) / 2**20:.1f} MB kept, of {plain / 2**20:.1f}")


def _train(run_layer: RunLayer) -> tuple[Floats, int]:
    """The weight's gradient, and the device's memory that the forward pass left in use."""
    rng = np.random.default_rng(0)
    weight = paddle.create_parameter([_WIDTH, _WIDTH], "float32", default_initializer=paddle.nn.initializer.Constant())
    weight.set_value(rng.standard_normal((_WIDTH, _WIDTH), np.float32) / _WIDTH)
    before = _allocated_bytes()
    hidden = tensor(rng.standard_normal((_TOKENS, _WIDTH), np.float32))
    for _ in range(_LAYERS):
        hidden = run_layer(partial(_layer, weight), hidden)
    kept = _allocated_bytes() - before
    (grad,) = paddle.grad([(hidden * hidden).mean()], [weight])
    return to_floats(grad), kept


def _layer(weight: Tensor, hidden: Tensor) -> Tensor:
    """It saves whole tensors, and views with strides and an offset."""
    product = hidden @ weight
    return hidden + paddle.tile(paddle.tanh(product)[:, ::2] * product[:, 1::2], [1, 2])


def _run_plainly(layer: Layer, hidden: Tensor) -> Tensor:
    return layer(hidden)


def _run_offloaded(layer: Layer, hidden: Tensor) -> Tensor:
    with Offloader():
        return layer(hidden)


def _allocated_bytes() -> int:
    return int(paddle.device.cuda.memory_allocated()) if is_gpu() else 0
