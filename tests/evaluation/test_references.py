"""Several references, similarity in meaning, and fitting the weights of ranking_score."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import sacrebleu

from knover.config.score_weights import parse_weights
from knover.evaluation.meaning import measure_similarity
from knover.evaluation.rows import ROWS_FILE, Row, read_rows, write_rows
from knover.evaluation.summary import Summary
from tests.support import evaluation, job_sh, run, write, write_conf

GOOD = [
    ["the red train leaves at nine", "it leaves at nine from here", "at nine , i think"],
    ["i would like some green tea", "some green tea , please", "no , thank you"],
    ["my dog is three years old", "he is three years old now", "three"],
]
BAD = ["bananas are long", "the moon is far"]


@pytest.fixture
def listed(tmp_path):
    records = [
        {
            "context": ["hello", "hi there", f"question {number} ?"],
            "positive_responses": good,
            "adversarial_negative_responses": BAD[:1],
            "random_negative_responses": BAD[1:],
        }
        for number, good in enumerate(GOOD)
    ]
    return write(tmp_path / "listed.jsonl", "".join(json.dumps(record) + "\n" for record in records))


def converted(path, **options):
    run("convert_data", input_file=path, output_file="out.jsonl", output_format="messages", **options).ok()
    with open("out.jsonl") as file:
        return [json.loads(line)["messages"] for line in file]


def test_each_listed_reply_is_a_labelled_row(listed):
    last = [(messages[-1]["content"], messages[-1]["label"]) for messages in converted(listed)]
    assert last == [(text, text not in BAD) for good in GOOD for text in (*good, *BAD)]


def test_field_names_chooses_one_list_of_negatives(listed):
    found = converted(listed, field_names="negative_responses=random_negative_responses")
    assert {messages[-1]["content"] for messages in found} & set(BAD) == {BAD[1]}


@pytest.mark.parametrize("more", [{}, {"train_on_inputs": True}])
def test_a_generator_learns_every_good_reply_and_no_bad_one(listed, training, more):
    assert "listed.jsonl: read 9 rows" in run("train", **training | {"train_file": listed}, **more).ok().out


def test_a_reranker_is_scored_on_all_of_them(listed, trained):
    run("evaluate", init_params=trained["NSPModel"], eval_file=listed, save_path="scored").ok()
    assert evaluation("scored")["rows_measured"]["ranking"] == 15


def test_references_beside_a_reply_are_never_learnt(tmp_path):
    record = {"question": "why ?", "answer": "because", "references": ["A passage that was cited."]}
    [messages] = converted(write(tmp_path / "qa.jsonl", json.dumps(record)))
    assert [message["content"] for message in messages] == ["why ?", "because"]


def test_converting_keeps_the_references_beside_a_reply(tmp_path):
    record = {"question": "why ?", "answer": "because", "references": ["just so"], "negative_responses": ["blue"]}
    converted(write(tmp_path / "qa.jsonl", json.dumps(record)))
    lines = Path("out.jsonl").read_text().splitlines()
    assert [json.loads(line).get("references") for line in lines] == [["just so"], None]


def test_a_split_keeps_a_records_lists_together(tmp_path):
    records = [
        {"context": [f"question {n} ?"], "references": [f"yes {n}", f"sure {n}"], "negative_responses": [f"blue {n}"]}
        for n in range(3)
    ]
    data = write(tmp_path / "all.jsonl", "\n".join(map(json.dumps, records)))
    shares = {"valid_share": 0.33, "test_share": 0.33}
    assert not run("split_data", input_file=data, save_path="parts", output_format="messages", **shares).ok().err
    parts = sorted(Path("parts").glob("*.jsonl"))
    assert sorted(map(json.dumps, converted("\n".join(map(str, parts))))) == sorted(map(json.dumps, converted(data)))
    run("score_replies", eval_file="parts/test.jsonl", replies_file=write(tmp_path / "r.txt", "sure")).ok()
    [row] = read_rows(tmp_path / "output" / ROWS_FILE)
    assert row.references in [record["references"] for record in records]


def test_bad_replies_alone_answer_the_last_message(tmp_path):
    record = {"messages": [{"role": "user", "content": "why ?"}], "negative_responses": ["blue"]}
    question, reply = converted(write(tmp_path / "bad.jsonl", json.dumps(record)))[-1]
    assert (question["content"], reply["role"], reply["content"]) == ("why ?", "assistant", "blue")
    assert reply["label"] is False


def test_a_list_that_is_not_texts_names_its_line(tmp_path):
    data = write(tmp_path / "bad.jsonl", json.dumps({"context": ["hi"], "references": [{"text": 1}]}))
    run("convert_data", input_file=data, output_file="o.jsonl", output_format="messages").refused("line 1", "list of")


@pytest.mark.parametrize("kind", ["records", "table"])
def test_metrics_use_every_reference(listed, tmp_path, kind):
    if kind == "table":
        lines = [f"question {index}\t{good[0]}\t{' [SEP] '.join(good[1:])}\n" for index, good in enumerate(GOOD)]
        listed = write(tmp_path / "listed.tsv", "src\ttgt\treferences\n" + "".join(lines))
    replies = [GOOD[0][1], GOOD[1][2], "my dog is three now"]
    run("score_replies", eval_file=listed, replies_file=write(tmp_path / "r.txt", "\n".join(replies))).ok()
    found, streams = evaluation("output"), list(zip(*GOOD, strict=True))
    assert found["bleu"] == pytest.approx(sacrebleu.corpus_bleu(replies, streams, force=True).score)
    assert found["chrf"] == pytest.approx(sacrebleu.corpus_chrf(replies, streams).score)
    assert found["f1"] == pytest.approx((1 + 1 + 8 / 11) / 3)
    assert "nrefs:3" in found["signatures"]["bleu"]
    person = sacrebleu.corpus_chrf(streams[0], streams[1:]).score
    assert found["baselines"]["references"]["chrf"]["value"] == pytest.approx(person)


def by_topic(texts):
    """An encoder that knows only the number in a text."""
    return np.eye(41, dtype=np.float32)[[int((re.findall(r"\d+", text) or [40])[0]) for text in texts]]


def test_only_a_metric_that_puts_the_person_first_is_trusted():
    rows = [Row(n, ["?"], f"a{n}", dialogue=n, other_references=[f"b{n} what do you think"]) for n in range(40)]
    for row in rows:
        row.response = f"c{row.data_id}" if row.data_id % 2 else "unrelated"
    measure_similarity(rows, by_topic, "topics")
    summary = Summary(rows)
    assert summary.metrics["similarity"].value == 0.5
    assert [found["similarity"].value for found in summary.baselines.values()] == [0, 0, 1]
    assert summary.leads["similarity"].puts_person_first
    assert summary.leads["similarity"].model_over_generic.low > 0
    assert summary.leads["f1"].puts_person_first is False


def test_an_evaluation_embeds_its_replies_and_candidates(listed, trained, tmp_path):
    options = {"init_params": trained["UnifiedTransformer"], "eval_file": listed, "num_samples": 3, "max_dec_len": 6}
    encoder = {"similarity_model": trained["NSPModel"]}
    outcome = run("evaluate", **options, **encoder, generation_metrics=True).ok()
    rows = read_rows(tmp_path / "output" / ROWS_FILE)
    assert [row.references for row in rows] == GOOD
    assert all(row.similarities["response"] == row.candidates[0]["similarity"] for row in rows)
    assert "similarity against decode_score" in outcome.out
    assert "a person is clearly first" in outcome.out

    copies = write(tmp_path / "r.txt", "\n".join(good[2] for good in GOOD))
    run("score_replies", eval_file=listed, replies_file=copies, save_path="copies", **encoder).ok()
    assert evaluation("copies")["similarity"] == pytest.approx(1, abs=1e-4)
    run("evaluate", init_params=options["init_params"], eval_file=listed, **encoder).refused("generation_metrics=true")


def rows_with_candidates(count):
    """A candidate's quality is twice its nsp_score plus its decode_score. Its length is noise."""
    rng, rows = np.random.default_rng(0), []
    for number in range(count):
        row = Row(number, ["?"], "reference", dialogue=number, response="a", similarities={"response": 0})
        for nsp, decode in rng.random((6, 2)):
            scores = {"nsp_score": nsp, "decode_score": -decode, "length": int(rng.integers(20))}
            row.candidates.append({"response": "a", **scores, "similarity": 2 * nsp - decode + number})
        rows.append(row)
    return rows


def test_fit_ranking_finds_the_weights_that_choose_best(tmp_path):
    write_rows(rows_with_candidates(60), tmp_path)
    outcome = job_sh(write_conf(tmp_path / "fit.conf", "fit_ranking", "local", evaluation_path=tmp_path)).ok()
    weights = {"length": 0} | parse_weights(re.search("ranking_score='(.*)'", outcome.out)[1])
    assert weights == pytest.approx({"nsp_score": 1, "decode_score": 0.5, "length": 0}, abs=0.01)
    gains = dict(re.findall(r"^  (nsp_score|the fitted weights) .* \+([\d.]+) \[", outcome.out, re.MULTILINE))
    assert float(gains["the fitted weights"]) > float(gains["nsp_score"]) > 0


def test_fit_ranking_says_what_it_needs(tmp_path):
    run("fit_ranking", evaluation_path=tmp_path).refused("save_path of an evaluation")
    write_rows(rows_with_candidates(3), tmp_path)
    run("fit_ranking", evaluation_path=tmp_path).refused("3 dialogues")
    write_rows([Row(0, ["?"], "a", response="a")], tmp_path)
    run("fit_ranking", evaluation_path=tmp_path).refused("num_samples")
