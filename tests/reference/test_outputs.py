"""Every expected file: Knover's flags, weights and inputs through our entry points."""

import json

import numpy as np
import pytest

from knover.commands.building import build_task
from knover.tasks.totals import Totals
from knover.training.schedule import learning_rate
from tests.support import REFERENCE, evaluation, metrics, needs_reference, output_rows, plan, run, write

pytestmark = needs_reference
FILES = sorted(str(path.relative_to(REFERENCE)) for path in REFERENCE.glob("*/expected/*.json"))
SAMPLED = [name for name in FILES if "sampling" in name]
SEARCHED = [name for name in FILES if "greedy" in name or "beam" in name]
SCORED = [name for name in FILES if "/scor" in name]
EVALUATED = [name for name in FILES if "evaluate" in name]
TRAJECTORY = "unified/expected/train_trajectory.json"


@pytest.fixture(autouse=True)
def _in_the_reference(monkeypatch):
    monkeypatch.chdir(REFERENCE)


def load(name):
    return json.loads((REFERENCE / name).read_text())


def close(value):
    return pytest.approx(value, rel=1e-3, abs=1e-6)


def undemoted(score):
    """A relative tolerance on -1000 would hide any error in the score itself."""
    return (score < -500, close(score + 1000 * (score < -500)))


def test_every_file_is_covered():
    assert sorted([*SAMPLED, *SEARCHED, *SCORED, *EVALUATED, TRAJECTORY]) == FILES


@pytest.mark.parametrize("name", SEARCHED)
def test_greedy_and_beam_search(name, backend, tmp_path):
    expected = load(name)
    prefix = {"tgt_as_prefix": True} if "prefix" in name else {}
    run(
        "infer",
        *expected["flags"].split(),
        output_name="data_id,response,score,candidates",
        save_path=tmp_path,
        backend=backend,
        filter_cross_repetition=True,  # as in Knover, also where there is knowledge
        **prefix,
    ).ok()
    for (data_id, response, score, candidates), result in zip(output_rows(tmp_path), expected["results"], strict=True):
        assert (int(data_id), response) == (result["data_id"], result["response"])
        assert (float(score) < -500, float(score) + 1000 * (float(score) < -500)) == undemoted(result["score"])
        for ours, index in zip(json.loads(candidates), result["ranking"], strict=True):
            theirs = result["candidates"][index]
            assert ours["response_token_ids"] == theirs["response_token_ids"][1:]
            assert (ours["response"], ours.get("latent_id")) == (theirs["response"], theirs.get("latent_id"))
            assert ours["decode_score"] == close(theirs["decode_score"])
            assert ours.get("nsp_score", 0) == close(theirs.get("nsp_score", 0))
            assert ("demoted" in ours) == (theirs["score"] < -500)


@pytest.mark.parametrize("name", SAMPLED)
def test_knovers_samples_get_the_same_scores(name, backend, tmp_path, monkeypatch):
    """Our random streams differ on purpose, so the sampler is made to draw Knover's tokens."""
    expected = load(name)
    job = plan("infer", *expected["flags"].split(), backend=backend, save_path=tmp_path)
    task = build_task(job)
    for example, result in zip(job.data, expected["results"], strict=True):
        drawn = [candidate["response_token_ids"][1:] for candidate in result["candidates"]]

        def step(_, live, log_probs, rows, done, drawn=drawn):
            tokens = [drawn[item.sample][len(item.token_ids)] for item in live]
            return done + [
                item.extended(token, scores[token], row)
                for item, token, scores, row in zip(live, tokens, log_probs.values, rows, strict=True)
            ]

        monkeypatch.setattr("knover.decoding.search.Sampling.step", step)
        for ours, theirs in zip(task.engine.candidates([task.prompt(example)])[0], result["candidates"], strict=True):
            assert ours.text == theirs["response"]
            assert (bool(ours.demoted), ours.decode_score) == undemoted(theirs["score"])


@pytest.mark.parametrize("name", SCORED)
def test_scoring(name, backend, tmp_path):
    expected = load(name)
    fields = list(expected["results"][0])
    run("infer", *expected["flags"].split(), output_name=",".join(fields), backend=backend, save_path=tmp_path).ok()
    for row, result in zip(output_rows(tmp_path), expected["results"], strict=True):
        assert dict(zip(fields, map(float, row), strict=True)) == close(result)


@pytest.mark.parametrize(
    ("name", "backend"),
    [(name, "paddle") for name in EVALUATED] + [(name, "onnx") for name in EVALUATED if name.startswith("unified/")],
)
def test_evaluation(name, backend, tmp_path):
    for expected in load(name)["runs"]:
        run("evaluate", *expected["flags"].split(), backend=backend, save_path=tmp_path).ok()
        ours, theirs = evaluation(tmp_path), expected["metrics"]
        if "lm_loss" in theirs:  # Knover's acc and loss depend on its batch size; the next test has them
            theirs = theirs | {"loss": theirs["lm_loss"] + theirs.get("bow_loss", 0), "acc": ours["acc"]}
        assert {metric: ours[metric] for metric in theirs} == close(theirs)


@pytest.mark.parametrize("name", [name for name in EVALUATED if not name.startswith("nsp")])
def test_knovers_way_of_averaging_gives_knovers_acc_and_loss(name, tmp_path):
    expected = load(name)["runs"][0]
    job = plan("evaluate", *expected["flags"].split(), save_path=tmp_path)
    task = build_task(job)
    found, sizes = [], []
    for examples in task.stream(job.data, shuffled=False):
        totals = Totals()
        task.evaluate([examples], totals)
        found.append([task.metrics(totals)["acc"], task.metrics(totals)["loss"]])
        sizes.append(len(examples))
    assert list(np.average(found, axis=0, weights=sizes)) == close(
        [expected["metrics"]["acc"], expected["metrics"]["loss"]]
    )


def assert_follows(save_path, steps):
    ours = [[line[name] for name in ("step", "loss", "acc", "lr")] for line in metrics(save_path)]
    for line, step in zip(ours, steps, strict=True):
        assert line == close([step[name] for name in ("step", "loss", "acc", "scheduled_lr")])


def test_the_training_trajectory(tmp_path):
    expected = load(TRAJECTORY)
    run("train", *expected["flags"].split(), log_steps=1, save_path=tmp_path).ok()
    assert_follows(tmp_path, expected["steps"])


def test_knovers_full_checkpoint_gives_steps_11_to_15(tmp_path):
    expected = load(TRAJECTORY)
    lines = (REFERENCE / "inputs" / "train_60.tsv").read_text().splitlines(keepends=True)
    run(
        "train",
        *expected["flags"].split(),
        init_params="",
        init_checkpoint="unified/checkpoint_step_10",
        train_file=write(tmp_path / "rest.tsv", "".join(lines[:1] + lines[41:])),
        log_steps=1,
        save_path=tmp_path,
    ).ok()
    assert_follows(tmp_path, expected["steps"][10:])


def test_the_schedules(tmp_path):
    for expected in load("lr_schedules.json")["schedules"]:
        options = plan(
            "train", *load(TRAJECTORY)["flags"].split(), *expected["flags"].split(), save_path=tmp_path
        ).options
        rates = [learning_rate(options.schedule, step) for step in range(1, 16)]
        assert rates == pytest.approx(expected["lr_at_steps_1_to_15"], rel=1e-9)
