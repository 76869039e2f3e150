"""Whatever interrupts a run, resuming it ends with the bits of the uninterrupted one."""

import json
import random
import resource
import shutil
import signal
import subprocess
import time

import pytest

from knover.checkpoint.native import NativeCheckpoint
from tests.support import (
    EXAMPLE,
    MODELS,
    Outcome,
    checkpoint_names,
    environment,
    job_command,
    job_sh,
    losses,
    metrics,
    restore_sigint,
    run,
    run_conf,
    same_bits,
    write,
    write_architecture,
    write_conf,
    write_rows,
)

RANDOM_IN_EVERY_WAY = {
    "sort_pool_size": 0,
    "shuffle_pool_size": 25,
    "neg_pool_size": 40,
    "warmup_steps": 5,
    "weight_decay": 0.01,
    "validation_steps": 10,
    "max_steps": 40,
}


def history(save_path):
    return losses(save_path), losses(save_path, "valid")


def start(conf, **overrides):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(job_command(conf, **overrides), **streams, env=environment(), preexec_fn=restore_sigint)


def read_until(job, text):
    for line in job.stdout:
        if text in line:
            return line
    raise AssertionError(f"The job ended with status {job.wait()} before it printed {text}")


@pytest.mark.parametrize("model", MODELS)
def test_40_steps_equal_20_and_20_through_job_sh(model, training, tmp_path):
    options = training | RANDOM_IN_EVERY_WAY | {"model": model, "use_nsp": True, "resume_training": True}
    conf = write_conf(tmp_path / "a.conf", "train", **options)
    run_conf(conf, save_path="whole").ok()
    assert "nothing to resume" in run_conf(conf, save_path="halves", max_steps=20).ok().out
    # A new process, so that nothing but the checkpoint can carry the state over.
    assert "after step 20" in job_sh(conf, save_path="halves").ok().out
    assert same_bits("whole/latest", "halves/latest")
    assert same_bits("whole/best", "halves/best")
    assert history("whole") == history("halves")
    assert [step for step, _ in losses("halves")] == list(range(1, 41))


@pytest.mark.parametrize(
    "options",
    [
        {"sort_pool_size": 25, "in_tokens": True, "batch_size": 260},
        {"sort_pool_size": 0, "gradient_accumulation_steps": 2, "eval_epoch_interval": 1},
        {"ema_decay": 0.9, "layer_decay": 0.5, "use_recompute": True},
        {"optimizer": "Muon", "weight_decay": 0.1, "monitor_on": True, "optimizer_state_format": "log"},
        {"lr_scheduler": "cosine", "warmup_ratio": 0.2, "num_epochs": 1, "start_step": 3, "train_on_inputs": True},
        {
            "use_skip_data_by_global_norm": True,
            "global_norm_spike_threshold": 1.5,
            "global_norm_spike_count_threshold": 99,
        },
    ],
    ids=str,
)
def test_init_checkpoint_continues_exactly_from_the_middle(options, training):
    options = training | {"max_steps": 20, "save_steps": 5, "validation_steps": 4} | options
    run("train", **options).ok()
    whole = history("out")
    shutil.copytree("out/latest", "expected")
    run("train", **options | {"save_path": "elsewhere"}, init_checkpoint="out/step_15").ok()
    assert same_bits("expected", "elsewhere/latest")
    run("train", **options, init_checkpoint="out/step_5").ok()
    assert same_bits("expected", "out/latest")
    assert history("out") == whole


@pytest.mark.slow
def test_20_kills_at_random_moments(training, tmp_path):
    options = training | RANDOM_IN_EVERY_WAY | {"model": "Plato", "max_steps": 150, "validation_steps": 3}
    saving = {"save_steps": 1, "keep_checkpoint_max": 2, "resume_training": True}
    run("train", **options | {"save_path": "whole"}).ok()
    conf = write_conf(tmp_path / "a.conf", "train", **options | saving)
    rng, killed_while_saving = random.Random(3), 0
    for kill in range(20):
        with start(conf, async_save=kill % 3 == 0, save_steps=int(kill % 4 > 0)) as job:
            read_until(job, "[train]")
            time.sleep(rng.uniform(0, 0.06))
            while kill % 2 and job.poll() is None and not any((tmp_path / "out").glob(".*.partial")):
                pass
            job.kill()
        assert job.returncode == -signal.SIGKILL
        killed_while_saving += any((tmp_path / "out").glob(".*.partial"))
        for name in checkpoint_names("out"):
            if not name.startswith("."):  # one that was being deleted is no checkpoint; the next run tidies it away
                NativeCheckpoint(tmp_path / "out" / name).verify(for_resuming=True)
    assert "Resuming" in run_conf(conf).ok().out
    assert killed_while_saving
    assert same_bits("whole/latest", "out/latest")
    assert same_bits("whole/best", "out/best")
    assert history("whole") == history("out")
    assert not any((tmp_path / "out").glob(".*.*"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_finishes_the_step_and_saves(number, training, tmp_path):
    options = training | {"validation_steps": 1, "max_steps": 100_000}
    with start(write_conf(tmp_path / "a.conf", "train", **options)) as job:
        read_until(job, "step: 3,")
        run("train", **options, resume_training=True).refused("another job is using")
        for _ in range(3):
            job.send_signal(number)
        output = job.stdout.read()
    assert job.returncode == 128 + number
    assert "Traceback" not in output
    stopped_at = json.loads((tmp_path / "out" / "latest" / "checkpoint.json").read_text())["step"]
    assert stopped_at == losses("out")[-1][0]

    options["max_steps"] = stopped_at + 3
    run("train", **options, resume_training=True).ok()
    run("train", **options | {"save_path": "whole"}).ok()
    assert same_bits("whole/latest", "out/latest")
    assert history("whole") == history("out")


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("model.safetensors", flip_a_bit),
        ("training.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-9])),
        ("training.json", flip_a_bit),
        ("checkpoint.json", flip_a_bit),
        ("checkpoint.json", lambda path: path.unlink()),
        ("spm.model", lambda path: path.unlink()),
    ],
)
def test_resuming_names_a_damaged_checkpoint_and_falls_back(file, damage, training, tmp_path):
    options = training | {"save_steps": 2}
    run("train", **options).ok()
    shutil.copytree("out/latest", "expected")
    for name in ("best", "latest", "step_6"):
        damage(tmp_path / "out" / name / file)
    run("train", **options, init_checkpoint="out/step_6").refused("out/step_6", file)
    outcome = run("train", **options, resume_training=True).ok()
    assert f"step_6 is damaged or was edited: {file}" in outcome.err
    assert "step_4, after step 4" in outcome.out
    assert same_bits("expected", "out/latest")
    assert [step for step, _ in losses("out")] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("async_save", [False, True])
def test_a_disk_that_fills_up_leaves_the_last_checkpoint(async_save, training, tmp_path):
    def allow_the_weights_but_not_the_moments():
        size = (tmp_path / "out" / "latest" / "training.safetensors").stat().st_size - 100
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    write_architecture(training["config_path"], hidden_size=64)
    run("train", **training).ok()
    shutil.copytree("out/latest", "before")
    conf = write_conf(
        tmp_path / "a.conf", "train", **training | {"max_steps": 9}, resume_training=True, async_save=async_save
    )
    done = subprocess.run(
        job_command(conf),
        capture_output=True,
        text=True,
        env=environment(),
        preexec_fn=allow_the_weights_but_not_the_moments,
    )
    Outcome(done.returncode, done.stdout, done.stderr).refused("Cannot save", "Earlier checkpoints are intact")
    assert same_bits("before", "out/latest")
    assert not any((tmp_path / "out").glob(".*.partial"))
    assert "after step 6" in run_conf(conf).ok().out


def test_a_bad_row_saves_first_and_the_mended_file_goes_on(training, tmp_path):
    rows = (EXAMPLE / "train.tsv").read_text().splitlines(keepends=True)[:61]
    options = training | {"sort_pool_size": 20, "max_steps": 15}
    run("train", **options | {"save_path": "whole"}).ok()
    write(training["train_file"], "".join([*rows[:50], "no tab\n", *rows[51:]]))
    run("train", **options).refused("train.tsv, line 51")
    write(training["train_file"], "".join(rows))
    outcome = run("train", **options, resume_training=True).ok()
    assert "after step 9" in outcome.out
    assert "train_file has changed" in outcome.err
    assert same_bits("whole/latest", "out/latest")


def test_other_data_is_read_from_its_start(training, tmp_path):
    run("train", **training | {"max_steps": 20}).ok()
    other = {"train_file": write_rows(tmp_path / "other.tsv", 8, "test.tsv"), "max_steps": 0, "num_epochs": 1}
    assert "starts at epoch 1" in run("train", **training | other, resume_training=True).ok().err
    assert [(line["step"], line["epoch"]) for line in metrics("out")[-3:]] == [(20, 2), (21, 1), (22, 1)]


def test_resuming_a_finished_run_changes_nothing(training):
    run("train", **training).ok()
    shutil.copytree("out", "before")
    run("train", **training, resume_training=True).ok()
    assert same_bits("before/latest", "out/latest")
    assert history("before") == history("out")


def test_an_earlier_run_is_replaced_only_on_request(training):
    run("train", **training, save_steps=3).ok()
    shutil.copytree("out", "copy")
    for options in ({}, {"init_params": "copy/latest"}, {"init_checkpoint": "copy/latest"}):
        run("train", **training | options).refused("earlier run", "resume_training=true", "overwrite_save_path=true")
    run("train", **training, init_params="out/latest").refused("earlier run", "--save_path=out_UnifiedTransformer")
    run("train", **training, overwrite_save_path=True, init_params="out/best").refused("would delete")
    assert history("copy") == history("out")
    run("train", **training | {"max_steps": 2}, overwrite_save_path=True, init_params="copy/step_3").ok()
    assert checkpoint_names("out") == ["best", "latest"]
    assert len(losses("out")) == 2


def test_resuming_outranks_the_weights_that_the_run_began_with(training, trained):
    options = training | {"init_params": trained["UnifiedTransformer"], "resume_training": True}
    run("train", **options | {"save_path": "whole"}).ok()
    run("train", **options | {"max_steps": 3}).ok()
    run("train", **options).ok()
    assert same_bits("whole/latest", "out/latest")
