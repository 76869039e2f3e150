"""Mishaps and second thoughts must not cost the checkpoints that were good."""

import resource
import shutil
import subprocess
from pathlib import Path

import pytest

from knover.checkpoint.native import NativeCheckpoint
from knover.training.callbacks.progress import Progress
from tests.checkpoint.test_loading import as_knover_saves
from tests.support import (
    EXAMPLE,
    checkpoint_names,
    environment,
    job_command,
    losses,
    metrics,
    run,
    run_conf,
    same_bits,
    write,
    write_conf,
    write_rows,
)


@pytest.mark.parametrize("saving", [{}, {"save_steps": 2, "keep_checkpoint_max": 1}])
def test_a_diverged_run_fails_and_resumes_from_before(saving, training):
    options = training | saving | {"resume_training": True}
    run("train", **options | {"max_steps": 4}).ok()
    run("train", **options | {"max_steps": 10, "lr": 1e30}).refused("diverged")
    assert "after step 4" in run("train", **options | {"max_steps": 10}).ok().out


def test_going_back_does_not_replace_a_better_best(training, tmp_path):
    options = training | {"max_steps": 20, "validation_steps": 5, "save_steps": 5, "resume_training": True}
    conf = write_conf(tmp_path / "a.conf", "train", **options)
    run("train", **options).ok()
    best = NativeCheckpoint(Path("out/best")).step
    assert "after step 5" in run_conf(conf, init_checkpoint="out/step_5", lr=1e-4, max_steps=10).ok().out
    assert NativeCheckpoint(Path("out/best")).step == best > 10


def test_other_validation_data_starts_the_search_for_best_again(training, tmp_path):
    run("train", **training | {"valid_file": training["train_file"], "max_steps": 30}).ok()
    harder = {"valid_file": write_rows(tmp_path / "hard.tsv", 8, "test.tsv"), "max_steps": 32, "save_path": "next"}
    assert "starts again" in run("train", **training | harder, init_checkpoint="out/latest").ok().err
    assert "best" in checkpoint_names("next")


def test_another_sample_of_the_validation_rows_starts_it_again_too(training):
    run("train", **training, max_eval_rows=2).ok()
    assert "starts again" in run("train", **training | {"max_steps": 8}, resume_training=True).ok().err
    assert not run("train", **training | {"max_steps": 9}, resume_training=True, max_eval_rows=100).ok().err


def test_a_best_without_a_score_is_kept(training):
    run("train", **training).ok()
    old = as_knover_saves("out/best", Path("old"))
    files = {path.name: path.read_bytes() for path in old.iterdir()}
    shutil.rmtree("out/best")
    old.rename("out/best")
    options = {"max_steps": 9, "max_eval_rows": 2, "validation_steps": 1, "resume_training": True}
    assert run("train", **training | options).ok().err.count("is kept as") == 1
    assert {path.name: path.read_bytes() for path in Path("out/best.before_step_7").iterdir()} == files
    assert NativeCheckpoint(Path("out/best")).step >= 7


def test_the_decay_ends_with_a_run_whose_steps_have_grown(training):
    options = training | {"max_steps": None, "num_epochs": 2, "lr_scheduler": "linear", "max_decay_steps": "auto"}
    run("train", **options, save_steps=20).ok()
    grown = options | {"gradient_accumulation_steps": 2, "save_steps": 23}
    # 15 batches to an epoch, so 10 are left after step 20
    assert "has 25 steps" in run("train", **grown | {"save_path": "a"}, init_checkpoint="out/step_20").ok().out
    assert [entry["lr"] for entry in metrics("a")] == pytest.approx([0.0016, 0.0012, 0.0008, 0.0004, 0])
    run("train", **grown | {"save_path": "b"}, init_checkpoint="a/step_23").ok()
    assert same_bits("a/latest", "b/latest")


def test_raising_max_steps_twice_keeps_the_runs_length(training):
    options = {"num_epochs": 1, "evals_per_epoch": 2, "lr_scheduler": "linear", "max_decay_steps": "auto"}
    for steps in (2, 3, 14):
        out = run("train", **training | options | {"max_steps": steps}, resume_training=True).ok().out
        assert f"The run has {steps} steps" in out


def test_another_seed_does_not_skip_one_of_several_files(training, tmp_path):
    for name in ("train.tsv", "test.tsv"):
        write_rows(tmp_path / "parts" / name, 20, name)
    options = training | {"train_file": "parts/*.tsv", "file_format": "glob", "num_epochs": 1, "resume_training": True}
    run("train", **options).ok()
    assert "epoch starts again" in run("train", **options | {"max_steps": None}, random_seed=2).ok().err
    assert metrics("out")[-1]["step"] == 6 + 10


def test_stopping_between_validations_does_not_move_early_stopping(training):
    options = training | {
        "max_steps": 90,
        "validation_steps": 10,
        "early_stopping_patience": 2,
        "resume_training": True,
    }
    run("train", **options | {"save_path": "whole"}).ok()
    for max_steps in (14, 16, 18, 90):
        run("train", **options | {"max_steps": max_steps}).ok()
    assert losses("out") == losses("whole")
    assert len(losses("out")) < 90


def test_a_bad_row_before_the_first_step_leaves_nothing_in_the_way(training):
    write(training["train_file"], (EXAMPLE / "valid.tsv").read_text() + "no tab\n")
    run("train", **training).refused("line 72")
    assert checkpoint_names("out") == []


@pytest.mark.parametrize("option", ["train_file", "valid_file"])
def test_a_file_that_disappears_is_an_error_after_saving(option, training, monkeypatch):
    monkeypatch.setattr(Progress, "_publish", lambda *_: training[option].unlink(missing_ok=True))
    run("train", **training | {"max_steps": 40}, validation_steps=20).refused(training[option].name)
    assert NativeCheckpoint(Path("out/latest")).step >= 15


def test_training_outlives_a_full_tensorboard_folder(training, tmp_path):
    options = training | {"max_steps": 40, "tensorboard_dir": "board", "monitor_on": True}
    command = job_command(write_conf(tmp_path / "a.conf", "train", **options))
    done = subprocess.run(
        command,
        capture_output=True,
        text=True,
        env=environment(),
        timeout=300,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000)),
    )
    assert done.returncode == 0, done.stderr
    assert "Training goes on without it" in done.stderr


def test_a_rate_that_has_decayed_to_nothing_gets_a_warning(training):
    assert "decayed to 0" in run("train", **training, lr_scheduler="linear", max_decay_steps=4).ok().err


def test_a_shuffled_run_on_a_pattern_beside_its_conf_repeats(training, tmp_path):
    write_rows(tmp_path / "project" / "parts" / "1.tsv", 60)
    data = {"file_format": "glob", "train_file": "parts/*.tsv", "valid_file": "parts/1*", "group_by_length": False}
    run_conf(write_conf(tmp_path / "project" / "a.conf", "train", **training | data, shuffle_pool_size=8)).ok()
    run_conf("out/resolved_train.conf", save_path="again").ok()
    assert same_bits("out/latest", "again/latest")
