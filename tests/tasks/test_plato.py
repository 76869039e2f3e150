"""Plato's latent values: clusters, the latent at the reply's start, and asking for one value."""

import json
import math

import numpy as np
import pytest

import knover
from knover.checkpoint.added_tokens import GrownCheckpoint
from knover.checkpoint.opening import open_checkpoint
from knover.common.errors import UserError
from knover.tasks.generation.clustering import balanced_k_means
from knover.tasks.generation.latent_use import collapse_warnings, latents_in_use
from knover.tasks.totals import Totals
from tests.support import (
    NO_DROPOUT,
    TOKENIZER,
    evaluation,
    losses,
    metrics,
    run,
    same_bits,
    weights,
    write,
    write_architecture,
)

REPLIES = ["yes please", "no thanks", "what time", "maybe later"]
QUESTIONS = ["tea ?", "some cake ?", "shall we go out ?"]


def options_in(folder):
    """Every question has all four replies, so only the latent value can tell which one comes."""
    rows = [f"{question}\t{reply}\n" for question in QUESTIONS for reply in REPLIES]
    data = write(folder / "rows.tsv", "src\ttgt\n" + "".join(rows))
    return {
        "model": "Plato",
        **TOKENIZER,
        "config_path": write_architecture(folder / "tiny.json", **NO_DROPOUT),
        "latent_type_size": 4,
        "latent_assignment": "clusters",
        "train_file": data,
        "valid_file": data,
        "in_tokens": False,
        "batch_size": 12,
        "lr": 0.01,
        "lr_scheduler": "constant",
        "max_steps": 4,
        "log_steps": 1,
        "save_path": folder / "out",
    }


@pytest.fixture(scope="module", params=["context", "reply"])
def learnt(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plato")
    outcome = run("train", **options_in(folder) | {"max_steps": 120}, latent_position=request.param).ok()
    assert "Clustered 12 training replies into 4 latent values, each with 25% to 25% of them." in outcome.out
    assert "collapsed" not in outcome.out + outcome.err
    return folder


def test_each_latent_value_learns_its_own_reply(learnt, backend):
    bot = knover.load(learnt / "out" / "latest", topk=1, backend=backend)
    by_value = {item.latent_id: item.text for item in bot.candidates("tea ?")}
    assert sorted(by_value.values()) == sorted(REPLIES)
    assert {value: bot.reply("some cake ?", latent_id=value) for value in range(4)} == by_value
    assert [item.latent_id for item in bot.candidates("tea ?", latent_id=2)] == [2]
    assert metrics(learnt / "out")[-1]["latents_in_use"] == pytest.approx(4)
    assert bot.score("tea ?", "no thanks") == pytest.approx(-math.log(4), abs=0.2)
    with pytest.raises(UserError, match="latent values are 0 to 3"):
        bot.reply("tea ?", latent_id=4)


def test_evaluation_counts_the_different_replies_and_shows_typical_ones(learnt):
    given = {"init_params": learnt / "out" / "latest", "eval_file": learnt / "rows.tsv", "save_path": "scored"}
    outcome = run("evaluate", **given, generation_metrics=True, topk=1).ok()
    found = evaluation("scored")
    assert found["different_replies"] == 4
    assert sorted(value["typical_replies"][0] for value in found["latent_values"]) == sorted(REPLIES)
    assert "What does each latent value say?" in outcome.out
    assert "does not compare between latent values" in outcome.err
    assert "does not compare" not in run("evaluate", **given, generation_metrics=True, latent_id=1).ok().err
    run("evaluate", **given, generation_metrics=True, latent_id=9).refused("0 to 3")
    run("evaluate", **given, latent_assignment="recognition").refused("was trained with latent_assignment=clusters")


@pytest.mark.parametrize("attention", ["bidirectional", "causal"])
def test_a_context_is_encoded_once_and_gives_the_replies_of_separate_passes(tmp_path, backend, attention, monkeypatch):
    from knover.decoding.prompts import PromptEncoder

    run("train", **options_in(tmp_path), latent_position="reply", context_attention=attention).ok()
    bot = knover.load(tmp_path / "out" / "latest", backend=backend, num_samples=2, max_dec_len=6)
    model_backend, fed = bot._task.backend, []
    forward = model_backend.next_token_logits

    def counting(inputs, cache):
        fed.append(len(inputs.tokens.token_ids))
        return forward(inputs, cache)

    monkeypatch.setattr(model_backend, "next_token_logits", counting)
    chats = [["shall we go out ? " * 8], ["shall we go out ? " * 8, "no thanks", "tea ?"]]
    shared = [item for turns in chats for item in bot.candidates(turns)]
    fed_when_shared = sum(fed)
    monkeypatch.setattr(PromptEncoder, "shares_context", lambda self, record: False)
    separate = [item for turns in chats for item in bot.candidates(turns)]
    assert [(item.latent_id, item.token_ids) for item in shared] == [(i.latent_id, i.token_ids) for i in separate]
    assert [item.score for item in shared] == pytest.approx([item.score for item in separate], abs=1e-4)
    assert sum(fed) - 2 * fed_when_shared >= 2 * 3 * 40  # each context, three times more


def test_clusters_resume_exactly_and_do_not_depend_on_the_batch_size(tmp_path):
    options = options_in(tmp_path) | {"latent_position": "reply", "batch_size": 4, "weight_decay": 0.1}
    options["latent_noise"] = 0.3
    run("train", **options).ok()
    run("train", **options | {"save_path": "halves", "max_steps": 2}).ok()
    assert "Clustered" not in run("train", **options | {"save_path": "halves"}, resume_training=True).ok().out
    assert same_bits("halves/latest", "out/latest")
    assert losses("halves") == losses(tmp_path / "out")
    run("train", **options | {"save_path": "other", "batch_size": 3, "max_steps": 1}).ok()
    fitted = [weights(path)["clusters.token_scores"] for path in ("other/latest", "halves/latest")]
    assert fitted[0].any()
    np.testing.assert_array_equal(*fitted)


def test_with_noise_a_value_also_learns_some_of_the_other_replies(tmp_path):
    options = options_in(tmp_path) | {"latent_position": "reply", "max_steps": 120, "latent_noise": 0.4}
    run("train", **options | {"lr_scheduler": "linear", "max_decay_steps": "auto"}).ok()
    # A value's own reply has the probability 0.6 + 0.4 / 4, where without noise it would have 1.
    bot = knover.load(tmp_path / "out" / "latest", topk=1, length_average=False)
    candidates = bot.candidates("tea ?")
    assert sorted(item.text for item in candidates) == sorted(REPLIES)
    assert np.mean([math.exp(item.decode_score) for item in candidates]) == pytest.approx(0.7, abs=0.12)


def test_a_recogniser_that_learns_nothing_is_warned_of(tmp_path):
    options = options_in(tmp_path) | {"latent_assignment": "recognition", "lr": 1e-7, "max_steps": 20}
    assert "1.0 of the 4 are in use" in run("train", **options).ok().err


@pytest.mark.parametrize(
    ("posterior", "expected"),
    [(np.eye(4), 4), (np.eye(4)[[0, 0, 1, 1]], 2), (np.eye(4)[[2, 2, 2, 2]], 1), (np.full((4, 4), 0.25), 1)],
)
def test_values_are_in_use_only_if_they_tell_replies_apart(posterior, expected):
    totals = Totals()
    totals.counts["examples"] = len(posterior)
    totals.sums = {"latent_counts": posterior.sum(0), "entropy_loss": (posterior * np.log(posterior + 1e-30)).sum()}
    assert latents_in_use(totals) == pytest.approx(expected)
    assert bool(collapse_warnings(totals, 4)) == (expected == 1)


def test_the_bias_evens_out_clusters_of_unequal_density():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(2000, 16)).astype(np.float32) * 0.15
    vectors[:1600, 0] += 1
    vectors[1600:, 1] += 1
    centres, bias = balanced_k_means(vectors, 8, rng)
    sizes = np.bincount((vectors @ centres.T + bias).argmax(axis=1), minlength=8)
    assert sizes.min() > 200 and sizes.max() < 300


def test_too_few_different_replies_are_warned_of(tmp_path):
    assert "No reply fell into 2 of the 6" in run("train", **options_in(tmp_path) | {"latent_type_size": 6}).ok().err


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"use_entropy": True}, "use_entropy=false"), ({"latent_position": "reply", "use_bow": True}, "use_bow=false")],
)
def test_losses_that_cannot_work_are_refused(tmp_path, changes, words):
    options = options_in(tmp_path)
    architecture = json.loads(options["config_path"].read_text()) | {"head_transform": False}
    options["config_path"].write_text(json.dumps(architecture))
    run("train", **options, **changes).refused(words)


def test_a_file_without_rows_beside_others_does_not_stop_the_clustering(tmp_path):
    options = options_in(tmp_path) | {"max_steps": 1}
    empty = write(tmp_path / "empty.tsv", "src\ttgt\n")
    options["train_file"] = f"{empty}\n{options['train_file']}"
    assert "Clustered 12 training replies" in run("train", **options).ok().out


def test_clusters_follow_a_vocabulary_that_grows(tmp_path):
    options = options_in(tmp_path) | {"max_steps": 1}
    run("train", **options).ok()
    scores = weights("out/latest")["clusters.token_scores"].reshape(-1, 4)
    size, expected = len(scores) + 3, np.pad(scores, ((0, 3), (0, 0))).ravel()
    with_added_tokens = GrownCheckpoint(open_checkpoint("init_params", "out/latest"), size)
    np.testing.assert_array_equal(with_added_tokens.weight("clusters.token_scores"), expected)
    assert with_added_tokens.shapes["clusters.token_scores"] == expected.shape

    run("expand_embedding", param_path="out/latest", save_path="grown", embedding_name="token", embedding_new_size=size)
    np.testing.assert_array_equal(weights("grown")["clusters.token_scores"], expected)
    assert knover.load("grown", backend="paddle", max_dec_len=2).candidates("tea ?")


def test_one_latent_value_beside_a_partner_that_has_none(trained):
    models = {"init_params": trained["Plato"], "partner_init_params": trained["UnifiedTransformer"]}
    outcome = run("self_chat", **models, latent_id=1, num_episode=1, num_turn=1, max_dec_len=3, backend="paddle").ok()
    assert [len(episode) for episode in json.loads(outcome.out)] == [3]
