"""Whatever release 0.1.0 offered is still there. interface.json lists it: later releases add, and never remove."""

import importlib
import inspect
import json
import operator
import os
import re
import runpy
from pathlib import Path

import pytest

import knover
from knover.command import main as knover_command
from knover.config.options import SPECS_BY_ANY_NAME
from tests.support import ROOT, run, write

RELEASED = json.loads(Path(__file__).with_name("interface.json").read_text())
OPTIONS = RELEASED["options"]
JOBS = sorted({job for option in OPTIONS.values() for job in option["jobs"]})


def test_every_option_keeps_its_names_default_and_choices():
    for name, option in OPTIONS.items():
        spec = SPECS_BY_ANY_NAME[name]
        assert all(SPECS_BY_ANY_NAME[alias].name == spec.name for alias in option.get("aliases", ())), name
        assert spec.default == option["default"], name
        assert option.get("conf_defaults", {}).items() <= dict(spec.conf_defaults).items(), name
        for text in (*option.get("choices", ()), *option.get("words", ())):
            spec.parse(text)


@pytest.mark.parametrize("job", JOBS)
def test_a_job_still_lists_its_options(job):
    listed = {
        SPECS_BY_ANY_NAME[name].name for name in re.findall(r"^ +--(\w+) [A-Z]", run(job, "--help").ok().out, re.M)
    }
    assert {SPECS_BY_ANY_NAME[name].name for name, option in OPTIONS.items() if job in option["jobs"]} <= listed


@pytest.mark.parametrize("name", RELEASED["inactive_names"])
def test_a_name_that_had_no_effect_is_still_accepted(name, training):
    value = {"embedding_type": "first"}.get(name, "true" if name.startswith(("do_", "use_", "multi_")) else 2)
    run("train", **training, dry_run=True, **{name: value}).ok()


def test_every_architecture_key_is_known_and_keeps_its_default(training):
    keys = RELEASED["architecture_keys"]
    given = json.loads(training["config_path"].read_text())
    required = {name: given[name] for name, key in keys.items() if key["default"] is None and name in given}
    defaults = {name: key["default"] for name, key in keys.items() if key["default"] is not None}
    saved = []
    for name, config in {"implied": required, "spelt_out": defaults | required}.items():
        files = {"config_path": write(Path(f"{name}.json"), json.dumps(config)), "save_path": name}
        outcome = run("train", **training | files | {"max_steps": 1}).ok()
        assert f"{name}.json" not in outcome.err
        saved.append([Path(name, "latest", file).read_bytes() for file in ("config.json", "model.safetensors")])
    assert saved[0] == saved[1]


def test_every_choice_of_an_architecture_key_is_accepted(training):
    given = json.loads(training["config_path"].read_text())
    for name, key in RELEASED["architecture_keys"].items():
        for choice in key.get("choices", ()):
            write(training["config_path"], json.dumps(given | {name: choice}))
            run("train", **training, dry_run=True).ok()


def test_the_scripts_and_confs_are_there():
    assert [name for name in RELEASED["scripts"] + RELEASED["confs"] if not (ROOT / name).is_file()] == []
    assert [name for name in RELEASED["scripts"] if "common" not in name and not os.access(ROOT / name, os.X_OK)] == []


@pytest.mark.parametrize("module", RELEASED["entry_modules"])
def test_an_entry_module_runs(module, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [module, "--help"])
    with pytest.raises(SystemExit) as ending:
        runpy.run_module(module, run_name="__main__")
    assert ending.value.code == 0
    assert "usage: python -m knover." in capsys.readouterr().out


def test_the_commands_are_listed(capsys):
    assert knover_command(["--help"]) == 0
    assert set(RELEASED["commands"]) <= set(re.findall(r"^  (\w+)", capsys.readouterr().out, re.M))


@pytest.mark.parametrize("name", ["knover", "knover.extend"])
def test_the_exports(name):
    module = importlib.import_module(name)
    assert set(RELEASED[name]) <= set(module.__all__)
    assert all(getattr(module, export) is not None for export in RELEASED[name])


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_old_calls_still_fit(name):
    parameters = inspect.signature(operator.attrgetter(name)(knover)).parameters.values()
    current = [
        [item.name, item.kind.name.lower(), *([] if item.default is item.empty else [repr(item.default)])]
        for item in parameters
    ]
    released = RELEASED["signatures"][name]
    assert [item for item in current if item in released] == released
    positional = [item for item in released if item[1].startswith("positional")]
    assert current[: len(positional)] == positional
    assert all(len(item) == 3 or item[1].startswith("var_") for item in current if item not in released)
