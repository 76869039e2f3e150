"""Real ranks through job.sh, against one process with the same batches in each step."""

import json
import re
import shutil

import numpy as np
import pytest

from tests.support import EXPERTS, job_sh, metrics, run, same_bits, weights, write_architecture, write_conf, write_rows

SHARDED = {"use_sharding": True}
LAYOUTS = {
    "data parallel": (2, 1, {}),
    "sharded": (2, 1, SHARDED),
    "sharded weights": (2, 1, SHARDED | {"shard_weights": True}),
    "tensor parallel": (1, 2, {"mp_degree": 2}),
    "hybrid": (2, 2, SHARDED | {"mp_degree": 2}),
    "replicas of shards": (4, 1, SHARDED | {"shard_weights": True, "dp_degree": 2}),
}
WORK = {
    "UnifiedTransformer": {"gradient_accumulation_steps": 2, "weight_decay": 0.1, "layer_decay": 0.8},
    "Plato": {"model": "Plato", "use_nsp": True, "use_recompute": True, "ema_decay": 0.5},
    "clusters": {"model": "Plato", "latent_position": "reply", "latent_type_size": 2, "weight_decay": 0.1},
    "NSPModel": {"model": "NSPModel", "gradient_accumulation_steps": 2, "use_recompute": True},
    "LoRA": {"lora_rank": 2, "lora_dropout": 0.2},
    "Muon": {"optimizer": "Muon", "weight_decay": 0.1},
}


@pytest.fixture
def uneven(training, tmp_path):
    """Five batches in an epoch, and one row to validate on. Dropout is on."""
    return training | {
        "train_file": write_rows(tmp_path / "train.tsv", 18),
        "valid_file": write_rows(tmp_path / "valid.tsv", 1, "valid.tsv"),
        "validation_steps": 2,
        "lr": 0.003,
        "log_dir": tmp_path / "log",
    }


def on_ranks(options, ranks, tmp_path, **more):
    conf = write_conf(tmp_path / "job.conf", "train", folder="distributed", **options | more)
    return job_sh(conf, nproc_per_node=ranks).ok()


def curves(save_path):
    train = [[line[name] for name in ("step", "epoch", "loss", "grad_norm")] for line in metrics(save_path)]
    return np.array(train), np.array([[line["step"], line["loss"]] for line in metrics(save_path, "valid")])


def assert_same_run(first, second):
    assert all(line["grad_norm"] > 0.001 for line in metrics(second))
    for ours, expected in zip(curves(first), curves(second), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=2e-4)
    for file in ("model.safetensors", "training.safetensors"):
        ours, expected = weights(first / "latest", file), weights(second / "latest", file)
        assert list(ours) == list(expected)
        for name in ours:
            if not name.endswith("key.bias"):  # its gradient is pure rounding, which Adam magnifies
                np.testing.assert_allclose(
                    ours[name], expected[name], atol=1e-3 * np.abs(expected[name]).max() + 1e-9, err_msg=name
                )


def optimizer_mb(text):
    return float(re.search(r"Optimiser state: ([\d.]+) MB", text)[1])


QUICK_CASES = [("sharded", "UnifiedTransformer"), ("tensor parallel", "Plato")]
CASES = [
    *((layout, work) for layout in ("data parallel", "tensor parallel") for work in WORK if work != "Muon"),
    ("data parallel", "Muon"),
    ("sharded", "UnifiedTransformer"),
    ("sharded", "NSPModel"),
    ("sharded weights", "Plato"),
    ("sharded weights", "clusters"),
    ("sharded weights", "LoRA"),
    ("hybrid", "Plato"),
    ("replicas of shards", "NSPModel"),
]


@pytest.mark.parametrize(
    ("layout", "work"),
    [case if case in QUICK_CASES else pytest.param(*case, marks=pytest.mark.slow) for case in CASES],
)
def test_ranks_follow_one_process(layout, work, uneven, trained, tmp_path):
    data_ranks, parts, degrees = LAYOUTS[layout]
    options = uneven | WORK[work] | ({"init_params": trained["UnifiedTransformer"]} if work == "LoRA" else {})
    ranks = on_ranks(options, data_ranks * parts, tmp_path, **degrees)
    assert "warning" not in ranks.err.lower()
    logs = sorted((tmp_path / "log").iterdir())
    assert [path.name for path in logs] == [f"workerlog.{rank}" for rank in range(data_ranks * parts)]
    assert all(text.count("step: 6,") == 1 for text in (ranks.out, *(path.read_text() for path in logs)))

    accumulated = data_ranks * options.get("gradient_accumulation_steps", 1)
    alone = run("train", **options | {"gradient_accumulation_steps": accumulated, "save_path": "alone"}).ok()
    assert_same_run(tmp_path / "out", tmp_path / "alone")
    if layout == "sharded":
        assert optimizer_mb(ranks.out) < 0.6 * optimizer_mb(alone.out)


@pytest.mark.slow
def test_a_checkpoint_resumes_exactly_on_two_ranks_and_continues_on_one_or_four(uneven, tmp_path):
    options = uneven | {"train_file": write_rows(tmp_path / "train.tsv", 50), "save_steps": 2, "validation_steps": 0}
    on_ranks(options, 2, tmp_path, **SHARDED)
    resumed = options | {"init_checkpoint": tmp_path / "out" / "step_2"}
    on_ranks(resumed, 2, tmp_path, **SHARDED, save_path="two")
    assert same_bits(tmp_path / "two" / "latest", tmp_path / "out" / "latest")

    run("train", **resumed | {"save_path": "one", "gradient_accumulation_steps": 2}).ok()
    np.testing.assert_allclose(curves("one")[0], curves("out")[0][2:], rtol=2e-4)

    on_ranks(resumed, 4, tmp_path, save_path="four", max_steps=4)
    shutil.rmtree("one")
    run("train", **resumed | {"save_path": "one", "gradient_accumulation_steps": 4, "max_steps": 4}).ok()
    assert_same_run(tmp_path / "four", tmp_path / "one")
    positions = [
        json.loads((tmp_path / name / "latest/training.json").read_text())["position"] for name in ("four", "out")
    ]
    assert positions[0] == positions[1]  # two steps of four batches, and four of two


@pytest.mark.slow
def test_skipping_stopping_and_saving_by_the_clock_are_decided_together(uneven, tmp_path):
    options = uneven | {
        "use_skip_data_by_global_norm": True,
        "global_norm_spike_threshold": 1e-3,
        "early_stopping_patience": 1,
        "save_checkpoint_seconds": 0.02,
        "monitor_on": True,
        "async_save": True,
        "max_steps": 50,
    }
    out = on_ranks(options, 2, tmp_path, **SHARDED).out
    assert [line["skipped"] for line in metrics("out")] == ["spike"] * 4
    assert "early_stopping_patience" in out
    assert "Training ends at step 4" in (tmp_path / "log" / "workerlog.1").read_text()
    assert list((tmp_path / "out").glob("step_*"))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["data parallel", "sharded", "tensor parallel"])
def test_a_mixture_of_experts(uneven, layout, tmp_path):
    """With so many experts, some get no token on one rank, or on both."""
    data, parts, more = LAYOUTS[layout]
    shape = write_architecture(tmp_path / "moe.json", **EXPERTS | {"num_experts": 40})
    options = uneven | {"config_path": shape, "batch_size": 1, "gradient_accumulation_steps": 2}
    on_ranks(options, data * parts, tmp_path, **more)
    run("train", **options | {"gradient_accumulation_steps": 2 * data, "save_path": "one"}).ok()
    assert_same_run(tmp_path / "out", tmp_path / "one")
