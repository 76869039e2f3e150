"""Validation, logs, TensorBoard, traces and the record of a run."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

from tests.support import (
    EXAMPLE,
    evaluation,
    job_sh,
    losses,
    metrics,
    plan,
    run,
    run_conf,
    same_bits,
    weights,
    write,
    write_conf,
)


def saved_step(checkpoint):
    return json.loads(Path(checkpoint, "checkpoint.json").read_text())["step"]


def scalars(folder):
    found = {}
    for path in Path(folder).iterdir():
        data = path.read_bytes()
        while data:
            (length,) = struct.unpack("<Q", data[:8])
            event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
            for value in event.summary.value:
                found.setdefault(value.tag, []).append((event.step, value.simple_value))
    return found


def test_validation_by_steps_by_epochs_and_at_the_end(training):
    run("train", **training | {"max_steps": 50}, validation_steps=20, eval_epoch_interval=2).ok()
    assert [step for step, _ in losses("out", "valid")] == [20, 30, 40, 50]


@pytest.mark.parametrize(("metric", "choose"), [("-loss", min), ("acc", max)])
def test_best_follows_the_set_tagged_valid(metric, choose, training):
    tagged = {"valid_file": "seen:train.tsv, valid.tsv", "max_steps": 60, "lr": 0.03, "eval_metric": metric}
    run("train", **training | tagged, validation_steps=5).ok()
    best = choose(metrics("out", "valid"), key=lambda line: line[metric.lstrip("-")])
    assert saved_step("out/best") == best["step"] < saved_step("out/latest") == 60
    assert len(metrics("out", "seen")) == 12


def test_early_stopping_survives_a_resume(training):
    options = training | {"lr": 0, "validation_steps": 2, "early_stopping_patience": 3, "resume_training": True}
    run("train", **options | {"max_steps": 5}).ok()
    for _ in range(2):
        assert "step 8: early_stopping_patience" in run("train", **options | {"max_steps": 99}).ok().out
    assert (saved_step("out/best"), saved_step("out/latest")) == (2, 8)


def test_a_bad_validation_row_is_found_before_the_first_step(training):
    write(training["valid_file"], (EXAMPLE / "valid.tsv").read_text() + "no tab\n")
    assert "[train]" not in run("train", **training).refused("valid.tsv, line 72").out


def test_a_logged_step_has_its_figures(training):
    job = plan("train", **training)
    lengths = [len(example.record) - 1 for example in job.data][:8]
    out = run("train", **training | {"log_steps": 2}, sort_pool_size=0).ok().out
    first, _, last = metrics("out")
    assert first["padding_share"] == pytest.approx(1 - sum(lengths) / (4 * max(lengths[:4]) + 4 * max(lengths[4:])))
    assert first["tokens_per_second"] * first["seconds_per_step"] * 2 == pytest.approx(sum(lengths))
    assert first["seconds_left"] > 0 == last["seconds_left"]
    assert first["peak_memory_mb"] > 50
    assert f"step: 2, loss: {first['loss']:.4f}" in out
    assert f"lr: 1.000e-02, grad_norm: {first['grad_norm']:.3f}" in out


def test_tensorboard_and_the_monitor(training):
    monitor = {"monitor_on": True, "monitor_target": r"layers\.0\.mlp", "monitor_step_interval": 3}
    out = run("train", **training, **monitor, tensorboard_dir="board", weight_state_format="log,tensorboard").ok().out
    found = scalars("board")
    for split in ("train", "valid"):
        np.testing.assert_allclose(found[f"{split}/loss"], losses("out", split), rtol=1e-6)
    assert "train/tokens_per_second" not in found
    name = "transformer.layers.0.mlp.up.weight"
    assert found[f"weight_norm/{name}"][1] == pytest.approx((6, np.linalg.norm(weights("out/latest")[name])))
    moment = weights("out/latest", "training.safetensors")[f"moment1/{name}"]
    assert found[f"optimizer_norm/{name}/moment1"][1] == pytest.approx((6, np.linalg.norm(moment)))
    assert len([tag for tag in found if tag.startswith("grad_norm/")]) == 4
    assert "[weight_norm][3]" in out
    assert "[grad_norm]" not in out


def test_the_parameters_gradient_norms_make_up_the_global_norm(training):
    everything = {"monitor_on": True, "monitor_target": "nothing", "monitor_invert": True}
    run("train", **training, **everything, tensorboard_dir="board", log_timers_to_tensorboard=True).ok()
    found = scalars("board")
    parts = [values[0][1] for tag, values in found.items() if tag.startswith("grad_norm/")]
    assert np.linalg.norm(parts) == pytest.approx(metrics("out")[0]["grad_norm"], rel=1e-5)
    assert len(found["train/tokens_per_second"]) == 6
    run("train", **training | {"save_path": "other"}, monitor_on=True, monitor_target="nothing").refused(
        "monitor_target"
    )


def test_a_trace_covers_its_steps_and_changes_nothing(training, tmp_path):
    run("train", **training | {"save_path": "plain"}).ok()
    job_sh(
        write_conf(tmp_path / "a.conf", "train", **training, profile=True, profile_start_step=2, profile_stop_step=4)
    ).ok()
    events = json.loads((tmp_path / "out" / "profile" / "steps_2_to_4.json").read_text())["traceEvents"]
    names = [event.get("name", "") for event in events]
    assert sum(name.startswith("ProfileStep") for name in names) == 3
    assert any("matmul" in name for name in names)
    assert same_bits("plain/latest", "out/latest")


def test_a_run_repeats_from_its_resolved_conf_in_another_folder(training, tmp_path):
    odd = tmp_path / "it's $odd"
    training["train_file"].rename(odd)
    options = {"train_file": odd.name, "valid_file": "hard:valid.tsv", "model": "Plato", "log_dir": "out/log"}
    run("train", **training | options, warmup_ratio=0.5, lr_scheduler="cosine", seed=5, overwrite_save_path=True).ok()
    conf = tmp_path / "out" / "resolved_train.conf"
    assert "paddlepaddle 3.3" in conf.read_text()
    (tmp_path / "elsewhere").mkdir()
    run_conf(conf, cwd="elsewhere").refused("earlier run")
    assert "warning" not in run_conf(conf, cwd="elsewhere", save_path="again").ok().err
    assert same_bits("out/latest", "elsewhere/again/latest")
    assert (tmp_path / "elsewhere" / "again" / "log" / "workerlog.0").exists()


def test_an_evaluation_repeats_from_its_resolved_conf(trained):
    run("evaluate", init_params=trained["NSPModel"], eval_file=EXAMPLE / "test.tsv", seed=3).ok()
    run_conf("output/resolved_evaluate.conf", save_path="again").ok()
    assert evaluation("again") == evaluation("output")


def test_a_fine_tuning_rate_from_scratch_gets_a_warning(training, trained):
    options = training | {"lr": 1e-5, "max_steps": 1, "overwrite_save_path": True}
    assert "suits fine-tuning" in run("train", **options).ok().err
    assert run("train", **options, init_params=trained["UnifiedTransformer"]).ok().err == ""
