"""Each path that depends on the device, beside its plain twin: results and gradients, on random inputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from numpy.typing import NDArray
from paddle import Tensor
from paddle.distributed.fleet.utils import recompute

from knover.commands.doctor.check import Check, Result
from knover.commands.doctor.offloading import offloading_checks
from knover.decoding.log_probs import DeviceLogProbs, HostLogProbs, LogitEdits
from knover.models import narrow_products
from knover.models.cross_entropy import chunked_cross_entropy, labels_per_chunk
from knover.models.narrow_products import QuantizedMatrix
from knover.runtime import attention_fused, kernels
from knover.runtime.attention import SHORT_SEQUENCE, Mask, PlainKernel, Settings
from knover.runtime.attention_cpu import CpuKernel
from knover.runtime.precision import Precision, device_abilities, gpu_flags, products_use_tf32, set_gpu_flags
from knover.runtime.quantization import rounded
from knover.runtime.tensors import Floats, tensor, to_floats

Operation = Callable[..., Tensor]
Shapes = Sequence[tuple[int, ...]]

# The largest error that passes, relative to the largest value. A wrong kernel is off by about 1.
_TOLERANCE = {"float32": 1e-4, "float16": 0.01, "bfloat16": 0.05}


def why_unavailable(dtype: str) -> str:
    """Empty if this device computes in that type."""
    return "" if dtype == "float32" or getattr(device_abilities(), dtype) else f"this device has no {dtype}"


def kernel_checks() -> Iterator[Check]:
    for dtype in _TOLERANCE:
        checks: dict[str, Callable[[str], float]] = {
            "linear layer, norms and rotary positions": _layer_error,
            "attention in blocks": _attention_error,
            "products with 16-bit weights": _half_weights_error,
            "products with 8-bit weights": partial(_quantized_error, "int8"),
            "products with 4-bit weights": partial(_quantized_error, "nf4"),
            "cross-entropy in chunks": _cross_entropy_error,
        }
        if dtype != "float32":
            checks["fused attention"] = attention_fused.compare_with_plain
        if why_skipped := why_unavailable(dtype):
            yield Check(f"{dtype}: kernels", partial(Result, False, ""), why_skipped)
            continue
        for name, error_in in checks.items():
            yield Check(f"{dtype}: {name}", partial(_within_tolerance, error_in, dtype))
    yield Check("logits narrowed on the device", _same_top_k)
    yield Check("tf32 takes effect", _tf32_takes_effect, why_unavailable("tf32"))
    yield Check("deterministic embedding gradients", _gradients_repeat)
    yield from offloading_checks()


def _within_tolerance(error_in: Callable[[str], float], dtype: str) -> Result:
    error = error_in(dtype)
    return Result(error <= _TOLERANCE[dtype], f"error {error:.0e}, limit {_TOLERANCE[dtype]:.0e}")


def _layer_error(dtype: str) -> float:
    """In float64, the twin takes Paddle's own operations and not those that were written for a CPU."""
    angles = _random((33, 1, 16))

    def layer(hidden: Tensor, scale: Tensor, shift: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        hidden = kernels.layer_norm(hidden, scale, shift, 1e-5)
        hidden = kernels.rms_norm(hidden, scale.astype("float32"), 1e-5)
        hidden = kernels.linear(hidden.astype(weight.dtype), weight, bias)
        return kernels.rotate(hidden.reshape([33, 2, 32]), tensor(np.cos(angles)), tensor(np.sin(angles)), False)

    return _compare(layer, layer, [(33, 48), (48,), (48,), (48, 64), (64,)], dtype, twin_dtype="float64")


def _attention_error(dtype: str) -> float:
    """Paddle's operations on the device beside NumPy's on the host, with a window, over more than one block."""
    length = SHORT_SEQUENCE + 88
    own_keys = np.arange(length)[None]
    mask = Mask(np.zeros_like(own_keys), own_keys + 1, own_keys).with_window(200)
    settings = Settings(heads=4, kv_heads=2, key_size=16, value_size=16, scale=0.25, softcap=20.0)
    shapes = [(1, length, heads, 16) for heads in (4, 2, 2)]
    plain, twin = PlainKernel(mask, settings), CpuKernel(mask, settings)
    recomputed = partial(recompute, plain, use_reentrant=False)  # the kernel's own recomputation is then nested
    return float(np.max([_compare(kernel, twin, shapes, dtype) for kernel in (plain, recomputed)]))


def _half_weights_error(dtype: str) -> float:
    errors = []
    for held_dtype in ("bfloat16", "float16"):
        weight = tensor(_random((192, 320))).astype(held_dtype)
        errors.append(_product_error(weight, to_floats(weight), dtype))
    return float(np.max(errors))


def _quantized_error(scheme: str, dtype: str) -> float:
    matrix = _random((192, 320))
    weight = QuantizedMatrix(list(matrix.shape), scheme)
    weight.set_value(matrix)
    return _product_error(weight, rounded(matrix, scheme), dtype)


def _product_error(weight: Tensor | QuantizedMatrix, widened: Floats, dtype: str) -> float:
    def twin(hidden: Tensor) -> Tensor:
        product: Tensor = hidden @ tensor(widened)
        return product

    return _compare(partial(narrow_products.linear, weight=weight, bias=None), twin, [(33, len(widened))], dtype)


def _cross_entropy_error(dtype: str) -> float:
    """With a trained head and with a frozen one, which take different paths."""
    vocab_size, width = 2**17, 8
    label_ids = np.random.default_rng(0).integers(0, vocab_size, labels_per_chunk(vocab_size) + 8)
    frozen = _random((width, vocab_size))

    def chunked(hidden: Tensor, weight: Tensor | None = None) -> Tensor:
        head = partial(paddle.matmul, y=tensor(frozen) if weight is None else weight)
        return chunked_cross_entropy(head, hidden, label_ids, vocab_size).losses

    def whole(hidden: Tensor, weight: Tensor | None = None) -> Tensor:
        logits = hidden @ (tensor(frozen) if weight is None else weight)
        return F.cross_entropy(logits, tensor(label_ids), reduction="none").flatten()

    hidden_shape = (len(label_ids), width)
    errors = [_compare(chunked, whole, shapes, dtype) for shapes in ([hidden_shape], [hidden_shape, frozen.shape])]
    return float(np.max(errors))


def _same_top_k() -> Result:
    logits = _random((3, 50_000))
    likeliest = np.argsort(-logits[0])
    edits = LogitEdits(
        penalized=likeliest[:2],
        repetition_penalty=1.1,
        blocked=likeliest[2:4],
        barred_ids=likeliest[4:6],
        temperature=0.7,
    )
    tokens, log_probs = DeviceLogProbs.of(tensor(logits), edits).top_k(20)
    expected_tokens, expected_log_probs = HostLogProbs.of(logits.copy(), edits).top_k(20)
    error = np.abs(log_probs - expected_log_probs).max()
    num_same = (tokens == expected_tokens).sum()
    return Result(
        num_same == tokens.size and error < 1e-3, f"{num_same} of {tokens.size} tokens alike, error {error:.0e}"
    )


def _tf32_takes_effect() -> Result:
    is_on = {}
    for asked in (True, False):
        with _gpu_flags(Precision(tf32=asked), deterministic=False):
            is_on[asked] = "on" if products_use_tf32() else "off"
    return Result(is_on == {True: "on", False: "off"}, f"{is_on[True]} with tf32=true, {is_on[False]} with tf32=false")


def _gradients_repeat() -> Result:
    """Many tokens add to the same rows, which a GPU does in any order unless it is told otherwise."""
    ids = tensor(np.random.default_rng(0).integers(0, 8, 8192))
    with _gpu_flags(Precision(), deterministic=True):
        grads = {_output_and_grads(partial(F.embedding, ids), [(8, 64)], "float32")[1].tobytes() for _ in range(5)}
    return Result(len(grads) == 1, "the same bits in 5 runs" if len(grads) == 1 else f"{len(grads)} results in 5 runs")


def _compare(operation: Operation, twin: Operation, shapes: Shapes, dtype: str, twin_dtype: str = "float32") -> float:
    """The largest relative error of `operation`, on the device and in `dtype`, against `twin` on the host."""
    found = _output_and_grads(operation, shapes, "float32", Precision(dtype))
    with _on_the_host():
        expected = _output_and_grads(twin, shapes, twin_dtype)
    errors = [np.abs(ours - theirs).max() / np.abs(theirs).max() for ours, theirs in zip(found, expected, strict=True)]
    return float(np.max(errors))  # unlike max, this keeps a NaN


def _output_and_grads(
    operation: Operation, shapes: Shapes, input_dtype: str, precision: Precision | None = None
) -> list[NDArray[Any]]:
    inputs = [
        paddle.to_tensor(_random(shape, index).astype(input_dtype), stop_gradient=False)
        for index, shape in enumerate(shapes)
    ]
    with (precision or Precision()).autocast():
        output = operation(*inputs).astype("float32")
    (output * tensor(_random(tuple(output.shape), len(shapes)))).sum().backward()
    grads: list[Any] = [item.grad for item in inputs]
    return [to_floats(item) for item in (output, *grads)]


def _random(shape: tuple[int, ...], seed: int = 100) -> Floats:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@contextmanager
def _on_the_host() -> Iterator[None]:
    device = paddle.get_device()
    paddle.set_device("cpu")
    try:
        yield
    finally:
        paddle.set_device(device)


@contextmanager
def _gpu_flags(precision: Precision, deterministic: bool) -> Iterator[None]:
    before = set_gpu_flags(gpu_flags(precision, deterministic))
    try:
        yield
    finally:
        set_gpu_flags(before)
