"""documents= in every job, on tiny models."""

import json

import numpy as np
import pytest

from knover.commands.building import build_task
from knover.commands.signature import signature_of
from knover.retrieval.encoder import load_encoder
from tests.support import (
    EXAMPLE,
    ROOT,
    TOKENIZER,
    evaluation,
    job_sh,
    losses,
    output_rows,
    plan,
    run,
    run_conf,
    write,
    write_architecture,
    write_conf,
)

FAQ = {"documents": EXAMPLE / "faq.csv", "embedding_model": "none"}
SHORT = {"max_dec_len": 3, "max_knowledge_len": 100, "max_src_len": 100, "max_tgt_len": 64}
ROWS = (
    "src\ttgt\tdocument_ids\n"
    "I have a Brisk Blender. [SEP] Good. [SEP] What is the price?\tIt costs 89 euros.\tbrisk-price\n"
    "Who wrote Hamlet?\tI do not know.\tpayment\n"
    "Can I return an order?\tYes.\t\n"
)
BRISK_PRICE = {"text": "What is the price?\nIt costs 89 euros.", "title": "Brisk Blender", "id": "brisk-price"}


@pytest.fixture
def job(trained):
    return {"init_params": trained["UnifiedTransformer"], **FAQ, **SHORT}


def examples(job_name, **options):
    planned = plan(job_name, **options)
    task = build_task(planned)
    return list(planned.data), task.tokenizer


@pytest.mark.parametrize("max_knowledge_len", [100, 0])
def test_the_model_is_given_exactly_the_sources(tmp_path, job, max_knowledge_len):
    job |= {"max_knowledge_len": max_knowledge_len, "infer_file": write(tmp_path / "rows.tsv", ROWS)}
    (first, second, _), tokenizer = examples("infer", **job)
    sources = first.dialogue.sources
    assert sources[0] == BRISK_PRICE | {"file": "faq.csv", "score": sources[0]["score"]}
    for source in sources:
        passage = tokenizer.decode(tokenizer.encode(f"{source['title']}: {source['text']}"))
        assert passage in tokenizer.decode(first.record.token_ids)
    assert second.dialogue.sources == ()
    assert second.record == examples("infer", **job | {"documents": ""})[0][1].record


def test_passages_keep_to_the_budget(tmp_path, job):
    rows = write(tmp_path / "rows.tsv", "src\tknowledge\nHow long is the power cord?\tI am a bot.\n")
    texts = {}
    for budget in (130, 70, 32, 12):
        ((example,), _) = examples("infer", **job | {"infer_file": rows, "max_knowledge_len": budget})
        assert example.dialogue.knowledge[0].content == "I am a bot."
        assert example.record.type_ids.count(2) <= budget
        texts[budget] = [source["text"] for source in example.dialogue.sources]
    assert len(texts[130]) > len(texts[70]) >= 1 and texts[12] == []
    assert texts[130][0].startswith(texts[32][0]) and texts[32] != texts[130][:1]


def test_inference_with_both_searches_and_a_reranker(tmp_path, job, trained):
    job |= {"embedding_model": trained["Plato"], "passage_reranker": trained["NSPModel"], "reranked_passages": 3}
    run("infer", **job, infer_file=write(tmp_path / "rows.tsv", ROWS), output_name="response,sources").ok()
    sources = json.loads(output_rows("output")[0][1])
    assert sources[0]["title"] == "Brisk Blender"
    assert [source["score"] for source in sources] == sorted((source["score"] for source in sources), reverse=True)


def test_evaluation(tmp_path, job):
    run("evaluate", **job, eval_file=write(tmp_path / "rows.tsv", ROWS), generation_metrics=True).ok()
    figures = evaluation("output")
    assert figures["rows_measured"]["retrieval"] == 2
    assert (figures["recall_at_1"], figures["recall_at_5"], figures["source_recall"]) == (0.5, 0.5, 0.5)
    assert figures["retrieval_mrr"] == pytest.approx((1 + 1 / 18) / 2)  # with no word in common, the file's order
    assert {"recall_at_1", "retrieval_mrr", "knowledge_f1"} <= set(figures["intervals"])
    run("evaluate", **job, eval_file=write(tmp_path / "rows.tsv", ROWS.replace("payment", "paymnet"))).refused(
        "line 3", "Did you mean payment?"
    )


def test_a_conversations_ids_are_for_its_last_question(job):
    run("evaluate", **job, eval_file=EXAMPLE / "faq_test.jsonl").ok()
    assert evaluation("output")["rows_measured"] == {"likelihood": 36, "retrieval": 18}


def test_training_always_shows_the_passage_that_a_row_names(tmp_path, job):
    del job["max_dec_len"]
    rows = write(tmp_path / "rows.tsv", ROWS)
    job |= {"train_file": rows, "valid_file": rows, "max_steps": 2}
    learnt, _ = examples("train", **job)
    assert [example.dialogue.sources[0]["id"] for example in learnt] == ["brisk-price", "payment", "returns"]
    run("train", **job, save_path="with").ok()
    run("train", **job | {"documents": ""}, save_path="without").ok()
    assert losses("with", "valid") != losses("without", "valid")


def test_the_terminal_shows_sources_and_saves_them(job):
    lines = "What is the price of the Brisk Blender?\n/sources\n/save\n/next\nWho wrote Hamlet?\n/sources\n"
    out = run("interact", **job, persona="I am a bot.", stdin=lines).ok().out
    assert out.count("  [1] Brisk Blender (brisk-price, score ") == 2
    assert "      It costs 89 euros." in out and "No passage fitted" in out
    with open("chats.jsonl") as file:
        system, _, reply = json.load(file)["messages"]
    assert system["content"] == "I am a bot." and reply["sources"][0]["id"] == "brisk-price"
    assert reply["knowledge"][0] == "Brisk Blender: What is the price?\nIt costs 89 euros."


def test_in_self_chat_only_the_assistant_has_the_documents(tmp_path, job):
    openings = write(tmp_path / "openings.txt", "Can I return an order?\n")
    run("self_chat", **job, in_file=openings, num_turn=2, out_file="out.jsonl").ok()
    messages = json.loads((tmp_path / "out.jsonl").read_text())["messages"]
    assert ["sources" in message for message in messages] == [False, True, False, True, False]
    assert messages[1]["sources"][0]["id"] == "returns"
    assert "sources" not in run("evaluate", **job, eval_file="out.jsonl").ok().err


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"documents": "nowhere"}, "documents: nowhere does not exist"),
        ({"documents": ROOT / "docs" / "images"}, "chat.png"),
        ({"embedding_model": "nowhere"}, "embedding_model: nowhere"),
        ({"passage_reranker": "nowhere"}, "passage_reranker: nowhere"),
        ({"document_fields": "txet=a"}, "Did you mean text?"),
        ({"document_encoding": "utf9"}, "document_encoding"),
    ],
)
def test_a_dry_run_finds_wrong_options(job, changes, words):
    run("interact", **job | changes, dry_run=True).refused(words)


def test_a_retriever_learns_what_words_alone_cannot_find(tmp_path):
    architecture = write_architecture(tmp_path / "a.json", hidden_size=32, hidden_dropout_prob=0)
    rows, documents = EXAMPLE / "faq_train.jsonl", FAQ["documents"]
    new = {"model": "SentenceEncoder", **TOKENIZER, "config_path": architecture, "documents": documents}
    run("evaluate", **new, eval_file=rows, save_path="before").ok()
    run("train", **new, train_file=rows, valid_file=rows, max_steps=60, lr=0.005, save_path="run").ok()
    run("evaluate", init_params="run/latest", documents=documents, eval_file=rows, save_path="after").ok()
    assert evaluation("before")["recall_at_1"] < 0.6 and evaluation("after")["recall_at_1"] > 0.9

    texts = write(tmp_path / "texts.tsv", "src\nWill it wake the baby?\n")
    run("infer", init_params="run/latest", infer_file=texts).ok()
    expected = load_encoder("run/latest").embed(["Will it wake the baby?"])[0]
    np.testing.assert_allclose(json.loads(output_rows("output")[0][0]), expected, atol=1e-6)
    run("infer", init_params="run/latest", infer_file=texts, documents=documents).ok()
    assert json.loads(output_rows("output")[0][0])[0]["id"].endswith("-noise")


def test_training_embeds_its_questions_while_it_learns(tmp_path, job, trained):
    """A thread reads the rows ahead, and runs the encoder beside the training steps."""
    del job["max_dec_len"]
    rows = EXAMPLE / "faq_train.jsonl"
    job |= {"train_file": rows, "valid_file": rows, "embedding_model": trained["Plato"], "max_steps": 3}
    for name in ("first", "second"):
        run("train", **job, batch_size=4, validation_steps=1, save_path=name).ok()
    assert losses("first", "valid") == losses("second", "valid")


def test_inference_starts_again_if_the_documents_have_changed(tmp_path, job):
    def signature(text):
        options = job | {"documents": write(tmp_path / "a.md", text), "infer_file": write(tmp_path / "rows.tsv", ROWS)}
        return signature_of(plan("infer", **options), [])

    assert signature("One.") == signature("One.") != signature("Other.")


@pytest.mark.slow
def test_two_ranks_find_what_one_finds(tmp_path, job, trained):
    job |= {"embedding_model": trained["Plato"], "infer_file": write(tmp_path / "rows.tsv", ROWS)}
    conf = write_conf(tmp_path / "infer.conf", "infer", **job, output_name="response,sources")
    out = job_sh(conf, nproc_per_node=2, save_path="two", documents=write(tmp_path / "a.md", "# Price\n89 euros.")).ok()
    assert (out.out + out.err).count("Embedding 1 new passage") == 1
    run_conf(conf, save_path="one", documents="a.md").ok()
    assert output_rows("one") == output_rows("two")
