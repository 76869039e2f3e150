"""A data file that changes under a run, or between a run and its resumption, is reported."""

import os
import shutil

import pytest

from knover.data.digests import contents_digest, upgrade_digest
from knover.training.callbacks import data_watch
from knover.training.callbacks.guard import SkipGuard
from tests.support import EXAMPLE, run, write

# What release 27930ba stored for a file of these 8 bytes.
RELEASED_DIGEST = "ad993802dab67a8e8ce441391b0f5f3ef9aadebb61ecceae81ace5120b24c4a9"


def pad_beyond_64_kb(path):
    write(path, path.read_text() + "\n" * 70_000 + "Is it late?\tYes\n")


def edit_the_end(path):
    """Neither the size nor the time of modification shows it."""
    before = path.stat()
    write(path, path.read_text().removesuffix("Yes\n") + "Not\n")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_an_edit_of_the_same_size_is_reported_on_resuming(training):
    for name in ("train_file", "valid_file"):
        pad_beyond_64_kb(training[name])
    run("train", **training | {"max_steps": 1}).ok()
    assert "changed" not in run("train", **training | {"max_steps": 2}, resume_training=True).ok().err
    for name in ("train_file", "valid_file"):
        edit_the_end(training[name])
    err = run("train", **training | {"max_steps": 3}, resume_training=True).ok().err
    assert "train_file has changed since the checkpoint" in err
    assert "the validation rows changed" in err


@pytest.mark.parametrize(
    ("change", "seconds_between_checks", "reported_at"),
    [
        (edit_the_end, 0, [2]),
        (lambda path: shutil.copy(EXAMPLE / "test.tsv", path), 1000, [3]),
        (lambda path: write(path, path.read_text()), 0, []),
    ],
    ids=["edited", "rewritten", "saved unchanged"],
)
def test_a_change_in_mid_run_is_reported_once(change, seconds_between_checks, reported_at, training, monkeypatch):
    path = training["train_file"]
    pad_beyond_64_kb(path)
    monkeypatch.setattr(data_watch, "_SECONDS_BETWEEN_CHECKS", seconds_between_checks)
    monkeypatch.setattr(SkipGuard, "before_step", lambda self: self.state.step == 1 and change(path))
    err = run("train", **training | {"max_steps": 3}).ok().err
    expected = [f"{path} has changed during the run, by step {step}." for step in reported_at]
    assert [text in err for text in expected] == [True] * err.count("has changed during")


def test_a_released_checkpoint_s_digest_still_fits_its_data(tmp_path):
    path = write(tmp_path / "a.tsv", "src\ttgt\n")
    assert upgrade_digest(RELEASED_DIGEST, [path]) == contents_digest([path])
    assert upgrade_digest(RELEASED_DIGEST, [write(path, "tgt\tsrc\n")]) != contents_digest([path])
