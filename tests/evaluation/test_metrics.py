"""Each metric against a worked example or its library."""

import math
import random

import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

from knover.data.words import consensus, words
from knover.evaluation import text_metrics
from knover.evaluation.baselines import baselines, from_other_dialogues
from knover.evaluation.metrics import measure
from knover.evaluation.questions import compare, pair_rows, selection
from knover.evaluation.rows import Row, number_dialogues
from knover.evaluation.statistics import Bootstrap, mean
from tests.support import EXAMPLE

TEXTS = [line.split("\t")[1] for line in (EXAMPLE / "test.tsv").read_text().splitlines()[1:]]


def values(rows):
    return {name: estimate.value for name, estimate in measure(rows).items()}


def replied(pairs, **fields):
    return [
        Row(index, ["Hi."], reference, dialogue=index, response=reply, **fields)
        for index, (reply, reference) in enumerate(pairs)
    ]


def test_words():
    assert words("Don’t  STOP, café_2!") == ["don", "t", "stop", "café", "2"]
    assert words("我爱 Python。") == ["我", "爱", "python"]
    assert words("नमस्ते दुनिया") == ["नमस्ते", "दुनिया"]


def test_a_worked_example():
    rows = replied([("The cat sat.", "the cat ran away"), ("a b c a b c", "c b a"), ("", "yes")])
    rows[0].knowledge, rows[0].is_unfinished = ["A cat", "a dog"], True
    rows[1].is_unfinished = rows[2].is_unfinished = False
    found = values(rows)
    assert found["f1"] == pytest.approx((4 / 7 + 6 / 9 + 0) / 3)
    assert found["rouge_l"] == pytest.approx((4 / 7 + 4 / 9 + 0) / 3)
    assert found["distinct_1"] == pytest.approx(6 / 9)
    assert found["distinct_2"] == pytest.approx(5 / 7)
    assert (found["length"], found["repetition_rate"], found["unfinished_rate"]) == pytest.approx((3, 1 / 3, 1 / 3))
    assert found["knowledge_f1"] == pytest.approx(2 / 7)


def test_bits_per_byte_divides_sums():
    rows = [
        Row(0, [], "ab", nats=math.log(8), tokens=2, bytes=2),
        Row(1, [], "你", nats=math.log(4), tokens=3, bytes=3),
    ]
    assert values(rows) == pytest.approx({"bits_per_byte": 1.0, "ppl": 2.0})


@pytest.mark.parametrize(
    ("replies", "references", "tokenize"),
    [
        ([text[5:] for text in TEXTS], TEXTS, "13a"),
        (["我很喜欢这部电影。", "你去过北京吗？"], ["我也喜欢这部电影！", "你去过上海吗？"], "zh"),
    ],
)
def test_bleu_and_chrf_are_sacrebleus(replies, references, tokenize):
    found = values(replied(zip(replies, references, strict=True)))
    assert 0 < found["bleu"] == pytest.approx(sacrebleu.corpus_bleu(replies, [references], tokenize=tokenize).score)
    assert found["chrf"] == pytest.approx(sacrebleu.corpus_chrf(replies, [references]).score)
    assert (
        f"nrefs:1|case:mixed|eff:no|tok:{tokenize}" in text_metrics.signatures([[text] for text in references])["bleu"]
    )


@given(*[st.lists(st.sampled_from("abcd"), max_size=80)] * 2)
def test_rouge_l_and_f1_are_googles(reply, reference):
    scorer = pytest.importorskip("rouge_score.rouge_scorer").RougeScorer(["rouge1", "rougeL"])
    expected = scorer.score(" ".join(reference), " ".join(reply))
    assert text_metrics.rouge_l(reply, reference) == pytest.approx(expected["rougeL"].fmeasure)
    assert text_metrics.f1(" ".join(reply), " ".join(reference)) == pytest.approx(expected["rouge1"].fmeasure)


def ranked(*scores):
    return [Row(i, [], "", dialogue=i, pair_score=own[0], distractor_scores=own[1:]) for i, own in enumerate(scores)]


def test_ranking_metrics():
    found = values(ranked([0.9] + [0.1] * 9, [0.4, 0.6, 0.7] + [0.1] * 7))
    assert found == pytest.approx({"accuracy": 0.5, "auc": 0.75, "r10_at_1": 0.5, "mrr": (1 + 1 / 3) / 2})
    constant = values(ranked([0.5] * 10, [0.5] * 10))
    assert constant == pytest.approx({"accuracy": 0.5, "auc": 0.5, "r10_at_1": 0, "mrr": 0.1})


def test_auc_is_scikit_learns():
    metrics = pytest.importorskip("sklearn.metrics")
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=200)
    scores = np.round(rng.random(200) * 0.7 + 0.3 * labels, 1)
    rows = [Row(i, [], "", label=labels[i], dialogue=i // 3, pair_score=scores[i]) for i in range(200)]
    assert values(rows)["auc"] == pytest.approx(metrics.roc_auc_score(labels, scores))


def test_an_interval_is_that_of_the_dialogues_however_many_rows_they_have():
    sample = np.random.default_rng(0).normal(size=400)
    alone = Bootstrap(range(400)).estimate(mean(sample))
    assert alone.high - alone.low == pytest.approx(2 * 1.96 * sample.std() / 20, rel=0.1)
    repeated = Bootstrap(np.repeat(range(400), 9)).estimate(mean(np.repeat(sample, 9)))
    assert (repeated.low, repeated.high) == pytest.approx((alone.low, alone.high))


def test_every_interval_holds_its_figure():
    for name, estimate in measure(replied(zip(TEXTS[1:], TEXTS, strict=False))).items():
        assert estimate.low <= estimate.value <= estimate.high, name


def test_pairing_finds_a_small_steady_gain_that_separate_intervals_hide():
    nats = np.random.default_rng(0).uniform(10, 90, 50)
    first, second = (
        [Row(i, ["q"], f"a{i}", dialogue=i, nats=nats[i] * factor, tokens=tokens, bytes=30) for i in range(50)]
        for factor, tokens in ((1, 9), (0.99, 7))
    )
    assert measure(second)["bits_per_byte"].high > measure(first)["bits_per_byte"].value
    found = compare(pair_rows(first, second[::-1]))
    assert found["bits_per_byte"].difference.high < 0
    assert "ppl" not in found
    assert not compare(pair_rows(first, first))["ppl"].difference.excludes_zero


def test_consensus():
    assert consensus(["a b", "a b", "a c", "d"]) == pytest.approx([1.5 / 3, 1.5 / 3, 1 / 3, 0])
    assert consensus(["alone"]) == [0]


def test_each_way_of_choosing():
    candidates = [
        {"response": "w", "decode_score": -1, "nsp_score": 0.1},
        {"response": "a x y z", "decode_score": -2, "nsp_score": 0.9},
        {"response": "a b x y", "decode_score": -3, "nsp_score": 0.2},
        {"response": "a b", "decode_score": 0, "nsp_score": 1.0, "demoted": "unfinished"},
    ]
    found = selection([Row(0, [], "a b", candidates=candidates)])
    chosen = {way: changes["f1"].after for way, changes in found.items() if way != "random"}
    assert chosen == pytest.approx({"decode_score": 0, "nsp_score": 1 / 3, "consensus_score": 2 / 3, "oracle": 1})


@pytest.mark.parametrize("kept", [1, 2, 99])
@pytest.mark.parametrize("shuffled", [False, True])
def test_rows_find_their_dialogues(kept, shuffled):
    kept = 99 if shuffled else kept
    chats = [["Hi.", *(f"{chat} {turn}" for turn in range(5))] for chat in range(4)]
    rows = [Row(0, turns[:end][-kept:], turns[end]) for turns in chats for end in range(1, 6)]
    if shuffled:
        random.Random(0).shuffle(rows)
    number_dialogues(rows, range(len(rows)))
    assert len({(row.dialogue, row.reference[0]) for row in rows}) == len({row.dialogue for row in rows}) == 4
    partners = from_other_dialogues(rows, 0)
    assert sorted(partners) == list(range(20))
    assert all(rows[partner].dialogue != row.dialogue for row, partner in zip(rows, partners, strict=True))


def test_an_accent_is_the_same_however_it_is_encoded():
    found = values(replied([("Meet me at the cafe\u0301.", "Meet me at the caf\u00e9.")]))
    assert (found["bleu"], found["chrf"], found["f1"]) == pytest.approx((100, 100, 1))


@pytest.mark.parametrize(
    ("text", "tokenizer"), [("我不知道这个电影", "zh"), ("どうもありがとうございます", "char"), ("ขอบคุณมากครับ", "char")]
)
def test_scripts_without_spaces_are_scored_by_characters(text, tokenizer):
    rows = replied([(text, text)] * 2)
    assert values(rows)["bleu"] == pytest.approx(100)
    assert f"tok:{tokenizer}|" in text_metrics.signatures([[text]])["bleu"]
    assert baselines(rows)["generic_reply"]["f1"].value > 0.2
