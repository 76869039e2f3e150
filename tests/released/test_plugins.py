"""Plugins written for release 0.1.0 work unchanged. my_parts.py is the example of its Python page.

A plugin registers its names for good, so each test runs in a process of its own.
"""

import json
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, flags, metrics, output_rows, shell, write

HERE = Path(__file__).parent
PROGRAM = """
import json, runpy, sys
for module, *arguments in json.loads(sys.argv[1]):
    sys.argv = [module, *arguments]
    try:
        runpy.run_module(module, run_name="__main__")
    except SystemExit as ending:
        assert ending.code == 0, sys.argv
"""


def run_in_one_process(*jobs):
    commands = [[f"knover.scripts.{job}", *flags(**options)] for job, options in jobs]
    return shell(sys.executable, "-c", PROGRAM, json.dumps(commands), PYTHONPATH=str(ROOT)).ok()


def test_the_example_of_the_python_page(training):
    own = {"plugins": HERE / "my_parts.py", "model": "Cautious"}
    replies = own | {"init_params": "out/latest", "min_dec_len": 5, "max_dec_len": 8, "ranking_score": "decode_score"}
    digits, zeros = write(Path("a.tsv"), "src\nRoom 12\n"), write(Path("b.tsv"), "src\nRoom 00\n")
    run_in_one_process(
        ("train", training | own | {"tokenizer": "NoDigits"}),
        ("infer", replies | {"infer_file": digits, "task": "Shouting", "save_path": "loud"}),
        ("infer", replies | {"infer_file": zeros, "save_path": "quiet"}),
    )
    for line in (metrics("out")[0], metrics("out", "valid")[0]):
        assert line["state_size"] > 0
        assert line["loss"] == pytest.approx(line["lm_loss"] + 0.01 * line["state_size"])
    loud, quiet = output_rows("loud")[0][0], output_rows("quiet")[0][0]
    assert loud == quiet.upper() != quiet


def test_a_model_that_registers_with_keywords(training):
    own = {"plugins": HERE / "keyword_parts.py", "model": "MyModel"}
    run_in_one_process(
        ("train", training | own | {"eval_metric": "acc"}),
        ("train", training | {"save_path": "base"}),
        ("infer", own | {"init_params": "out/best", "infer_file": training["valid_file"], "max_dec_len": 4}),
    )
    for name in ("lm_loss", "ppl", "acc"):
        assert metrics("out", "valid")[-1][name] == metrics("base", "valid")[-1][name]
    assert len(output_rows("output")) == 8


def test_the_other_overrides(training):
    plugin = {"plugins": HERE / "other_parts.py"}
    rows = {"infer_file": training["valid_file"]}
    run_in_one_process(
        ("train", training | plugin | {"model": "MyPlato", "tokenizer": "Dotted", "save_path": "plato"}),
        ("train", training | plugin | {"model": "MyReranker", "save_path": "nsp"}),
        ("infer", plugin | rows | {"init_params": "plato/latest", "min_dec_len": 8, "max_dec_len": 9}),
        ("infer", plugin | rows | {"init_params": "nsp/latest", "save_path": "plain"}),
        ("infer", plugin | rows | {"init_params": "nsp/latest", "task": "Percent", "save_path": "percent"}),
    )
    plato, reranker = metrics("plato")[0], metrics("nsp")[0]
    assert plato["constant"] == 8 / training["batch_size"]
    assert plato["loss"] == pytest.approx(plato["lm_loss"] + plato["bow_loss"] + 0.5 * plato["constant"])
    assert reranker["loss"] == pytest.approx(reranker["nsp_loss"] + reranker["mlm_loss"] + 0.5 * reranker["constant"])
    assert all("·" in reply and " " not in reply for (reply,) in output_rows("output"))
    percentages = [float(score) for (score,) in output_rows("percent")]
    assert percentages == pytest.approx([100 * float(score) for (score,) in output_rows("plain")])
