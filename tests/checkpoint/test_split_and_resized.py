"""Knover's folders after tensor parallelism has split them, and resizing a checkpoint in place."""

import os
import re
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from knover.checkpoint.opening import open_checkpoint
from knover.checkpoint.variable_file import VariableFile
from knover.common.lock import FolderLock
from tests.checkpoint.test_loading import as_knover_saves
from tests.models.plain_numpy import write_variable
from tests.support import losses, run, write, write_architecture

SLICED = re.compile(r"(.*(?:query_fc|key_fc|value_fc|ffn_fc_0))(\.[wb]_0.*)|(.*(?:output_fc|ffn_fc_1))(\.w_0.*)")


def split(folder, target, count):
    target.mkdir()
    for path in folder.iterdir():
        values, match = VariableFile.open(path).read(), SLICED.fullmatch(path.name)
        if not match:
            write_variable(target / path.name, values)
            continue
        parts = [values] * count if "pow_acc" in path.name else np.split(values, count, -1 if match[1] else 0)
        for number, part in enumerate(parts):
            write_variable(target / f"{match[1] or match[3]}_{number}{match[2] or match[4]}", part)
    return target


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


@pytest.fixture
def whole(trained, tmp_path):
    return as_knover_saves(trained["UnifiedTransformer"], tmp_path / "params")


@pytest.mark.parametrize("count", [2, 16])  # as text, part 10 sorts before part 2
def test_a_split_folder_resumes_as_the_whole_one_does(count, whole, training, tmp_path):
    parts = split(whole, tmp_path / "params-mp", count)
    run("train", **training | {"max_steps": 3}, init_checkpoint=whole).ok()
    run("train", **training | {"max_steps": 3, "save_path": "joined"}, init_checkpoint=parts).ok()
    assert losses("joined") == losses("out")


@pytest.mark.parametrize(
    ("removed", "words"),
    [
        ("encoder_layer_1_ffn_fc_1_2.w_0", "lacks encoder_layer_1_ffn_fc_1_2.w_0"),
        ("*_fc*_0.[wb]_0_moment1_0", "Copy the files of all the ranks"),
        ("*_3.[wb]_0*", "is [16, 12], not [16, 16]"),
    ],
)
def test_a_dry_run_finds_a_missing_part(removed, words, whole, training, tmp_path):
    parts = split(whole, tmp_path / "params-mp4", 4)
    run("train", **training, init_params=parts, dry_run=True).ok()
    for path in parts.glob(removed):
        path.unlink()
    run("train", **training, init_params=parts, dry_run=True).refused(words)


def test_a_folder_with_two_checkpoints_mixed_is_refused(whole, training, tmp_path):
    parts = split(whole, tmp_path / "params-mp4", 4)
    shutil.copytree(split(whole, tmp_path / "params-mp2", 2), parts, dirs_exist_ok=True)
    run("train", **training, init_params=parts).refused("not parts of one variable")
    shutil.copytree(whole, parts, dirs_exist_ok=True)
    run("train", **training, init_params=parts).refused("both whole and in parts")


def expand(folder, name, size):
    return run(
        "expand_embedding", param_path=folder, save_path=f"{folder}/", embedding_name=name, embedding_new_size=size
    )


@pytest.mark.parametrize("kind", ["ours", "Knover's", "split"])
def test_growing_in_place_keeps_the_optimiser_and_other_files(kind, whole, trained, training, tmp_path):
    folder = whole if kind == "Knover's" else tmp_path / "model"
    if kind == "ours":
        shutil.copytree(trained["UnifiedTransformer"], folder)
    elif kind == "split":
        split(whole, folder, 2)
    write(folder / "notes" / "config.json", "mine")
    before = open_checkpoint("", str(trained["UnifiedTransformer"]))
    expand(folder, "mask_lm_out_fc.b_0", 1004).ok()
    grown = contents(folder)
    assert "already" in expand(folder, "word_embedding", 1004).ok().out
    expand(folder, "word_embedding", 1002).refused("would lose", "new folder")
    assert contents(folder) == grown

    after = open_checkpoint("", str(folder))
    assert after.shapes["lm_head.bias"] == (1004,) and after.table_sizes()["vocab_size"] == 1004
    for name, shape in before.shapes.items():
        np.testing.assert_array_equal(after.weight(name)[: shape[0]], before.weight(name))
        moment = after.training_tensor("moment2", name)
        np.testing.assert_array_equal(moment[: shape[0]], before.training_tensor("moment2", name))
        assert moment.shape == after.shapes[name] and not moment[shape[0] :].any()
    assert (folder / "notes" / "config.json").read_text() == "mine"
    assert not [name for name in os.listdir(tmp_path) if name.startswith(".")]
    write_architecture(training["config_path"], vocab_size=1004)
    run("train", **training | {"max_steps": after.step + 1}, init_checkpoint=folder).ok()
    assert len(losses("out")) == 1


def test_a_failure_in_place_changes_nothing(whole, tmp_path):
    before = contents(whole)
    with mock.patch("knover.commands.expand_embedding.sync_to_disk", side_effect=OSError(28, "No space left")):
        expand(whole, "position", 400).refused("No space left")
    lock = FolderLock()
    lock.acquire(tmp_path)
    expand(whole, "position", 400).refused("another job")
    lock.release()
    other = write(tmp_path / "other" / "file", "mine").parent
    run("expand_embedding", param_path=whole, save_path=other, embedding_new_size=400).refused("new or empty")
    assert contents(whole) == before
    assert sorted(os.listdir(tmp_path)) == [".lock", "other", "params"]
