"""bf16=true on a CPU that has the instructions."""

import ml_dtypes
import numpy as np
import paddle
import pytest

from knover.runtime import cpu_bfloat16, kernels
from tests.support import losses, run

pytestmark = pytest.mark.skipif(not cpu_bfloat16.is_supported(), reason="this CPU has no AVX-512 BF16")


def rounded(rng, *shape):
    return rng.normal(size=shape).astype(ml_dtypes.bfloat16).astype(np.float32)


@pytest.mark.parametrize("kind", ["bias", "no bias", "transposed", "frozen"])
def test_on_values_that_need_no_rounding_it_equals_the_plain_product(kind):
    rng = np.random.default_rng(0)
    arrays = [rounded(rng, 70, 24), rounded(rng, 40, 24) if kind == "transposed" else rounded(rng, 24, 40)]
    arrays += [rounded(rng, 40)] * (kind == "bias")
    grad = paddle.to_tensor(rounded(rng, 70, 40))

    def output_and_grads():
        hidden, weight, *bias = tensors = [paddle.to_tensor(array, stop_gradient=False) for array in arrays]
        weight.stop_gradient = kind == "frozen"
        if kind == "transposed":
            output = kernels.linear_transposed(hidden, weight)
        else:
            output = kernels.linear(hidden, weight, bias[0] if bias else None)
        output.backward(grad)
        return [output.numpy(), *(tensor.grad.numpy() for tensor in tensors if not tensor.stop_gradient)]

    with cpu_bfloat16.enabled():
        found = output_and_grads()
    for ours, plain in zip(found, output_and_grads(), strict=True):
        np.testing.assert_allclose(ours, plain, atol=1e-4)


def test_training_stays_close_to_float32_and_recomputing_changes_nothing(training, monkeypatch):
    monkeypatch.setattr(cpu_bfloat16, "FEWEST_ROWS", 1)
    run("train", **training).ok()
    outcome = run("train", **training | {"save_path": "half"}, bf16=True).ok()
    run("train", **training | {"save_path": "again"}, bf16=True, use_recompute=True).ok()
    assert "linear layers multiply in bfloat16" in outcome.out
    assert losses("half") != losses("out")
    assert dict(losses("half")) == pytest.approx(dict(losses("out")), rel=0.01)
    assert dict(losses("again")) == pytest.approx(dict(losses("half")), rel=1e-6)
