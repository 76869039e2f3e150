"""What release 0.1.0 stored still opens, and gives what it gave then.

That release wrote everything in format_1, results.json included. Never write those files again.

- base, plato, nsp: checkpoints of UnifiedTransformer, Plato and NSPModel, trained on rows.tsv
- lora: adapters for base
- chat: a checkpoint from a random Llama, with a Hugging Face tokenizer and a chat template
- tokenizer: the folder of build_tokenizer
- resolved_train.conf: the resolved conf of a run with that tokenizer
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import evaluation, losses, run, run_conf, write

SAMPLES = Path(__file__).with_name("format_1")
ROWS = SAMPLES / "rows.tsv"
# A LoRA checkpoint names the place where its base was when it was trained.
CHECKPOINTS = {"base": {}, "lora": {"lora_base": SAMPLES / "base"}, "plato": {}, "nsp": {}, "chat": {}}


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


def token_ids():
    tokenizer = {"vocab_path": SAMPLES / "tokenizer/vocab.txt", "spm_model_file": SAMPLES / "tokenizer/spm.model"}
    run("pre_numericalize", **tokenizer, input_file=ROWS, output_file="ids.tsv").ok()
    return Path("ids.tsv").read_text().splitlines()


def losses_of_the_resolved_conf():
    """The conf has absolute paths, of the folder in which the samples were made."""
    here = shutil.copytree(SAMPLES, Path("sample").absolute())
    conf = (SAMPLES / "resolved_train.conf").read_text().replace("/tmp/sample", str(here))
    run_conf(write(Path("a.conf"), conf), save_path="repeated").ok()
    return [loss for _, loss in losses("repeated")]


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_gives_the_same_replies_and_scores(name, backend):
    assert inference(name, backend=backend) == pytest.approx(released(name)["inference"], abs=1e-4)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_has_the_same_loss(name):
    assert loss(name) == pytest.approx(released(name)["loss"], rel=1e-4)


@pytest.mark.parametrize("name", ["lora", "plato", "nsp", "chat"])
def test_training_resumes_from_a_checkpoint(name):
    assert losses_after_resuming(name) == pytest.approx(released(name)["steps_and_losses"], rel=1e-3)


def test_adapters_merge_into_their_base():
    run("merge_lora", init_params=SAMPLES / "lora", lora_base=SAMPLES / "base", save_path="merged").ok()
    run("evaluate", init_params="merged", eval_file=ROWS).ok()
    assert evaluation("output")["loss"] == pytest.approx(released("lora")["loss"], rel=1e-4)


def test_a_built_tokenizer_gives_the_same_ids():
    assert token_ids() == released("tokenizer")


def test_a_resolved_conf_repeats_its_run():
    assert losses_of_the_resolved_conf() == pytest.approx(released("resolved_train.conf"), rel=1e-3)
