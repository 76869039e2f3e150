"""Each CPU kernel against its plain twin."""

import numpy as np
import paddle
import pytest

from knover.runtime import kernels

ANGLES = [paddle.to_tensor(f(np.arange(21, dtype="float32").reshape(7, 1, 3))) for f in (np.cos, np.sin)]
OPERATIONS = {
    "linear": (kernels.linear, [(7, 5), (5, 3), (3,)]),
    "add_bias": (kernels.add_bias, [(7, 5), (5,)]),
    "layer_norm": (lambda *tensors: kernels.layer_norm(*tensors, 1e-3), [(7, 5), (5,), (5,)]),
    "rms_norm": (lambda *tensors: kernels.rms_norm(*tensors, 1e-3), [(7, 5), (5,)]),
    "rotate": (lambda states: kernels.rotate(states, *ANGLES, interleaved=False), [(7, 2, 6)]),
    "rotate a part, interleaved": (lambda states: kernels.rotate(states, *ANGLES, interleaved=True), [(7, 2, 10)]),
}


def value_and_gradients(operation, shapes, frozen):
    rng = np.random.default_rng(0)
    inputs = [
        paddle.to_tensor(rng.normal(1, 2, shape).astype("float32"), stop_gradient=index in frozen)
        for index, shape in enumerate(shapes)
    ]
    result = operation(*inputs)
    (result * paddle.to_tensor(rng.normal(size=result.shape).astype("float32"))).sum().backward()
    return [result.numpy(), *(None if item.grad is None else item.grad.numpy() for item in inputs)]


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("frozen", [(), (0,), (1, 2)])
def test_values_and_gradients(name, frozen, monkeypatch):
    fast = value_and_gradients(*OPERATIONS[name], frozen)
    monkeypatch.setattr(kernels, "is_plain", lambda _: True)
    # Nothing is frozen for the twin: with a frozen scale, Paddle's CPU layer norm leaves it out of the gradient.
    for index, (ours, plain) in enumerate(zip(fast, value_and_gradients(*OPERATIONS[name], ()), strict=True), -1):
        if index in frozen:
            assert ours is None
        else:
            np.testing.assert_allclose(ours, plain, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("is_plain", [False, True])
def test_dropout_keeps_the_mean_and_passes_gradients_through_the_same_mask(is_plain, monkeypatch):
    monkeypatch.setattr(kernels, "is_plain", lambda _: is_plain)
    ones = paddle.to_tensor(np.ones((301, 333), "float32"), stop_gradient=False)
    paddle.seed(1)
    first, second = kernels.dropout(ones, 0.2), kernels.dropout(ones, 0.2)
    first.sum().backward()
    assert np.unique(first.numpy()) == pytest.approx([0, 1.25], rel=1e-4)
    assert (first.numpy() == 0).mean() == pytest.approx(0.2, abs=0.005)
    assert ((first.numpy() == 0) & (second.numpy() == 0)).mean() == pytest.approx(0.04, abs=0.005)
    np.testing.assert_allclose(ones.grad.numpy(), first.numpy(), rtol=1e-6)
    paddle.seed(1)
    assert kernels.dropout(ones, 0.2).equal_all(first)
