"""Checkpoints of which each rank writes and reads its own part, through job.sh."""

import json
import shutil
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest

from knover.checkpoint.native import NativeCheckpoint
from tests.support import (
    ROOT,
    checkpoint_names,
    environment,
    job_command,
    losses,
    output_rows,
    run,
    same_bits,
    shell,
    short_training,
    weights,
    write,
    write_conf,
)

pytestmark = pytest.mark.slow

SHARDED_WEIGHTS = {"use_sharding": True, "shard_weights": True}

# Each of these runs in the ranks' processes, before the job.
COUNTS_READS = """
from knover.checkpoint import manifest, pieces

def note(size):
    with open(f"{FOLDER}/read.{RANK}", "a") as file:
        print(size, file=file)

def read(self, *arguments, original=pieces.TensorFiles._read):
    values = original(self, *arguments)
    note(values.nbytes)
    return values

def digest_of(paths, original=manifest.digest_of):
    if paths[0].parent.name == "step_2" and paths[0].suffix == ".safetensors":
        note(paths[0].stat().st_size)
    return original(paths)

pieces.TensorFiles._read, manifest.digest_of = read, digest_of
"""
FAILS_AT_THE_SECOND_SAVE = """
import resource, signal
from knover.checkpoint import pieces

def write_tensor_file(path, tensors, original=pieces.write_tensor_file):
    if RANK == 1 and os.path.exists(f"{FOLDER}/out/latest") and path.name.startswith("training"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if IS_KILLED:
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    return original(path, tensors)

pieces.write_tensor_file = write_tensor_file
"""


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """The options of a run, its save_path after two machines have saved there, and that of one process.

    The token table has an odd number of rows, so its moments are divided in the middle of a row.
    """
    folder = tmp_path_factory.mktemp("first")
    options = short_training(folder, hidden_size=128) | {"lr": 0.003, "ema_decay": 0.5, "max_steps": 4}
    saving = {"save_steps": 1, "keep_checkpoint_max": 3, "async_save": True}
    on_two_machines(options | saving | SHARDED_WEIGHTS, folder, [folder / "parts"] * 2).ok()
    run("train", **options, gradient_accumulation_steps=2, save_path=folder / "alone").ok()
    return options, folder / "parts", folder / "alone"


def on_two_machines(options, folder, save_paths):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        master = f"127.0.0.1:{probe.getsockname()[1]}"
    conf = write_conf(folder / "job.conf", "train", folder="distributed", **options, nnodes=2, master=master)
    commands = [job_command(conf, node_rank=node, save_path=path) for node, path in enumerate(save_paths)]
    with subprocess.Popen(commands[1], env=environment(), stdout=subprocess.DEVNULL) as second:
        first = shell(*commands[0])
    assert first.status == second.returncode
    return first


def on_ranks(options, folder, code="", **more):
    start = f"import os\nFOLDER, RANK = {str(folder)!r}, int(os.environ.get('PADDLE_TRAINER_ID', -1))\n"
    write(folder / "site" / "sitecustomize.py", f"{start}if RANK >= 0:\n    exec({code!r})\n")
    conf = write_conf(folder / "job.conf", "train", folder="distributed", **options | more)
    return shell(*job_command(conf, nproc_per_node=2), PYTHONPATH=f"{folder / 'site'}:{ROOT}")


def tensor_files(folder):
    return {path.name: path.stat().st_size for path in Path(folder).glob("*.safetensors")}


def version(folder):
    return json.loads(Path(folder, "checkpoint.json").read_text())["format_version"]


def close_losses(save_path):
    return [(step, pytest.approx(loss, rel=2e-4)) for step, loss in losses(save_path)]


def test_each_rank_writes_its_own_part_and_nothing_is_written_twice(first_run):
    _, parts, alone = first_run
    assert checkpoint_names(parts) == ["best", "latest", "step_2", "step_3", "step_4"]
    assert not list(parts.glob(".*.partial"))
    assert losses(parts) == close_losses(alone)
    assert (version(alone / "latest"), version(parts / "latest")) == (1, 3)
    sizes, whole = tensor_files(parts / "latest"), sum(tensor_files(alone / "latest").values())
    assert set(sizes) == {f"{kind}-0000{rank}.safetensors" for kind in ("model", "training") for rank in (0, 1)}
    assert sum(sizes.values()) == pytest.approx(whole, rel=0.01)
    assert sizes["model-00001.safetensors"] + sizes["training-00001.safetensors"] > 0.35 * whole


def test_a_rank_reads_its_own_part_of_the_newest_sound_checkpoint_and_resumes_exactly(first_run, tmp_path):
    options, parts, _ = first_run
    shutil.copytree(parts, "out")
    for name in ("best", "latest", "step_4", "step_3"):
        path = Path("out", name, "training-00001.safetensors")
        path.write_bytes(path.read_bytes()[:-1] + b"\x7f")
    more = {"resume_training": True, "save_path": tmp_path / "out"}
    outcome = on_ranks(options, tmp_path, COUNTS_READS, **SHARDED_WEIGHTS, **more).ok()
    assert "training-00001.safetensors does not match its checksum" in outcome.err
    assert "step_2, after step 2" in outcome.out
    assert same_bits("out/latest", parts / "latest")
    whole = sum(tensor_files(parts / "step_2").values())
    for rank in (0, 1):  # half of the matrices and of the moments, and all of the embeddings
        assert 0.5 * whole < sum(map(int, Path(f"read.{rank}").read_text().split())) < 0.65 * whole


def test_one_process_or_another_layout_goes_on(first_run, tmp_path):
    options, parts, alone = first_run
    options = options | {"init_checkpoint": parts / "step_2", "gradient_accumulation_steps": 2}
    run("train", **options, save_path="one").ok()
    assert losses("one") == close_losses(alone)[2:]
    on_ranks(options, tmp_path, mp_degree=2, save_path=tmp_path / "columns").ok()
    assert losses("columns") == close_losses(alone)[2:]


def test_whatever_reads_a_checkpoint_takes_one_in_parts(first_run, tmp_path):
    options, parts, _ = first_run
    shutil.copytree(parts / "latest", "base")
    adapting = options | {"init_params": tmp_path / "base", "lora_rank": 2, "lr": 0.02}
    on_ranks(adapting, tmp_path, mp_degree=2, save_path=tmp_path / "lora").ok()
    assert version("lora/latest") == 3
    run("train", **adapting, save_path="alone").ok()
    assert losses("lora") == close_losses("alone")

    run("merge_lora", init_params="lora/latest", save_path="merged").ok()
    run("merge_lora", init_params="alone/latest", save_path="expected").ok()
    assert version("merged") == 1
    for name, values in weights("expected").items():
        np.testing.assert_allclose(weights("merged")[name], values, atol=2e-3, err_msg=name)

    run("save_inference_model", init_params="lora/latest", inference_model_path="onnx").ok()
    replies = []
    for number, model in enumerate(("merged", "lora/latest", "onnx")):
        infer = {"infer_file": options["valid_file"], "topk": 1, "max_dec_len": 6, "save_path": f"replies{number}"}
        run("infer", init_params=model, **infer).ok()
        replies.append(output_rows(infer["save_path"]))
    assert replies[0] == replies[1] == replies[2]

    shutil.copytree("base", "wide")
    run("expand_embedding", param_path="wide", save_path="wide", embedding_name="type", embedding_new_size=4).ok()
    before, after = weights("base", "training.safetensors"), weights("wide", "training.safetensors")
    assert all(np.array_equal(before[key], after[key]) for key in before if "token_type" not in key)

    for path in Path("base").glob("training*"):
        path.unlink()
    NativeCheckpoint(Path("base")).verify(for_resuming=False)
    Path("base/model-00001.safetensors").unlink()
    run("merge_lora", init_params="lora/latest", save_path="none").refused("model-00001.safetensors is missing")


@pytest.mark.parametrize("fault", ["a full disk, in the background", "a death"])
def test_a_rank_that_fails_while_saving_leaves_the_last_checkpoint(fault, training, tmp_path):
    options = training | {
        "max_steps": 4,
        "validation_steps": 2,
        "lr": 0,
    }  # latest is replaced at each validation, and best is not
    is_killed = fault == "a death"
    code = f"IS_KILLED = {is_killed}\n{FAILS_AT_THE_SECOND_SAVE}"
    outcome = on_ranks(options, tmp_path, code, use_sharding=True, async_save="background" in fault)
    if is_killed:
        assert "Rank 1 was killed by SIGXFSZ" in outcome.err
    else:
        outcome.refused("Cannot save", "latest: File too large on rank 1", "Earlier checkpoints are intact")
        assert not list(Path("out").glob(".*.partial"))
    steps = {name: NativeCheckpoint(Path("out", name)).step for name in checkpoint_names("out")}
    assert steps == {"best": 2, "latest": 2}
    assert set(tensor_files("out/latest")) == {"model.safetensors", *(f"training-0000{n}.safetensors" for n in (0, 1))}
    outcome = run("train", **options, resume_training=True).ok()
    assert "after step 2" in outcome.out
    assert "damaged" not in outcome.err
    assert not list(Path("out").glob(".*.partial"))


def test_machines_that_do_not_share_save_path_are_refused_before_training(training, tmp_path):
    outcome = on_two_machines(training | {"use_sharding": True}, tmp_path, [tmp_path / "out", tmp_path / "local"])
    outcome.refused("not the same folder for rank 0 and for rank 1")
    assert not losses("out")
