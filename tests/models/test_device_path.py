"""The path that a GPU takes, run on the CPU: plain kernels, no host round trips, and logits narrowed on the device."""

import json
from collections import Counter
from contextlib import contextmanager

import numpy as np
import paddle
import pytest

from knover.commands.building import build_task
from knover.config.decoding_options import DecodingOptions
from knover.decoding.cache_budget import cache_budget
from knover.decoding.prompts import PromptEncoder
from knover.models import transformer
from knover.runtime import attention, device, kernels
from tests.support import NO_DROPOUT, metrics, output_rows, plan, run, write_architecture, write_rows

MODERN = NO_DROPOUT | {
    "position_type": "rotary",
    "norm_type": "rms_norm",
    "num_key_value_heads": 1,
    "qk_norm": True,
    "sliding_window": 6,
    "window_pattern": "SF",
    "attention_softcap": 3.0,
    "rope_interleaved": True,
    "partial_rotary_factor": 0.5,
    "gated_mlp": True,
}
TRANSFERS = ("numpy", "item", "tolist", "cpu", "__bool__", "__int__", "__float__", "__index__", "__dlpack__")


def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(kernels, "uses_cpu_kernels", lambda: False)
    monkeypatch.setattr(attention, "SHORT_SEQUENCE", 8)  # several blocks, each of which is recomputed


@contextmanager
def noting_transfers(notes):
    """Appends the name of each call that moves a tensor between host and device, with the tensor's size."""

    def noted(name, original):
        return lambda first, *rest, **named: (
            notes.append((name, int(np.prod(np.shape(first))))) or original(first, *rest, **named)
        )

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in [(paddle, "to_tensor"), *((paddle.Tensor, name) for name in TRANSFERS)]:
            patch.setattr(owner, name, noted(name, getattr(owner, name)))
        yield


@pytest.mark.parametrize("use_recompute", [False, True])
def test_training_on_the_plain_kernels_follows_the_cpu_kernels(use_recompute, training, tmp_path, monkeypatch):
    training |= {"config_path": write_architecture(tmp_path / "model.json", **MODERN), "do_eval": False, "max_steps": 3}
    run("train", **training | {"save_path": "cpu"}).ok()
    as_on_a_gpu(monkeypatch)
    run("train", **training, use_recompute=use_recompute).ok()
    for name in ("loss", "grad_norm"):
        plain, cpu = ([line[name] for line in metrics(folder)] for folder in ("out", "cpu"))
        assert plain == pytest.approx(cpu, rel=1e-4)


@pytest.mark.parametrize(
    ("keys", "reads_per_layer"),
    [({}, 0), (MODERN, 0), (MODERN | {"num_experts": 4}, 1)],
    ids=["knover", "modern", "moe"],
)
def test_the_layers_make_no_host_round_trip(keys, reads_per_layer, training, tmp_path, monkeypatch):
    """A layer with experts has to read which ones its tokens chose, and to send their indices back."""
    passes, run_in_order = [], transformer.run_in_order

    def watched(layers, hidden):
        passes.append([])
        with noting_transfers(passes[-1]):
            return run_in_order(layers, hidden)

    as_on_a_gpu(monkeypatch)
    monkeypatch.setattr(transformer, "run_in_order", watched)
    training |= {"config_path": write_architecture(tmp_path / "model.json", **keys), "do_eval": False, "max_steps": 1}
    run("train", **training).ok()
    decoding = {"infer_file": write_rows(tmp_path / "rows.tsv", 2), "min_dec_len": 3, "max_dec_len": 3}
    run("infer", init_params="out/latest", backend="paddle", batch_size=2, num_samples=2, **decoding).ok()
    assert len(passes) == 4  # a training step, the prompts, and two decoding steps
    for transfers in passes:
        counts = Counter(name for name, _ in transfers)
        if reads_per_layer:
            del counts["to_tensor"]
        assert counts == Counter(numpy=2 * reads_per_layer)


def test_the_backward_pass_makes_no_host_round_trip(training, tmp_path, monkeypatch):
    as_on_a_gpu(monkeypatch)
    job = plan("train", **training | {"config_path": write_architecture(tmp_path / "model.json", **MODERN)})
    task = build_task(job)
    task.model.train()
    loss, transfers = task.model(task.batch(list(job.data)[:3], for_training=True))["lm_loss"].total, []
    with noting_transfers(transfers):
        loss.backward()
    assert transfers == []


@pytest.mark.parametrize(
    "options",
    [
        {"topk": 5, "num_samples": 3, "temperature": 0.7, "repetition_penalty": 1.5, "min_dec_len": 4},
        {"decoding_strategy": "beam_search", "beam_size": 3, "ngram_blocking": 2},
        {"decoding_strategy": "topp_sampling", "topp": 0.8, "num_samples": 2},
        {"decoding_strategy": "topp_sampling", "topp": 1, "num_samples": 2},
    ],
    ids=["top-k", "beams", "top-p", "p=1"],
)
def test_logits_that_stay_on_the_device_give_the_same_replies(options, trained, tmp_path, monkeypatch):
    def candidates():
        files = {"init_params": trained["UnifiedTransformer"], "infer_file": write_rows(tmp_path / "rows.tsv", 3)}
        run("infer", **files, **options, backend="paddle", batch_size=3, max_dec_len=6, output_name="candidates").ok()
        found = [item for (cell,) in output_rows("output") for item in json.loads(cell)]
        return [item["response_token_ids"] for item in found], [item["decode_score"] for item in found]

    expected_ids, expected_scores = candidates()
    as_on_a_gpu(monkeypatch)
    transfers = []
    with noting_transfers(transfers):
        ids, scores = candidates()
    assert (ids, scores) == (expected_ids, pytest.approx(expected_scores, abs=1e-4))
    if "topp" not in options:
        assert 0 < max(size for name, size in transfers if name == "numpy") <= 9 * 5


def test_the_cache_budget_follows_the_devices_memory(trained, monkeypatch):
    backend = build_task(plan("interact", init_params=trained["UnifiedTransformer"], backend="paddle")).backend
    assert backend.cache_bytes_per_token == 2 * 2 * 16 * 4  # layers, keys and values, width, float32

    def budget(memory, **options):
        monkeypatch.setattr(device, "total_memory_bytes", lambda: memory)
        return cache_budget(DecodingOptions(**options), backend, vocab_size=1536)

    assert (budget(2**20), budget(2**30)) == (256, 12288)
    backend.is_on_gpu = True
    assert (budget(2**30), budget(2**30, max_cache_tokens=7), budget(2**30, mem_efficient=True)) == (2**18, 7, 1)


def test_max_cache_tokens_splits_a_batch_and_changes_no_reply(trained, tmp_path, monkeypatch):
    sizes, encode = [], PromptEncoder.encode
    monkeypatch.setattr(
        PromptEncoder, "encode", lambda self, prompts: sizes.append(len(prompts)) or encode(self, prompts)
    )
    options = {"init_params": trained["UnifiedTransformer"], "infer_file": write_rows(tmp_path / "rows.tsv", 4)}
    options |= {"batch_size": 4, "max_dec_len": 6}
    run("infer", **options, save_path="whole").ok()
    run("infer", **options, max_cache_tokens=10).ok()
    assert (sizes, output_rows("output")) == ([4, 1, 1, 1, 1], output_rows("whole"))
