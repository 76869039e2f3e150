"""Every shipped conf through job.sh, shortened by overrides."""

import json
import re
import shlex

import pytest

from tests.serving.servers import messages, serving
from tests.support import EXAMPLE, ROOT, evaluation, job_sh, output_rows, run_conf, shell, write, write_architecture

PACKAGE = ROOT / "package"
SHORT = {"max_steps": 3, "warmup_steps": 1, "max_dec_len": 4, "num_turn": 1}
QUICKSTART = ("train", "nsp_train", "infer", "self_chat", "interact")
OTHER_DEMOS = (
    "plato_train",
    "evaluate",
    "plato_evaluate",
    "nsp_evaluate",
    "plato_infer",
    "nsp_infer",
    "score",
    "plato_interact",
    "plato_self_chat",
)
LARGE = ("24L_train", "24L_evaluate", "24L_infer", "24L_interact", "self_chat")
DAILYDIALOG = (
    *("tokenizer", "pretrain", "train", "plato_train", "nsp_train", "lora_train", "dpo_train"),
    *("plus_nsp_train", "plus_nsp_evaluate", "plus_evaluate", "dpo_evaluate"),
    *("evaluate", "plato_evaluate", "nsp_evaluate", "lora_evaluate", "rerank_evaluate", "self_chat", "report"),
)
TWO_SENTENCES = "I have just got back from a long week at work. Could you suggest something quick to cook tonight?"


def answers(conf, folder, **overrides):
    with serving(folder, conf=conf, **overrides) as server:
        assert server.post(json={"messages": messages(TWO_SENTENCES), "max_tokens": 2}).status_code == 200
        return server.post("/api/chitchat", json={"context": ["Hi!"]}).json()["error_code"] == 0


def test_no_conf_is_left_out():
    assert {path.stem for path in PACKAGE.glob("demo/*.conf")} == {
        *("quickstart", "tokenizer", "server"),
        *QUICKSTART,
        *OTHER_DEMOS,
    }
    assert {path.stem for path in PACKAGE.glob("dialog_en/*.conf")} == {*LARGE, "24L_server"}
    assert {path.stem for path in PACKAGE.glob("dailydialog/*.conf")} == set(DAILYDIALOG)


@pytest.mark.slow
def test_the_demos(tmp_path):
    out = job_sh(PACKAGE / "demo" / "quickstart.conf", save_path="my demo", **SHORT).ok().out
    assert '"Hi!"' in out
    assert "[Bot]: " in shell(*shlex.split(out.splitlines()[-1]), stdin="Hi!\n").ok().out
    for name in OTHER_DEMOS:
        outcome = run_conf(PACKAGE / "demo" / f"{name}.conf", stdin="Hi!\n", demo_dir="my demo", **SHORT).ok()
        assert "warning" not in outcome.err
    assert answers(PACKAGE / "demo" / "server.conf", tmp_path, demo_dir="my demo")
    demo = tmp_path / "my demo"
    assert {len(output_rows(demo / name)) for name in ("inference", "plato_inference", "nsp_inference", "scores")} == {
        70
    }
    assert "latents_in_use" in evaluation(demo / "plato_evaluation")


@pytest.mark.slow
def test_the_quickstart_speaks_in_the_words_of_its_data(tmp_path):
    job_sh(PACKAGE / "demo" / "quickstart.conf", save_path="demo").ok()
    known = set(re.findall("[a-z]+", (EXAMPLE / "train.tsv").read_text().lower()))
    said = re.findall("[a-z]+", (tmp_path / "demo" / "inference" / "inference_output.txt").read_text().lower())
    assert len(said) > 70
    assert sum(word not in known for word in said) <= 0.02 * len(said)


def test_the_24_layer_confs_in_a_row_on_a_small_model(tmp_path):
    keys = json.loads((PACKAGE / "dialog_en" / "24L.json").read_text()) | {"hidden_size": 16, "num_hidden_layers": 1}
    small = write_architecture(tmp_path / "small.json", **keys)
    outcomes = [
        run_conf(PACKAGE / "dialog_en" / f"{name}.conf", stdin="Hi!\n", config_path=small, max_dec_len=3).ok()
        for name in LARGE
    ]
    assert evaluation("output")["examples_num"] == len(output_rows("output")) == 70
    assert "[Bot]: " in outcomes[3].out
    assert len(json.loads(outcomes[4].out)) == 2
    assert answers(PACKAGE / "dialog_en" / "24L_server.conf", tmp_path, config_path=small, max_dec_len=3)


@pytest.mark.slow
def test_the_dailydialog_recipes_on_a_corpus_in_its_layout(tmp_path):
    oracle = pytest.importorskip("tests.pretrained.oracle")
    dialogues = [
        block.replace("\n", " __eou__ ") + " __eou__\n"
        for block in (EXAMPLE / "dialogues.txt").read_text().split("\n\n")
    ]
    for split, part in (("train", dialogues[:20]), ("validation", dialogues[20:21]), ("test", dialogues[19:22])):
        write(tmp_path / "my corpus" / split / f"dialogues_{split}.txt", "".join(part))
    turns = [line.split(" __eou__ ") for line in dialogues[:22]]
    listed = [
        {
            "context": own[:2],
            "positive_responses": own[2:4],
            "adversarial_negative_responses": own[:1],
            "random_negative_responses": other[2:3],
        }
        for own, other in zip(turns, reversed(turns), strict=True)
    ]
    for name, records in (("dev.json", listed), ("test.json", listed[:3])):
        write(tmp_path / "my corpus" / name, "".join(json.dumps(record) + "\n" for record in records))
    bert = oracle.save_tiny(tmp_path / "bert", "cross-encoder")
    llama = oracle.save_tiny(tmp_path / "llama", "llama", changes={"max_position_embeddings": 512})
    bases = {
        "nsp_train": {"init_params": bert},
        "lora_train": {"init_params": llama},
        "dpo_train": {"init_params": llama},
        "plus_evaluate": {"similarity_model": bert},
    }
    run_conf(PACKAGE / "dailydialog" / "train.conf").refused("corpus=")
    for name in DAILYDIALOG:
        run_conf(
            PACKAGE / "dailydialog" / f"{name}.conf",
            corpus="my corpus",
            **SHORT | {"max_steps": 2},
            **bases.get(name, {}),
        ).ok()
    assert evaluation("output/dailydialog/reranked")["leakage"]["dialogues_without_overlap"] == 2
    assert "Is plato better than generator?" in (tmp_path / "output" / "dailydialog" / "report.html").read_text()
