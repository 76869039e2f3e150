"""Diamante against the plain NumPy network, and the scores that may pick a reply."""

import json
from pathlib import Path

import numpy as np
import pytest

import knover
from knover.config.score_weights import format_weights, parse_weights
from tests.models.plain_numpy import PlainNetwork
from tests.support import TINY, TOKENIZER, evaluation, metrics, output_rows, plan, run, write, write_architecture
from tests.tasks.test_preferences import BAD, GOOD, QUESTIONS, STEPS, pairs

REPLIES = ((GOOD, 1), (BAD, 0), ("The train leaves at six.", 0))


def sigmoid(value):
    return 1 / (1 + np.exp(-value))


def plain_score(network, record):
    return network.dense(network.encode(record, len(record), record.reply_start)[-1], "similarity_fc", 1)[0]


@pytest.fixture
def in_knovers_format(tmp_path):
    """The plain network, the options that load its weights, a file of five triples, and that file's records."""
    lines = [f"{question}\t{reply}\t{label}\n" for question in QUESTIONS[:5] for reply, label in REPLIES]
    rows = write(tmp_path / "triples.tsv", "src\ttgt\tlabel\n" + "".join(lines))
    options = {"model": "Diamante", "task": "DialogGeneration", **TOKENIZER}
    options["config_path"] = write_architecture(tmp_path / "tiny.json")
    records = [example.record for example in plan("evaluate", **options, eval_file=rows).data]
    network = PlainNetwork(TINY)
    network.reply_loss(records[0])
    plain_score(network, records[0])
    return network, options | {"init_params": network.save(tmp_path / "knover")}, rows, records


@pytest.mark.parametrize("batching", [{"in_tokens": False, "batch_size": 7}, {"in_tokens": True, "batch_size": 200}])
def test_the_losses_of_triples(in_knovers_format, batching):
    network, options, rows, records = in_knovers_format
    human, bot, random = np.reshape([plain_score(network, record) for record in records], (-1, 3)).T
    margins = np.stack([human - bot, human - random, bot - random])
    chosen = records[::3]
    expected = {
        "lm_loss": sum(network.reply_loss(item)[0] for item in chosen) / sum(len(item.reply_ids) for item in chosen),
        "ranking_loss": -np.log(sigmoid(margins) + 1e-4).mean(),
        "acc": (margins > 0).mean(),
        "score_gap": sigmoid(margins).mean(),
        "pair_accuracy": (margins[0] > 0).mean(),
        **dict(zip(("human_bot_gap", "human_random_gap", "bot_random_gap"), sigmoid(margins).mean(1), strict=True)),
    }
    expected["loss"] = expected["lm_loss"] + expected["ranking_loss"]
    run("evaluate", **options, eval_file=rows, **batching).ok()
    assert {name: evaluation("output")[name] for name in expected} == pytest.approx(expected, abs=1e-4)


def test_given_replies_and_candidates_get_the_same_score(in_knovers_format):
    network, options, rows, records = in_knovers_format
    run("infer", **options, infer_file=rows, do_generation=False, output_name="ranking_score").ok()
    expected = [sigmoid(plain_score(network, record)) for record in records]
    assert np.array(output_rows("output"), float).ravel() == pytest.approx(expected, abs=1e-5)

    decoding = {"ranking_score": "ranking_score", "decoding_strategy": "beam_search", "beam_size": 3, "max_dec_len": 3}
    run("infer", **options, infer_file=rows, **decoding, output_name="candidates", save_path="written").ok()
    eos_id = records[0].token_ids[-1]
    for record, (cell,) in zip(records, output_rows("written"), strict=True):
        for candidate in json.loads(cell):
            ids = [token for token in candidate["response_token_ids"] if token != eos_id]
            score = sigmoid(plain_score(network, record.with_reply([*ids, eos_id])))
            assert candidate["score"] + 1000 * ("demoted" in candidate) == pytest.approx(score, abs=1e-4)


def test_it_learns_from_pairs_starting_from_a_generator(trained):
    start = {"model": "Diamante", "init_params": trained["UnifiedTransformer"]}
    run(
        "train",
        **start,
        train_file=pairs(),
        valid_file=pairs(),
        **STEPS | {"max_steps": 40, "batch_size": 12, "lr": 0.01},
    ).ok()
    assert metrics("out", "valid")[-1]["human_bot_gap"] > 0.6
    best = knover.load("out/latest", ranking_score="ranking_score").candidates("Tea?", num_samples=3, max_dec_len=9)[0]
    assert 0 < best.ranking_score < 1
    plain = {"init_params": trained["UnifiedTransformer"], "infer_file": pairs()}
    run("infer", **plain, ranking_score="ranking_score").refused("Diamante's own score")


def test_a_weighted_sum_of_scores_picks_the_reply(trained):
    mix = "nsp_score + 0.25*decode_score - .01*length"
    bot = knover.load(trained["UnifiedTransformer"], nsp_init_params=trained["NSPModel"], ranking_score=mix)
    candidates = bot.candidates("Tea?", num_samples=6)
    for item in candidates:
        expected = item.nsp_score + 0.25 * item.decode_score - 0.01 * len(item.token_ids)
        assert item.score == pytest.approx(expected - 1000 * bool(item.demoted))
    assert bot.reply("Tea?", num_samples=6) == candidates[0].text
    assert parse_weights(format_weights(parse_weights(mix))) == parse_weights(mix)


@pytest.mark.parametrize("wrong", ["nsp_scor", "0.3 decode_score", "decode_score*2", "decode_score+", "2"])
def test_a_wrong_sum_is_refused(wrong, trained):
    options = {"init_params": trained["UnifiedTransformer"], "infer_file": pairs()}
    run("infer", **options, ranking_score=wrong).refused("ranking_score", "expected")


def test_with_knowledge_a_reply_may_repeat_the_context(trained):
    options = {"init_params": trained["UnifiedTransformer"], "infer_file": write(Path("a.tsv"), "src\nHi\n")}
    assert plan("infer", **options).options.ranking.filter_cross_repetition
    assert not plan("infer", **options, max_knowledge_len=9).options.ranking.filter_cross_repetition
    chosen = {"max_knowledge_len": 9, "filter_cross_repetition": True}
    assert plan("infer", **options, **chosen).options.ranking.filter_cross_repetition
