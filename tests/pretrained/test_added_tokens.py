"""Tokens that a training job adds to a pretrained model."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.pretrained.oracle import CHATML, assert_same_logits, save_tiny, transformers
from tests.support import evaluation, losses, output_rows, plan, run, same_bits, weights, write

TABLE = "transformer.embeddings.token.weight"
TOKENS = {"added_tokens": "<yes> <no>", "eot_tokens": "<done>"}


@pytest.fixture
def job(tmp_path):
    rows = write(tmp_path / "rows.tsv", "src\ttgt\n" + "Is it day?\t<yes>\nIs it night?\t<no>\n" * 2)
    return {"train_file": rows, "valid_file": rows, "batch_size": 4, "lr": 0.03, "max_steps": 4, "save_path": "out"}


def base_model(name):
    return save_tiny(Path("base"), name, CHATML.replace("<|im_end|>", "<done>"))


def loss_of(checkpoint, **options):
    run("evaluate", init_params=checkpoint, eval_file="rows.tsv", backend="paddle", **options).ok()
    return evaluation("output")["loss"]


@pytest.mark.parametrize("name", ["llama", "qwen2"], ids=["tied", "untied"])
def test_lora_learns_to_write_new_tokens_and_leaves_the_old_ones_alone(name, job):
    base = base_model(name)
    run("train", **job | {"max_steps": 40}, **TOKENS, init_params=base, lora_rank=2).ok()
    run("infer", init_params="out/latest", infer_file="rows.tsv", topk=1, min_dec_len=0, max_dec_len=5).ok()
    assert output_rows("output") == [["<yes>"], ["<no>"]] * 2

    run("export_hf", init_params="out/latest", save_path="exported").ok()
    assert transformers.AutoTokenizer.from_pretrained("exported").encode("<done><yes><no>") == [420, 421, 422]
    assert_same_logits("exported", "rows.tsv", ["paddle"])
    assert loss_of("exported") == pytest.approx(losses("out", "valid")[-1][1], abs=1e-5)
    before, after = weights(base), weights("exported")
    for matrix in {"model.embed_tokens.weight", "lm_head.weight"} & set(before):
        assert np.array_equal(after[matrix][:420], before[matrix])
        assert not np.allclose(after[matrix][421], after[matrix][422], atol=0.01)


@pytest.mark.parametrize(
    "options",
    [{}, {"lora_rank": 2}, {"lora_rank": 2, "lora_modules_to_save": "lm_head"}, {"lora_rank": 2, "load_in_4bit": True}],
    ids=["whole", "lora", "modules to save", "qlora"],
)
def test_a_run_with_added_tokens_resumes_and_loads(options, job):
    job |= options | TOKENS | {"init_params": base_model("qwen2"), "resume_training": True}
    run("train", **job).ok()
    run("train", **job | {"save_path": "halves", "max_steps": 2}).ok()
    run("train", **job | {"save_path": "halves"}).ok()
    assert same_bits("out/latest", "halves/latest")
    loss = loss_of("out/latest", load_in_4bit=options.get("load_in_4bit", False))
    assert loss == pytest.approx(losses("out", "valid")[-1][1], rel=1e-4)
    run("train", **job | {"added_tokens": "<maybe>", "max_steps": 5}).refused("<maybe>", "init_params")


def test_a_new_token_starts_as_the_mean_of_the_others(job):
    base = base_model("llama")
    run("train", **job | {"lr": 0, "max_steps": 1}, init_params=base, pad_token="<pad>").ok()
    original = weights(base)["model.embed_tokens.weight"]
    np.testing.assert_allclose(weights("out/latest")[TABLE], np.vstack([original, original.mean(0)]), atol=1e-6)
    assert json.loads(Path("out/latest/tokenizer_config.json").read_text())["pad_token"] == "<pad>"


def test_the_ways_to_list_tokens(job):
    job |= {"init_params": base_model("llama")}

    def added(value):
        tokenizer = plan("train", **job, added_tokens=value).tokenizer
        return tokenizer.pieces_of(range(420, tokenizer.size))

    assert added("[A] <b,c> <|im_start|>") == ["[A]", "<b,c>"]
    assert added('["<a b>", "<c>"]') == added("<a b>\n<c>") == ["<a b>", "<c>"]
    run("train", **job, added_tokens="['<a>']").refused("added_tokens", "JSON list")
