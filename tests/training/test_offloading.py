"""Activations that wait in host memory. Here the host is NumPy, whose memory Paddle's allocator does not count."""

import gc
import math
from functools import partial
from pathlib import Path

import numpy as np
import paddle
import pytest

from knover.commands.doctor import offloading as doctor
from knover.config.degrees import Degrees
from knover.config.model_config import ModelConfig
from knover.config.training_options import StepOptions
from knover.data.batch import Sequences
from knover.data.record import Record
from knover.models.unified_transformer import UnifiedTransformer
from knover.parallel.memory import training_activations
from knover.runtime import attention, kernels
from knover.training import offloading
from knover.training.recompute import enable_recompute
from tests.support import EXPERTS, TINY, run, same_bits, write_architecture

TOKENS, WIDTH = 100, 32


@pytest.fixture
def copies(monkeypatch):
    """The size of each tensor that goes to the host."""
    sizes = []

    def host_copy(values):
        sizes.append(len(values))
        return paddle.from_dlpack(np.array(np.from_dlpack(values)))

    monkeypatch.setattr(offloading, "_host_copy", host_copy)
    return sizes


@pytest.fixture(params=["CPU kernels", "plain kernels"])
def either_kernels(request, monkeypatch):
    monkeypatch.setattr(kernels, "uses_cpu_kernels", lambda: request.param == "CPU kernels")
    monkeypatch.setattr(attention, "SHORT_SEQUENCE", 64)  # several blocks, each of which is recomputed


def allocated():
    return paddle.base.core.host_memory_stat_current_value("Allocated", 0)


def forward_pass(**options):
    """A function that runs four layers on one row, and returns the loss."""
    keys = {"num_hidden_layers": 4, "hidden_size": WIDTH, "position_type": "rotary", "context_attention": "causal"}
    model = UnifiedTransformer(ModelConfig(**TINY | keys), None, 0)
    enable_recompute(model.transformer, StepOptions(**options))
    ids = list(range(TOKENS))
    row = Sequences.of([Record(ids, [0] * TOKENS, ids, None, reply_start=1)])

    def run_model():
        embedded = model.transformer.embeddings(row)
        return model.transformer(embedded, row.pos_ids, model.layout(row), np.arange(TOKENS)).sum()

    return model, run_model


def bytes_kept(**options):
    _, run_model = forward_pass(**options)
    gc.collect()
    before = allocated()
    loss = run_model()
    kept = allocated() - before
    loss.backward()
    return kept


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"offload_layers": "1", "recompute_attention": True},
        {"use_recompute": True, "recompute_layers": 1},
        pytest.param({"use_recompute": True, "checkpointing_every_n_layers": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_training_gives_the_same_bits_and_says_that_it_saves_nothing(options, either_kernels, training):
    training |= {"max_steps": 2, "do_eval": False}
    training["config_path"] = write_architecture(Path("model.json"), **EXPERTS, num_dense_layers=1)
    run("train", **training | {"save_path": "plain"}).ok()
    outcome = run("train", **training, **options, activation_offloading=True).ok()
    assert "saves nothing on a CPU" in outcome.out and "warning" not in outcome.err.lower()
    assert same_bits(Path("out/latest"), Path("plain/latest"))


def test_with_adapters_on_a_quantised_base(training, trained):
    options = {"init_params": trained["UnifiedTransformer"], "train_file": training["train_file"], "do_eval": False}
    options |= {"lora_rank": 2, "lora_dropout": 0.2, "load_in_8bit": True, "max_steps": 2, "lr": 0.01}
    run("train", **options, save_path="plain").ok()
    run("train", **options, save_path="out", activation_offloading=True).ok()
    assert same_bits(Path("out/latest"), Path("plain/latest"))


def test_the_hooks_see_the_chosen_layers_and_no_weight(copies, either_kernels):
    model, run_model = forward_pass(activation_offloading=True, offload_layers="0, 2")
    counts = []
    for layer in model.transformer.layers:
        layer.register_forward_pre_hook(lambda *_: counts.append(len(copies)))
    run_model()
    first, second, third, fourth = np.diff([*counts, len(copies)])
    assert first == third > 5 and second == fourth == 0
    assert TOKENS * 4 * WIDTH in copies
    assert not {math.prod(weight.shape) for weight in model.transformer.layers.parameters()} & set(copies)


@pytest.mark.slow
def test_the_chosen_layers_leave_the_allocator(copies, monkeypatch):
    monkeypatch.setattr(kernels, "uses_cpu_kernels", lambda: False)  # as on a GPU, Paddle allocates everything
    offloaded = partial(bytes_kept, activation_offloading=True)
    plain = bytes_kept()
    assert offloaded() < 0.05 * plain
    assert offloaded(recompute_attention=True) < 0.05 * plain
    assert offloaded(offload_layers="1-2") == pytest.approx(plain / 2, rel=0.05)
    inputs_of_the_layers = 4 * TOKENS * WIDTH * 4
    assert bytes_kept(use_recompute=True) - offloaded(use_recompute=True) == pytest.approx(
        inputs_of_the_layers, rel=0.05
    )


@pytest.mark.parametrize("use_recompute", [False, True])
def test_a_step_leaves_no_copy_behind(use_recompute):
    _, run_model = forward_pass(activation_offloading=True, use_recompute=use_recompute)
    in_use = []
    for _ in range(3):
        run_model().backward()
        in_use.append(allocated())
    assert in_use[2] <= in_use[1]


def test_a_tensor_is_copied_once_and_a_view_keeps_its_values(copies):
    def gradient():
        leaf = paddle.to_tensor(np.arange(24, dtype=np.float32).reshape(6, 4) / 9, stop_gradient=False)
        whole = leaf + 1
        views = whole[2:], whole[:, 1:3], whole.T
        total = sum((view * view).sum() for view in (whole, whole, *views))
        return total, leaf

    expected = paddle.grad(*gradient())[0].numpy()
    with offloading.Offloader():
        total, leaf = gradient()
    np.testing.assert_array_equal(paddle.grad(total, leaf)[0].numpy(), expected)
    assert copies.count(24) == 1


def test_the_estimate_counts_what_stays_on_a_gpu():
    model, _ = forward_pass()

    def estimate(is_on_gpu=True, **options):
        return training_activations(model, Degrees(), StepOptions(**options), TOKENS, is_on_gpu=is_on_gpu)

    layer = estimate() / 4.5
    assert estimate(activation_offloading=True, is_on_gpu=False) == estimate(is_on_gpu=False)
    assert estimate(activation_offloading=True) == pytest.approx(1.5 * layer)
    assert estimate(activation_offloading=True, offload_layers="0-1") == pytest.approx(3.5 * layer)
    assert estimate(use_recompute=True) == pytest.approx(1.5 * layer + 4 * TOKENS * WIDTH * 4)
    assert estimate(use_recompute=True, activation_offloading=True) == pytest.approx(1.5 * layer)


def test_the_doctor_sees_a_wrong_copy_and_memory_that_stays(monkeypatch, request):
    same_gradients, frees_memory = (check.run for check in doctor.offloading_checks())
    monkeypatch.setattr(doctor, "_allocated_bytes", allocated)
    assert same_gradients().passed and not frees_memory().passed
    request.getfixturevalue("copies")
    assert frees_memory().passed
    monkeypatch.setattr(offloading, "_host_copy", lambda values: values * 1.01)
    assert not same_gradients().passed


@pytest.mark.parametrize(("layers", "words"), [("1-0", "as in 0,2,4-7"), ("first", "'first'"), ("0-2", "0 to 1")])
def test_wrong_layers(layers, words, training):
    run("train", **training, activation_offloading=True, offload_layers=layers).refused("offload_layers", words)
