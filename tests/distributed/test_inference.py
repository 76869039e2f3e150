"""Evaluating, inferring and chatting on real ranks, and continuing an interrupted output."""

import json
from pathlib import Path

import pytest

from knover.common.errors import Interrupted
from knover.tasks.generation.task import DialogGeneration
from tests.support import evaluation, job_sh, output_rows, run, run_conf, write, write_conf, write_rows


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path / "rows.tsv", 75)


@pytest.fixture
def sampling(trained, rows):
    return {
        "init_params": trained["Plato"],
        "nsp_init_params": trained["NSPModel"],
        "ranking_score": "nsp_score",
        "infer_file": rows,
        "batch_size": 2,
        "num_samples": 2,
        "max_dec_len": 6,
        "output_name": "data_id,response,score",
    }


def on_two_ranks(job, stdin="", **options):
    return job_sh(write_conf(Path("job.conf"), job, folder="distributed", **options), stdin, nproc_per_node=2).ok()


@pytest.mark.slow
@pytest.mark.parametrize(("model", "degrees"), [("NSPModel", {}), ("Plato", {"use_sharding": True})])
def test_evaluation_counts_every_row_once(model, degrees, trained, rows):
    options = {"init_params": trained[model], "eval_file": rows, "in_tokens": False, "batch_size": 11}
    on_two_ranks("evaluate", **options, **degrees, save_path="ranks")
    run("evaluate", **options).ok()
    assert evaluation("ranks") == evaluation("output")


def test_merged_samples_are_those_of_one_process(sampling):
    on_two_ranks("infer", **sampling, save_path="ranks")
    run("infer", **sampling).ok()
    assert output_rows("ranks") == output_rows("output")
    assert len(output_rows("ranks")) == 75


@pytest.mark.slow
def test_knovers_use_sharding_splits_the_model(sampling, tmp_path):
    sampling["infer_file"] = write_rows(tmp_path / "few.tsv", 5)
    assert "mp_degree=2" in on_two_ranks("infer", **sampling, infer_args="--use_sharding true", save_path="ranks").out
    run("infer", **sampling).ok()
    for ours, expected in zip(output_rows("ranks"), output_rows("output"), strict=True):
        assert (ours[:2], float(ours[2])) == (expected[:2], pytest.approx(float(expected[2]), abs=1e-4))


@pytest.mark.slow
def test_chat_and_self_chat_with_a_split_model(trained):
    options = {"init_params": trained["UnifiedTransformer"], "max_dec_len": 8}
    typed = "Hi!\nHow are you?\n[NEXT]\nTea?\n"
    alone = run_conf(write_conf(Path("alone.conf"), "interact", **options), typed).ok().out
    assert on_two_ranks("interact", typed, **options, mp_degree=2).out == alone
    options |= {"num_episode": 2, "num_turn": 1}
    assert json.loads(on_two_ranks("self_chat", **options, mp_degree=2).out) == json.loads(
        run("self_chat", **options).out
    )


@pytest.fixture
def interrupted(sampling, monkeypatch):
    """A job that stopped in its second window of 32 rows. The list is of the rows that are predicted after that."""
    predict, predicted = DialogGeneration.predict, []

    def counting(task, examples):
        predicted.extend(example.data_id for example in examples)
        if len(predicted) == 40 and not Path("stopped").exists():
            write(Path("stopped"), "")
            raise Interrupted(15)
        return predict(task, examples)

    monkeypatch.setattr(DialogGeneration, "predict", counting)
    assert run("infer", **sampling).status == 143
    assert not Path("output/inference_output.txt").exists()
    predicted.clear()
    return predicted


def test_inference_continues_after_an_interruption(sampling, interrupted):
    with open("output/.inference_output.txt.partial", "a") as partial:
        partial.write("32\thalf a li")
    assert "after its 32 rows" in run("infer", **sampling).ok().out
    assert sorted(interrupted) == list(range(32, 75))
    run("infer", **sampling, save_path="whole").ok()
    assert output_rows("output") == output_rows("whole")
    assert not list(Path("output").glob(".inference*"))


@pytest.mark.parametrize("change", ["option", "data"])
def test_another_job_does_not_continue_it(change, sampling, interrupted, rows):
    if change == "data":
        write(rows, rows.read_text().replace("?", "!", 1))
    outcome = run("infer", **sampling, generate_seed=11 + (change == "option")).ok()
    assert "starts from the first row" in outcome.out
    assert len(interrupted) == len(output_rows("output")) == 75
