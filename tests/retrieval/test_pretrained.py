"""documents= with chat models, real encoders and a real cross-encoder."""

import json

import pytest

from knover.commands.building import build_task
from knover.config.document_options import ENGLISH_ENCODER, MULTILINGUAL_ENCODER
from tests.pretrained.oracle import need, save_tiny
from tests.support import EXAMPLE, ROOT, evaluation, job_sh, output_rows, plan, run, run_conf, write

CONFS = ROOT / "package" / "chat"


def test_a_chat_model_learns_each_reply_once_beside_its_own_passages(tmp_path):
    turns = ["Can I return an order?", "Within a month.", "Which payment methods are there?", "Cards."]
    messages = [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns)]
    rows = write(tmp_path / "chat.jsonl", json.dumps({"messages": messages}))
    model = save_tiny(tmp_path / "model", "llama")
    job = {"init_params": model, "documents": EXAMPLE / "faq.csv", "embedding_model": "none", "system_prompt": "Help."}
    job |= {"train_file": rows, "valid_file": rows, "max_steps": 1, "max_knowledge_len": 80, "max_tgt_len": 20}
    planned = plan("train", **job)
    task = build_task(planned)
    examples = list(planned.data)
    first, second = (task.tokenizer.spell(example.record.token_ids) for example in examples)
    assert first.startswith("<|im_start|>system\nHelp.\n\nCan I return an order?\nYes, send it back within 30 days")
    assert "bank transfer" in second and "30 days" not in second
    learnt = task.tokenizer.spell(task.make_batch(examples, for_training=True).label_ids)
    assert learnt == "Within a month.<|im_end|>Cards.<|im_end|>"
    run("train", **job, train_on_inputs=True).refused("Unset train_on_inputs")


@pytest.mark.slow
def test_the_shipped_confs_fine_tune_and_measure_the_search():
    need(ENGLISH_ENCODER)
    run_conf(CONFS / "evaluate_search.conf", save_path="before").ok()
    run_conf(CONFS / "retriever.conf").ok()
    run_conf(CONFS / "evaluate_search.conf", init_params="output/chat/retriever/best", save_path="after").ok()
    assert evaluation("before")["recall_at_1"] > 0.8
    assert evaluation("after")["retrieval_loss"] < evaluation("before")["retrieval_loss"]


@pytest.mark.slow
def test_a_real_cross_encoder():
    reranker = need("cross-encoder/ms-marco-MiniLM-L6-v2")
    run_conf(CONFS / "evaluate_search.conf", embedding_model="none", save_path="words").ok()
    run_conf(
        CONFS / "evaluate_search.conf", embedding_model="none", passage_reranker=reranker, reranked_passages=5
    ).ok()
    assert evaluation("output/chat/search")["recall_at_1"] > evaluation("words")["recall_at_1"]


@pytest.mark.slow
def test_chinese_documents_get_the_multilingual_encoder(tmp_path, trained):
    need(MULTILINGUAL_ENCODER)
    text = "# 清风水壶\n## 保修\n两年内免费维修。\n## 价格\n售价一百九十九元。\n"
    text += "# 旋风搅拌机\n## 保修\n电机五年内免费维修。\n## 价格\n售价四百元。\n"
    rows = "src\n我想买旋风搅拌机 [SEP] 好的。 [SEP] 它要多少钱？\n我想买清风水壶 [SEP] 好的。 [SEP] 坏了能修吗？\n"
    rows += "明天会下雨吗？\n"
    job = {"documents": write(tmp_path / "手册.md", text), "infer_file": write(tmp_path / "rows.tsv", rows)}
    job |= {"init_params": trained["UnifiedTransformer"], "max_dec_len": 2, "output_name": "sources"}
    assert MULTILINGUAL_ENCODER in run("infer", **job).ok().out
    titles = [[source["title"] for source in json.loads(cell)][:1] for (cell,) in output_rows("output")]
    assert titles == [["旋风搅拌机 > 价格"], ["清风水壶 > 保修"], []]


@pytest.mark.slow
def test_the_chat_conf_answers_from_the_docs():
    need(ENGLISH_ENCODER), need("HuggingFaceTB/SmolLM2-135M-Instruct")
    question = "Which Python versions does knover need?\n"
    out = job_sh(CONFS / "interact.conf", stdin=question, documents="docs", topk=1, max_dec_len=24).ok().out
    reply, _, sources = out.partition("[Bot]: ")[2].partition("  [1] ")
    assert "3.10" in reply and "install.md#" in sources
