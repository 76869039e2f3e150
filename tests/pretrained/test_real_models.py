"""SmolLM2, distilgpt2 and MiniLM from the hub, against transformers. They skip where it cannot be reached."""

import json
from pathlib import Path

import numpy as np
import paddle
import pytest

from knover.commands.building import build_task
from knover.data.batch import Sequences
from knover.models.layout import Layout
from tests.pretrained.oracle import (
    as_messages,
    assert_same_logits,
    load,
    need,
    our_replies,
    their_replies,
    torch,
    transformers,
    write_chats,
)
from tests.serving.servers import messages, serving
from tests.support import EXAMPLE, ROOT, job_command, job_sh, losses, output_rows, plan, run, shell, write_rows

pytestmark = pytest.mark.slow

SMOL, GPT2, MINILM = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilbert/distilgpt2",
    "sentence-transformers/all-MiniLM-L6-v2",
)
CONFS = ROOT / "package" / "chat"
ODD_TURNS = [
    "Où est le café ? Déjà vu, señor.",
    "I love it 😀🎉👩‍👧",
    "你好，请问今天天气怎么样？",
    "It costs $1,234.50  in 2024, naïvely.",
]
DIALOGUES = [block.splitlines() for block in (EXAMPLE / "dialogues.txt").read_text().split("\n\n")]
CHATS = [
    [*turns[: 1 + index % 3], ODD_TURNS[index % 4] if index % 5 else turns[4]]
    for index, turns in enumerate(DIALOGUES[:20])
]


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_logits(name, tmp_path):
    assert_same_logits(need(name), write_chats(tmp_path / "rows.tsv", CHATS[1:4]))


@pytest.mark.parametrize("system", [None, "Réponds en français."])
def test_templated_ids(system, tmp_path):
    data = plan(
        "infer", init_params=need(SMOL), infer_file=write_chats(tmp_path / "rows.tsv", CHATS), system_prompt=system
    ).data
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    expected = [
        tokenizer.apply_chat_template(as_messages(turns, system), add_generation_prompt=True)["input_ids"]
        for turns in CHATS
    ]
    assert [example.record.with_reply([]).token_ids for example in data] == expected


def test_the_models_own_tokenizer_file_decides():
    """AutoTokenizer in transformers 5 leaves out the file's digit splitting, which shows after two spaces."""
    as_published = transformers.PreTrainedTokenizerFast.from_pretrained(need(SMOL))
    assert plan("interact", init_params=SMOL).tokenizer.encode("in  2024") == as_published.encode("in  2024")


def test_greedy_replies(tmp_path):
    ours = our_replies(need(SMOL), write_chats(tmp_path / "rows.tsv", CHATS), 20, batch_size=20)
    assert [reply["response_token_ids"] for reply in ours] == their_replies(SMOL, CHATS, 20)
    assert any(reply["response_token_ids"][-1] == 2 for reply in ours)


def test_minilm(tmp_path):
    rows = write_chats(tmp_path / "rows.tsv", CHATS[:4])
    job = plan("train", init_params=need(MINILM), train_file=rows, valid_file=rows)
    ours, theirs = build_task(job).model, load(MINILM, "AutoModel")
    for example in job.data:
        sequences = Sequences.of([example.record])
        with paddle.no_grad(), torch.no_grad():
            hidden = ours.transformer.encode(
                ours.transformer.embeddings(sequences),
                sequences.pos_ids,
                Layout.of(sequences, sequences.lengths),
                np.arange(len(example.record)),
            )
            expected = theirs(
                torch.tensor([example.record.token_ids]), token_type_ids=torch.tensor([example.record.type_ids])
            )
            np.testing.assert_allclose(hidden.numpy(), expected.last_hidden_state[0], atol=1e-3)
            np.testing.assert_allclose(
                ours.nsp_head.pooler(hidden[:1]).tanh().numpy(), expected.pooler_output, atol=1e-3
            )
    run("infer", model="NSPModel", init_params=MINILM, infer_file=rows).refused("lacks nsp_head.classifier")


def test_the_shipped_fine_tune_merged_and_exported_gives_the_same_replies_in_transformers(tmp_path):
    need(SMOL)
    small = {"max_steps": 3, "batch_size": 256, "lr": 3e-3, "log_steps": 1, "system_prompt": ""}
    job_sh(CONFS / "finetune.conf", **small, valid_file=write_rows(tmp_path / "valid.tsv", 2), save_path="tuned").ok()
    assert len(losses("tuned")) == 3
    base = json.loads(Path("tuned/latest/checkpoint.json").read_text())["base"]
    assert (base["name"], len(base["revision"])) == (SMOL, 40)
    assert Path("tuned/latest/model.safetensors").stat().st_size < 12e6
    run("merge_lora", init_params="tuned/latest", save_path="merged").ok()
    run("export_hf", init_params="merged", save_path="exported").ok()
    ours = our_replies("tuned/latest", write_chats(tmp_path / "rows.tsv", CHATS[:4]), 10)
    assert [reply["response_token_ids"] for reply in ours] == their_replies("exported", CHATS[:4], 10)


def test_the_other_shipped_confs_offline_and_without_torch(tmp_path):
    need(SMOL)
    assert {path.stem for path in CONFS.glob("*.conf")} == {
        "finetune",
        "interact",
        "self_chat",
        "infer",
        "server",
        "preferences",
        "evaluate",
        "evaluate_preferences",
        "evaluate_search",
        "retriever",
    }
    question = job_command(CONFS / "interact.conf", topk=1, max_dec_len=12)
    outcome = shell(
        *question, stdin="What is the capital of France?\n", HF_HUB_OFFLINE="1", PYTHONPROFILEIMPORTTIME="1"
    ).ok()
    assert "Paris" in outcome.out
    assert not any(line.endswith((" torch", " transformers")) for line in outcome.err.splitlines())
    assert "warning:" not in outcome.err
    assert len(json.loads(job_sh(CONFS / "self_chat.conf", num_turn=1, max_dec_len=3).ok().out)[1]) == 3
    job_sh(CONFS / "infer.conf", infer_file=write_rows(tmp_path / "rows.tsv", 2), max_dec_len=3, save_path="out").ok()
    assert len(output_rows("out")) == 2


def test_the_shipped_server_with_the_openai_client(tmp_path):
    need(SMOL)
    with serving(tmp_path, conf=CONFS / "server.conf") as server:
        question = messages("What is the capital of France?")
        stream = server.client().chat.completions.create(
            model=SMOL, messages=question, temperature=0, max_tokens=12, stream=True
        )
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in stream)
