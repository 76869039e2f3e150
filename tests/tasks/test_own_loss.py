"""A task's loss is what training follows, and its metrics can pick the best checkpoint."""

import json
from pathlib import Path

import pytest

from tests.released.test_plugins import run_in_one_process
from tests.support import job_sh, metrics, write_conf

PLUGIN = {"plugins": Path(__file__).with_name("own_loss.py"), "task": "Contrary"}


def test_training_follows_the_tasks_loss_and_keeps_the_best_by_its_metric(training):
    options = training | PLUGIN | {"validation_steps": 2}
    run_in_one_process(
        ("train", options | {"eval_metric": "badness", "save_path": "highest"}),
        ("train", options | {"eval_metric": "-badness", "save_path": "lowest"}),
    )
    for line in metrics("highest") + metrics("highest", "valid"):
        assert line["loss"] == pytest.approx(-line["lm_loss"])
    badness = [line["badness"] for line in metrics("highest", "valid")]
    assert badness[0] < badness[1] < badness[2]
    steps = [json.loads(Path(run, "best", "checkpoint.json").read_text())["step"] for run in ("highest", "lowest")]
    assert steps == [6, 2]


def test_a_metric_that_the_plugin_lacks_is_refused_before_the_first_step(training, tmp_path):
    conf = write_conf(tmp_path / "job.conf", "train", **training | PLUGIN, eval_metric="goodness")
    outcome = job_sh(conf).refused("goodness", "badness")
    assert "[train]" not in outcome.out
