import dataclasses
import json
import os
import threading

import numpy as np
import pytest

from knover.checkpoint import store as store_module
from knover.checkpoint.native import NativeCheckpoint, Snapshot
from knover.checkpoint.store import CheckpointStore
from knover.common.errors import Findings
from knover.training.callbacks import saving
from tests.support import checkpoint_names, losses, run, same_bits, weights


def snapshot(step, **changes):
    tensors = {"w": np.full(3, step, np.float32)}
    return dataclasses.replace(Snapshot({}, {}, {}, tensors, step, 60.0 * step, training_state={}), **changes)


def test_save_steps_and_the_final_save(training):
    run("train", **training | {"max_steps": 7}, save_steps=3).ok()
    assert checkpoint_names("out") == ["best", "latest", "step_3", "step_6"]
    assert sorted(os.listdir("out/latest")) == [
        "checkpoint.json",
        "config.json",
        "model.safetensors",
        "spm.model",
        "training.json",
        "training.safetensors",
        "vocab.txt",
    ]
    assert len({entry.stat().st_mode for entry in os.scandir("out/latest")}) == 1


def test_rotation_never_takes_best(training):
    run("train", **training | {"max_steps": 12, "lr": 0}, save_steps=1, validation_steps=1, keep_checkpoint_max=3).ok()
    assert checkpoint_names("out") == ["best", "latest", "step_10", "step_11", "step_12"]
    assert NativeCheckpoint(training["save_path"] / "best").step == 1


def test_one_checkpoint_is_kept_for_every_n_minutes(tmp_path):
    store = CheckpointStore(tmp_path)
    for step in range(1, 13):
        store.save(snapshot(step), f"step_{step}")
        store.rotate(keep=2, keep_every_seconds=240)
    assert sorted(int(name[5:]) for name in checkpoint_names(tmp_path)) == [1, 5, 9, 11, 12]


def test_saving_by_the_clock_outranks_save_steps(training, monkeypatch):
    clock = type("Clock", (), {"time": staticmethod(saving.time.time)})
    clock.monotonic = staticmethod(lambda: 10.0 * len(losses("out")) if os.path.exists("out/metrics.jsonl") else 0.0)
    monkeypatch.setattr(saving, "time", clock)
    run("train", **training | {"max_steps": 7}, save_checkpoint_seconds=25, save_steps=1).ok()
    assert checkpoint_names("out") == ["best", "latest", "step_3", "step_6"]


def test_an_asynchronous_save_holds_its_own_step_while_training_goes_on(training, monkeypatch):
    run("train", **training | {"save_path": "waiting"}, save_steps=3).ok()
    two_steps_later, write, after_step = threading.Event(), store_module.write_snapshot, saving.Saving.after_step

    def note_the_step(self, result):
        if self.state.step == 5:
            two_steps_later.set()
        after_step(self, result)

    def write_late(*arguments):
        assert two_steps_later.wait(60)
        write(*arguments)

    monkeypatch.setattr(saving.Saving, "after_step", note_the_step)
    monkeypatch.setattr(store_module, "write_snapshot", write_late)
    run("train", **training, save_steps=3, async_save=True).ok()
    assert all(same_bits(f"waiting/{name}", f"out/{name}") for name in ("step_3", "step_6", "best", "latest"))


@pytest.mark.parametrize("option", [{"save_checkpoint": False}, {"save_network_params": True}])
def test_weights_only(option, training):
    run("train", **training, **option).ok()
    assert not any(name.startswith("training") for name in os.listdir("out/latest"))
    run("train", **training, resume_training=True, overwrite_save_path=True).refused(
        "weights only", "None can be resumed"
    )
    run("train", **training | {"save_path": "next"}, init_checkpoint="out/latest").refused("Set init_params")
    run("train", **training | {"save_path": "next"}, init_params="out/latest").ok()


@pytest.mark.parametrize("saving_options", [{"save_steps": 2, "keep_checkpoint_max": 1}, {"validation_steps": 2}])
def test_the_last_healthy_checkpoint_is_kept_and_resumed(saving_options, training):
    options = training | saving_options | {"use_checkpoint_health_monitor": True, "resume_training": True}
    run("train", **options | {"max_steps": 2}, embedding_local_norm_threshold=99).ok()
    assert "Step 6 is marked as unhealthy" in run("train", **options, embedding_local_norm_threshold=1e-9).ok().err
    assert "step_2" in checkpoint_names("out")
    outcome = run("train", **options, embedding_local_norm_threshold=99).ok()
    assert "latest was marked as unhealthy" in outcome.err
    assert "after step 2" in outcome.out


def test_without_an_atomic_swap_a_kill_between_the_renames_is_recovered(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "_exchange", lambda *_: False)
    store = CheckpointStore(tmp_path)
    for step in (1, 2):
        store.save(snapshot(step), "latest")
    assert (os.listdir(tmp_path), weights(tmp_path / "latest")["w"][0]) == (["latest"], 2)
    (tmp_path / "latest").rename(tmp_path / ".latest.replaced")
    (tmp_path / ".latest.partial").mkdir()
    store.recover()
    assert (os.listdir(tmp_path), store.newest_sound(Findings()).step) == (["latest"], 2)


def test_a_newer_format_is_refused_and_not_passed_over(training):
    run("train", **training).ok()
    manifest = training["save_path"] / "latest" / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 4}))
    run("train", **training, resume_training=True).refused("format version 4", "Upgrade")
