"""What release 0.1.0 stored still opens, and gives what it gave then.

That release wrote everything in format_1, results.json included. Never write those files again.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import evaluation, losses, run

SAMPLES = Path(__file__).with_name("format_1")
ROWS = SAMPLES / "rows.tsv"
# A LoRA checkpoint names the place where its base was when it was trained.
CHECKPOINTS = {"base": {}, "lora": {"lora_base": SAMPLES / "base"}, "plato": {}, "nsp": {}}


def released(name):
    return json.loads((SAMPLES / "results.json").read_text())[name]


def inference(name, **options):
    """Each row's reply, if the model writes one, and its score."""
    fields = "score" if name == "nsp" else "response,score"
    decoding = {} if name == "nsp" else {"topk": 1, "max_dec_len": 8}
    options = {"init_params": SAMPLES / name, **CHECKPOINTS[name], **decoding, **options}
    run("infer", **options, infer_file=ROWS, output_name=fields).ok()
    rows = [line.split("\t") for line in Path("output/inference_output.txt").read_text().splitlines()]
    return [value for *texts, score in rows for value in (*texts, float(score))]


def loss(name):
    run("evaluate", init_params=SAMPLES / name, **CHECKPOINTS[name], eval_file=ROWS).ok()
    return evaluation("output")["loss"]


def losses_after_resuming(name):
    training = {"train_file": ROWS, "do_eval": False, "in_tokens": False, "batch_size": 2, "lr": 0.05, "log_steps": 1}
    checkpoint = shutil.copytree(SAMPLES / name, "stored")
    run("train", init_checkpoint=checkpoint, **CHECKPOINTS[name], **training, max_steps=33, save_path="resumed").ok()
    return [value for step_and_loss in losses("resumed") for value in step_and_loss]


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_gives_the_same_replies_and_scores(name, backend):
    assert inference(name, backend=backend) == pytest.approx(released(name)["inference"], abs=1e-4)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_has_the_same_loss(name):
    assert loss(name) == pytest.approx(released(name)["loss"], rel=1e-4)


@pytest.mark.parametrize("name", ["lora", "plato", "nsp"])
def test_training_resumes_from_a_checkpoint(name):
    assert losses_after_resuming(name) == pytest.approx(released(name)["steps_and_losses"], rel=1e-3)


def test_adapters_merge_into_their_base():
    run("merge_lora", init_params=SAMPLES / "lora", lora_base=SAMPLES / "base", save_path="merged").ok()
    run("evaluate", init_params="merged", eval_file=ROWS).ok()
    assert evaluation("output")["loss"] == pytest.approx(released("lora")["loss"], rel=1e-4)
