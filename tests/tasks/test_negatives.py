"""A reranker's wrong replies, and its loss over groups."""

from pathlib import Path

import numpy as np
import pytest

import knover
from knover.commands.building import build_task
from tests.support import evaluation, plan, run, same_bits, write, write_rows
from tests.tasks.test_preferences import BAD, GOOD, pairs


def table(rows, header="src\ttgt"):
    return write(Path("rows.tsv"), "\n".join([header, *("\t".join(map(str, row)) for row in rows)]))


def negatives(training, rows, **options):
    """Each right reply's text, and the texts of its wrong ones."""
    found = plan(
        "train",
        **training | {"model": "NSPModel", "train_file": rows, "group_loss": True} | options | {"save_path": "unused"},
    )
    task = build_task(found)

    def text(record):
        return task.tokenizer.decode(record.reply_ids[:-1])

    groups = (group for batch in task.stream(found.data, shuffled=False) for group in batch)
    return {text(group.record): [text(record) for record in group.rejected] for group in groups}


def test_similar_negatives_share_a_rare_word_with_the_context(training):
    words = ("tea", "train", "work", "home", "good", "time")
    rows = [(f"the {word}", f"{start} {word}") for word in words for start in ("my", "your")]
    rows = [(f"{context}{'!' * (index % 2)}", reply) for index, (context, reply) in enumerate(rows)]
    found = negatives(training, table(rows), negative_kinds="similar")
    assert found == {f"{a} {word}": [f"{b} {word}"] for word in words for a, b in (("my", "your"), ("your", "my"))}


def test_dialogue_negatives_are_the_other_turns_of_the_same_dialogue(training):
    rows = [("a", "b"), ("a [SEP] b", "c"), ("a [SEP] b [SEP] c", "d"), ("k", "l"), ("k [SEP] l", "m")]
    found = negatives(training, table(rows), negative_kinds="dialogue", num_negatives=2)
    assert sorted(found["l"]) == ["k", "m"]
    for reply in "bcd":
        assert len(set(found[reply])) == 2
        assert set(found[reply]) <= set("abcd") - {reply}


def test_a_right_reply_is_never_a_negative_of_its_context_and_given_ones_are_used(training):
    rows = [("a", "yes", 1), ("a", "sure", 1), ("a", "no", 0), ("b", "tea", 1), ("c", "lost", 0)]
    options = {"num_negatives": 3, "mix_negative_sample": True}
    found = negatives(training, table(rows, "src\ttgt\tlabel"), **options)
    assert found["yes"] == found["sure"] == ["no", "tea"]
    assert sorted(found["tea"]) == ["sure", "yes"]
    err = run("train", **training | {"model": "NSPModel", "train_file": "rows.tsv", "group_loss": True}).ok().err
    assert "does not use 1 row labelled 0" in err
    assert negatives(training, pairs())[GOOD][0] == BAD


def test_the_group_loss_is_a_softmax_over_the_scores(trained):
    rows = [("a", "yes", 1), ("a", "no", 0), ("a", "never", 0), ("b", "tea", 1), ("b", "train", 0)]
    options = {"init_params": trained["NSPModel"], "group_loss": True, "num_negatives": 2, "ranking_metrics": False}
    run("evaluate", **options, use_mlm=False, eval_file=table(rows, "src\ttgt\tlabel")).ok()
    reranker = knover.load(trained["NSPModel"])
    scores = np.array([reranker.score(context, reply) for context, reply, _ in rows])
    groups = np.split(scores / (1 - scores), [3])
    assert evaluation("output")["group_loss"] == pytest.approx(
        np.mean([-np.log(odds[0] / odds.sum()) for odds in groups]), abs=1e-5
    )
    assert evaluation("output")["group_acc"] == np.mean([odds.argmax() == 0 for odds in groups])


def test_a_run_with_hard_negatives_resumes_exactly(training, tmp_path):
    options = training | {"model": "NSPModel", "train_file": write_rows(tmp_path / "t.tsv", 30), "max_steps": 4}
    options |= {"negative_kinds": "random, similar,dialogue", "num_negatives": 3, "group_loss": True}
    run("train", **options | {"save_path": "whole"}, eval_metric="group_acc").ok()
    run("train", **options | {"max_steps": 2}, eval_metric="group_acc").ok()
    run("train", **options, resume_training=True, eval_metric="group_acc").ok()
    assert same_bits("whole/latest", "out/latest")
    run("train", **options | {"negative_kinds": "random,hard"}).refused("negative_kinds", "'hard'")
