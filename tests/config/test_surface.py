"""The names that users' confs rely on."""

import re
import sys

import pytest

from knover.config.degrees import resolve_degrees
from knover.config.jobs import all_jobs
from knover.config.options import INACTIVE_NAMES, SPECS, SPECS_BY_ANY_NAME, Options
from tests.support import REFERENCE, ROOT, needs_reference, shell

SURFACE = REFERENCE.parent / "specs" / "knover-surface.md"
SHELL_ONLY = {"job_script", "train_args", "eval_args", "infer_args", "save_args", "CUDA_VISIBLE_DEVICES"}


def table_rows(start, end, prefix):
    section = SURFACE.read_text().split(start)[1].split(end)[0]
    return re.findall(rf"^\| `{prefix}(\w+)`[^|]*\| ([^|]*) \|", section, re.MULTILINE)


@needs_reference
def test_every_conf_variable_of_knover_is_known():
    names = {name for name, _ in table_rows("## 2.", "| Rule |", "")}
    assert len(names) > 35
    assert names - SHELL_ONLY - set(SPECS_BY_ANY_NAME) - set(INACTIVE_NAMES) == set()


@needs_reference
def test_every_flag_of_knover_is_known_and_has_its_default():
    flags = table_rows("## 3.", "### `knover/tools/`", "--")
    assert len(flags) > 100
    for name, default in flags:
        if name in INACTIVE_NAMES:
            continue
        spec = SPECS_BY_ANY_NAME[name]
        if default in ("req", "none", "empty"):
            assert spec.default == {"num_samples": 1, "inference_model_path": "output/inference_model"}.get(name, "")
        elif name == "port":  # chat no longer needs one
            assert f"{spec.default} in R" in default and spec.conf_defaults == {"run_server": 8088}
        elif name in ("dp_degree", "sharding_degree", "mp_degree"):  # ours follow the number of ranks
            assert getattr(resolve_degrees(Options(all_jobs()["train"]), ranks=1), name.removesuffix("_degree")) == int(
                default
            )
        else:
            assert spec.default == spec.parse(default), name


@pytest.mark.parametrize(("words", "value"), [("true T yes Y 1", True), ("False f NO n 0", False)])
def test_knovers_booleans(words, value):
    assert {SPECS["use_role"].parse(word) for word in words.split()} == {value}


def test_conditions_name_real_options():
    assert {other for spec in SPECS.values() for other in spec.when} <= set(SPECS)


def test_the_option_reference_is_current():
    page = shell(sys.executable, "-m", "tools.option_reference", cwd=ROOT).ok().out
    assert (ROOT / "docs" / "options.md").read_text() == page, "Run: python -m tools.option_reference > docs/options.md"
