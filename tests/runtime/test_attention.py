"""The attention kernels against a dense softmax, and FlashMask's arguments against their documented meaning."""

import logging

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from knover.models.attention import choose_kernel
from knover.runtime import attention, attention_cpu, attention_fused, device, kernels
from knover.runtime.attention import Mask, PlainKernel, Settings
from knover.runtime.attention_cpu import CpuKernel
from knover.runtime.attention_fused import FusedKernel

HEADS, KV_HEADS, SIZE = 4, 2, 8
SETTINGS = Settings(HEADS, KV_HEADS, SIZE, SIZE, scale=0.5)


@pytest.fixture(autouse=True, scope="module")
def _small_blocks():
    """So that a few dozen tokens make several blocks and tiles."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "SHORT_SEQUENCE", 12)
        patch.setattr(attention_cpu, "_QUERIES_IN_A_BLOCK", 5)
        patch.setattr(attention_cpu, "_SCORES_IN_A_TILE", 400)
        patch.setattr(device, "threads", lambda: 2)
        patch.setattr(attention_fused.F, "flashmask_attention", documented_flashmask)
        yield


@pytest.fixture(autouse=True)
def _unchecked():
    attention_fused.passes_check.cache_clear()
    yield
    attention_fused.passes_check.cache_clear()


def dense_attention(query, key, value, visible, scale, softcap=0.0):
    """In float64, with all the scores at once. `visible` is [batch, queries, keys]."""
    group = query.shape[2] // key.shape[2]
    key, value = (item.astype("float64").repeat_interleave(group, axis=2) for item in (key, value))
    query, key, value = (item.astype("float64").transpose([0, 2, 1, 3]) for item in (query, key, value))
    scores = paddle.matmul(query, key, transpose_y=True) * scale
    if softcap:
        scores = softcap * paddle.tanh(scores / softcap)
    weights = paddle.nn.functional.softmax(scores + paddle.to_tensor(np.where(visible, 0, -1e30)[:, None]))
    return (weights @ value).transpose([0, 2, 1, 3]).astype("float32")


def documented_flashmask(query, key, value, startend_row_indices, *, causal):
    """What the docstring of paddle.nn.functional.flashmask_attention says, for the two forms that we use."""
    batch, length, _, size = key.shape
    assert query.shape[:2] == [batch, length] and query.dtype == key.dtype == value.dtype
    assert value.shape == key.shape
    assert startend_row_indices.dtype == paddle.int32
    assert startend_row_indices.shape == [batch, 1, length, 1 if causal else 2]
    bounds = startend_row_indices.numpy()[:, 0, None]  # [batch, 1, keys, 1 or 2]
    row, column = np.arange(length)[:, None], np.arange(length)
    is_masked = (row >= column) & (row >= bounds[..., 0])
    is_masked |= (row < column) if causal else (row < column) & (row < bounds[..., 1])
    assert not is_masked.all(axis=2).any(), "an empty softmax gives NaN"
    return dense_attention(query, key, value, ~is_masked, size**-0.5).astype(query.dtype)


@st.composite
def cases(draw):
    """A Mask and its dense form, with packed sequences, prefixes, a window, and some queries left out."""
    slots = draw(st.lists(st.lists(st.integers(1, 20), min_size=1, max_size=2), min_size=1, max_size=3))
    prefix, window = draw(st.sampled_from([0, 0, 4, 99])), draw(st.sampled_from([0, 1, 3, 9]))
    stride = draw(st.sampled_from([1, 1, 3]))
    width = max(map(sum, slots))
    bounds = np.zeros((3, len(slots), -(-width // stride)), np.int64)
    visible = np.zeros((*bounds.shape[1:], width), np.bool_)
    for slot, lengths in enumerate(slots):
        spans = [(sum(lengths[:index]), length) for index, length in enumerate(lengths)]
        tokens = [(start, length, start + offset) for start, length in spans for offset in range(length)]
        for query, (start, length, own) in enumerate(tokens[::-stride][::-1]):
            end = max(own + 1, start + min(prefix, length))
            bounds[:, slot, query] = start, end, own
            visible[slot, query] = [start <= key < end and (not window or own - key < window) for key in range(width)]
    return Mask(*bounds).with_window(window), visible


def output_and_grads(attend, visible, frozen=()):
    rng = np.random.default_rng(0)
    batch, queries, keys = visible.shape
    shapes = [(batch, queries, HEADS, SIZE), *[(batch, keys, KV_HEADS, SIZE)] * 2]
    inputs = [
        paddle.to_tensor(rng.standard_normal(shape, np.float32), stop_gradient=index in frozen)
        for index, shape in enumerate(shapes)
    ]
    output = attend(*inputs) * paddle.to_tensor(visible.any(axis=2)[:, :, None, None].astype(np.float32))
    (output * paddle.to_tensor(rng.standard_normal(shapes[0], np.float32))).sum().backward()
    return [output.numpy(), *(item.grad.numpy() for item in inputs if not item.stop_gradient)]


def assert_is_dense_attention(kernel, visible, softcap=0.0, frozen=()):
    expected = output_and_grads(lambda *qkv: dense_attention(*qkv, visible, SETTINGS.scale, softcap), visible, frozen)
    for found, wanted in zip(output_and_grads(kernel, visible, frozen), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=5e-5)


@pytest.mark.parametrize("kind", [CpuKernel, PlainKernel])
@settings(max_examples=40)
@given(cases(), st.sampled_from([0.0, 2.0]), st.sampled_from([(), (0,), (1, 2)]))
def test_values_and_gradients(kind, case, softcap, frozen):
    mask, visible = case
    assert_is_dense_attention(kind(mask, SETTINGS._replace(softcap=softcap)), visible, softcap, frozen)


@given(cases())
def test_flashmask_is_given_the_same_mask(case):
    mask, visible = case
    assert_is_dense_attention(FusedKernel(mask, SETTINGS, "float32"), visible)


def test_flashmask_takes_values_that_are_narrower_than_the_keys():
    mask, narrow = causal(9), SETTINGS._replace(value_size=3)
    visible = np.tril(np.ones((1, 9, 9), np.bool_))

    def with_narrow_values(kernel):
        return lambda query, key, value: paddle.concat([kernel(query, key, value[..., :3]), query[..., 3:]], axis=3)

    fused = output_and_grads(with_narrow_values(FusedKernel(mask, narrow, "float32")), visible)
    plain = output_and_grads(with_narrow_values(PlainKernel(mask, narrow)), visible)
    for found, expected in zip(fused, plain, strict=True):
        np.testing.assert_allclose(found, expected, atol=5e-5)


@settings(max_examples=10)
@given(cases())
def test_the_cpu_kernel_with_a_key_head_for_each_head(case):
    mask, visible = case
    kernel = CpuKernel(mask, SETTINGS._replace(kv_heads=HEADS))
    assert_is_dense_attention(
        lambda query, *rest: kernel(query, *(item.repeat_interleave(2, axis=2) for item in rest)), visible
    )


def causal(length, window=0):
    own_keys = np.arange(length)[None]
    return Mask(0 * own_keys, own_keys + 1, own_keys).with_window(window)


def test_the_cpu_kernel_skips_the_keys_that_are_out_of_sight(monkeypatch):
    sizes, weights = [], CpuKernel._weights
    monkeypatch.setattr(CpuKernel, "_weights", lambda *given: sizes.append(given[3].shape[-2]) or weights(*given))
    states = paddle.ones([1, 200, KV_HEADS, SIZE])
    CpuKernel(causal(200, window=10), SETTINGS)(paddle.ones([1, 200, HEADS, SIZE]), states, states)
    assert max(sizes) == 10 + 5 - 1


@pytest.mark.parametrize("kind", [CpuKernel, PlainKernel])
def test_dropout_uses_the_same_mask_in_both_passes(kind):
    """With the values fixed, the output is linear in them, so <output, grad> equals <value, its gradient>."""
    paddle.seed(0)
    query, key = paddle.randn([1, 30, HEADS, SIZE]), paddle.randn([1, 30, KV_HEADS, SIZE])
    value = paddle.randn(key.shape)
    value.stop_gradient = False
    output = kind(causal(30), SETTINGS._replace(dropout=0.4))(query, key, value)
    total = (output * paddle.randn(output.shape)).sum()
    total.backward()
    assert (value * value.grad).sum().item() == pytest.approx(total.item(), rel=1e-4)
    assert (output - kind(causal(30), SETTINGS)(query, key, value)).abs().max().item() > 0.1


def test_scores_of_half_precision_inputs_are_not_rounded():
    """Scores of 1,024 and 1,025 are the same number in bfloat16."""
    query = paddle.to_tensor([32.0, 1.0]).reshape([1, 1, 1, 2]).astype("bfloat16")
    key = paddle.to_tensor([[32.0, 0.0], [32.0, 1.0]]).reshape([1, 2, 1, 2]).astype("bfloat16")
    value = paddle.eye(2).reshape([1, 2, 1, 2]).astype("bfloat16")
    mask = Mask(np.array([[0]]), np.array([[2]]), np.array([[1]]))
    weights = PlainKernel(mask, Settings(1, 1, 2, 2, scale=1.0))(query, key, value).astype("float32").numpy()
    assert weights.ravel() == pytest.approx([1 / (1 + np.e), np.e / (1 + np.e)], abs=0.005)


@pytest.fixture
def on_a_gpu(monkeypatch):
    monkeypatch.setattr(kernels, "uses_cpu_kernels", lambda: False)
    monkeypatch.setattr(kernels, "autocast_dtype", lambda: "bfloat16")
    monkeypatch.setattr(attention, "SHORT_SEQUENCE", 512)


def test_the_fused_kernel_is_checked_once_and_then_used_where_it_can_be(on_a_gpu, monkeypatch):
    checks, compare = [], attention_fused.compare_with_plain
    monkeypatch.setattr(attention_fused, "compare_with_plain", lambda *given: checks.append(given) or compare(*given))
    assert [type(choose_kernel(causal(length), SETTINGS)) for length in (5, 9)] == [FusedKernel] * 2
    assert checks == [("bfloat16", HEADS, KV_HEADS, SIZE)]
    for change in ({"softcap": 2.0}, {"dropout": 0.1}, {"value_size": 2 * SIZE}, {"key_size": 576, "value_size": 576}):
        assert type(choose_kernel(causal(5), SETTINGS._replace(**change))) is PlainKernel
    monkeypatch.setattr(kernels, "autocast_dtype", lambda: None)
    assert type(choose_kernel(causal(5), SETTINGS)) is PlainKernel


def ignoring_the_mask(query, key, value, startend_row_indices, *, causal):
    return documented_flashmask(query, key, value, startend_row_indices * 0 + key.shape[1], causal=causal)


def with_wrong_gradients(query, key, value, startend_row_indices, *, causal):
    return documented_flashmask(query, key * 2 - key.detach(), value, startend_row_indices, causal=causal)


def missing(*_inputs, causal):
    raise RuntimeError("The kernel is not registered.")


@pytest.mark.parametrize(
    ("fused", "cause"), [(ignoring_the_mask, "is off by"), (with_wrong_gradients, "is off by"), (missing, "registered")]
)
def test_a_fused_kernel_that_fails_its_check_is_not_used(fused, cause, on_a_gpu, monkeypatch):
    warnings = []
    monkeypatch.setattr(attention_fused.F, "flashmask_attention", fused)
    monkeypatch.setattr(logging.getLogger(attention_fused.__name__), "warning", warnings.append)
    assert [type(choose_kernel(causal(length), SETTINGS)) for length in (5, 9)] == [PlainKernel] * 2
    (warning,) = warnings
    assert cause in warning
