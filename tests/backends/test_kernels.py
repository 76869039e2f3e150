"""The compiled kernels against ONNX Runtime's own, with every instruction set that this CPU has."""

import shutil

import numpy as np
import pytest

from knover.backends.compiled import library
from knover.backends.paddle_backend import PaddleBackend
from knover.backends.quantization import quantize
from knover.runtime import device
from knover.runtime.precision import Precision
from tests.backends.test_every_key import (
    PROMPTS,
    ROTARY,
    build,
    logits_with_a_cache,
    on_onnx,
    prompt,
    uncached,
)
from tests.support import EXAMPLE, output_rows, run, write_rows

INSTRUCTION_SETS = [item.name for item in library.supported_instruction_sets()]
needs_kernels = pytest.mark.skipif(not (INSTRUCTION_SETS and shutil.which("cc")), reason="no AVX2, or no C compiler")

# Sizes that fill no vector, block or panel, and sizes that fill several.
ODD = {"hidden_size": 70, "inner_hidden_size": 131, "key_size": 18, "value_size": 70, "max_position_embeddings": 300}
MODERN = ROTARY | {"hidden_size": 256, "inner_hidden_size": 96, "num_attention_heads": 8, "num_key_value_heads": 2}
MODERN |= {"gated_mlp": True, "hidden_act": "silu", "norm_type": "rms_norm", "qk_norm": True}
MIXTURE = {"hidden_size": 64, "num_experts": 16, "num_experts_per_token": 16, "expert_hidden_size": 8}


@pytest.fixture(params=INSTRUCTION_SETS)
def compiled(request, monkeypatch):
    monkeypatch.setenv("KNOVER_KERNELS", request.param)
    return library.find_kernels()


def scaled_down(model):
    """Or wide layers would saturate the softmax, and magnify any rounding."""
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.set_value(weight.numpy() / 4)
    return model


def restored(matrix, bits):
    values, scales, zero_points = quantize(matrix, bits)
    blocks = (values.astype(np.float32) - zero_points[:, :, None]) * scales[:, :, None]
    steps = np.broadcast_to(scales[:, :, None], values.shape)
    return (part.reshape(matrix.shape[1], -1)[:, : len(matrix)].T for part in (blocks, steps))


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected - expected.mean())


@pytest.mark.parametrize("inputs", [5, 64, 100, 256])
def test_int8_weights_are_within_half_a_step(inputs):
    matrix = np.random.default_rng(0).normal(size=(inputs, 1100)).astype(np.float32)
    matrix[:, 3], matrix[0, 4] = 0, 500
    found, steps = restored(matrix, 8)
    assert (np.abs(found - matrix) <= 0.501 * steps).all()
    assert (steps <= 1.07 * np.abs(matrix).max(axis=0) / 127 + 1e-29).all()


def test_int4_weights_have_less_error_than_those_of_ggufs_q4_0():
    gguf = pytest.importorskip("gguf")
    matrix = np.random.default_rng(0).standard_t(5, size=(256, 200)).astype(np.float32)
    kind = gguf.GGMLQuantizationType.Q4_0
    theirs = gguf.dequantize(gguf.quantize(np.ascontiguousarray(matrix.T), kind), kind).T
    ours, _ = restored(matrix, 4)
    assert 0 < distance(ours, matrix) < distance(theirs, matrix)


@needs_kernels
@pytest.mark.parametrize("keys", [ODD, MODERN, MIXTURE], ids=["odd", "modern", "mixture"])
@pytest.mark.parametrize(("quantization", "limit"), [("none", 1e-5), ("int8", 0.05), ("int4", 0.05)])
def test_they_agree_with_onnx_runtimes_kernels(keys, quantization, limit, compiled):
    model = scaled_down(build(**keys))
    plain, fast = (logits_with_a_cache(model, on_onnx(model, quantization, kernels)) for kernels in (None, compiled))
    assert distance(fast, plain) < limit


@needs_kernels
@pytest.mark.parametrize("keys", [ODD, MODERN, MIXTURE], ids=["odd", "modern", "mixture"])
@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_the_products_differ_by_far_less_than_quantised_weights_do(keys, quantization, compiled):
    model = scaled_down(build(**keys))
    exact = logits_with_a_cache(model, PaddleBackend(model, Precision()))
    plain, fast = (logits_with_a_cache(model, on_onnx(model, quantization, kernels)) for kernels in (None, compiled))
    assert distance(fast, plain) < distance(plain, exact) / 5


@needs_kernels
@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_a_row_has_the_same_bits_whatever_the_batch_and_the_threads(quantization, compiled, monkeypatch):
    model = scaled_down(build(**ODD))
    alone = uncached(model, on_onnx(model, quantization, compiled), PROMPTS[:1])
    monkeypatch.setattr(device, "_threads", 3)
    backend = on_onnx(model, quantization, compiled)
    for others in ([], [prompt(1, 0)], [prompt(length, 0) for length in (7, 290, 13)]):
        np.testing.assert_array_equal(uncached(model, backend, [*others, PROMPTS[0]])[-1:], alone)


def test_int4_through_a_job_is_close_and_smaller(trained, tmp_path, monkeypatch):
    found, sizes = {}, {}
    for quantization in ("none", "int8", "int4"):
        monkeypatch.setenv("KNOVER_CACHE", str(tmp_path / quantization))
        scoring = {"infer_file": EXAMPLE / "valid.tsv", "do_generation": False, "backend": "onnx"}
        run("infer", init_params=trained["UnifiedTransformer"], **scoring, quantization=quantization).ok()
        found[quantization] = np.array(output_rows("output"), float)
        (weights,) = (tmp_path / quantization).glob("onnx/*/model.onnx.data")
        sizes[quantization] = np.count_nonzero(np.fromfile(weights, np.uint8))
    errors = {name: np.abs(found[name] / found["none"] - 1).mean() for name in ("int8", "int4")}
    assert errors["int8"] < errors["int4"] < 0.02
    assert sizes["int4"] < sizes["int8"] < sizes["none"]


@needs_kernels
def test_without_a_compiler_the_replies_are_the_same(trained, tmp_path, monkeypatch):
    job = {"init_params": trained["UnifiedTransformer"], "infer_file": write_rows(tmp_path / "rows.tsv", 4), "topk": 1}
    job |= {"output_name": "response", "max_dec_len": 12}
    assert "Kernels: knover's" in run("infer", **job).ok().out
    expected = output_rows("output")
    monkeypatch.setattr(library, "_folders", lambda: [tmp_path / "kernels"])

    monkeypatch.setenv("CC", "no-such-compiler")
    outcome = run("infer", **job).ok()
    assert "Kernels: its own" in outcome.out and "Install gcc or clang" in outcome.out and not outcome.err
    assert output_rows("output") == expected

    monkeypatch.setenv("CC", "false")
    assert "false ended with status 1" in run("infer", **job).ok().err
    monkeypatch.setenv("KNOVER_KERNELS", INSTRUCTION_SETS[0])
    run("infer", **job).refused("could not be compiled", "unset KNOVER_KERNELS")
    monkeypatch.setenv("KNOVER_KERNELS", "fastest")
    run("infer", **job).refused("KNOVER_KERNELS", "auto, none")


@needs_kernels
def test_a_damaged_library_is_not_loaded(tmp_path, monkeypatch):
    kernels = library.find_kernels()
    copy = tmp_path / kernels.library.name
    copy.write_bytes(kernels.library.read_bytes()[:-1] + b"!")
    monkeypatch.setattr(library, "_folders", lambda: [tmp_path, kernels.library.parent])
    assert library._library(kernels.instructions, "false") == kernels.library
