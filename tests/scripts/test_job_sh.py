import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from knover.commands import table
from knover.config.options import SPECS
from tests.support import (
    EXAMPLE,
    JOB_SH,
    ROOT,
    environment,
    job_command,
    job_sh,
    losses,
    restore_sigint,
    run,
    shell,
    until,
    write,
    write_conf,
)

JOBS = ("train", "evaluate", "infer", "interact", "self_chat")


def script(path, body):
    write(path, f"#!/usr/bin/env bash\n{body}\n").chmod(0o755)
    return path


@pytest.fixture
def resolved(tmp_path):
    """Runs job.sh up to the point where Python has its options, and gives those."""
    probe = write(
        tmp_path / "probe.py",
        "import json, os, sys\n"
        "from knover.common.errors import Findings\n"
        "from knover.config.options import SPECS\n"
        "from knover.config.resolve import resolve\n"
        "from knover.planning.sources import read_sources\n"
        "job, findings = os.path.basename(sys.argv[1])[:-3], Findings()\n"
        "options = resolve(job, read_sources(job, [], os.environ, findings), findings)\n"
        "print(json.dumps({name: options[name] for name in SPECS} | vars(findings)))\n",
    )
    python = script(tmp_path / "python", f'exec "{sys.executable}" "{probe}" "$@"')

    def options(text, *overrides, job="train", **variables):
        header = f"job_script=./scripts/distributed/{job}.sh\n"
        conf = write(tmp_path / "my job.conf", text(header) if callable(text) else header + text)
        return json.loads(shell(JOB_SH, conf, *overrides, KNOVER_PYTHON=str(python), **variables).ok().out)

    return options


def test_precedence(resolved):
    conf = "lr=1\nbeta1=0.1\nbeta2=0.1\nbatch_size=5\n"
    conf += 'train_args="\n  --beta1 0.2 --beta2=0.2\n  -lr 2 --use_amp F --eval_metric -ppl"'
    options = resolved(conf, "beta2=0.3", "learning_rate=3", batch_size="9", warmup_steps="7")
    names = ("warmup_steps", "batch_size", "beta1", "beta2", "learning_rate", "use_amp", "eval_metric", "problems")
    assert [options[name] for name in names] == [7, 5, 0.2, 0.3, 3, False, "-ppl", []]


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        ("train", [True, 8192, True]),
        ("evaluate", [True, 8192, False]),
        ("infer", [False, 1, False]),
        ("self_chat", [False, 2, False]),
    ],
)
def test_a_conf_has_the_defaults_of_knovers_scripts(job, expected, resolved):
    options = resolved("", job=job)
    assert [options[name] for name in ("in_tokens", "batch_size", "use_amp")] == expected


def test_variables_follow_an_override_and_an_empty_one_unsets(resolved):
    conf = 'root=/data\ntrain_file="$root/a.tsv"\nsave_path=out\nlog_dir=$save_path/log\ntrain_args="--init_params old"'
    options = resolved(conf, "root=/my data", "save_path=new", "init_params=")
    assert [options[name] for name in ("train_file", "log_dir", "init_params")] == ["/my data/a.tsv", "new/log", ""]


def test_values_stay_text(resolved, tmp_path):
    value = "$(touch made) `touch made` 'a' \"b\" * \\n ; x=1"
    assert resolved("", f"train_file={value}")["train_file"] == value
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "args", ['''train_args="--train_file \\"it's here\\" --lr 2"''', """train_args=(--train_file "it's here" --lr 2)"""]
)
def test_args_can_hold_spaces(args, resolved):
    options = resolved(args)
    assert [options["train_file"], options["learning_rate"], options["problems"]] == ["it's here", 2, []]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: "set -euo pipefail\n" + text.rstrip(),
    ],
    ids=["BOM and CRLF", "CR", "UTF-16", "strict shell"],
)
def test_a_conf_as_people_save_it(save, resolved):
    body = '\n# é\ndeclare lr=0.5\ntrain_args="--beta1 0.2 \\\n --beta2 0.3"\nsave_path=out\n'
    assert resolved(lambda header: save(header + body)) == resolved(body)


def test_helper_variables_are_fine_and_misspelt_ones_are_named(resolved):
    conf = "corpus=x\nMODEL=Plato\nmodel=$MODEL\nmy_note=$corpus\nvocab_size=big\nbatch_size=1\ndial_batch_size=2\n"
    conf += 'export num_epoch=3\ntrain_arg="--lr 1"'
    options = resolved(conf, "CUDA_VISIBLE_DEVICES=0", "my_note=2")
    assert [warning.split(": ")[1] for warning in options["warnings"]] == [
        "train_arg is not an option. Did you mean train_args?",
        "num_epoch is not an option. Did you mean num_epochs?",
    ]
    assert options["problems"] == []
    assert "Did you mean max_steps?" in resolved("", "max_step=2")["problems"][0]
    assert "one option with two values" in resolved("lr=1\nlearning_rate=2")["problems"][0]


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("lr=1", [], "sets no job_script"),
        ("job_script=./scripts/single_gpu/trian.sh", [], "no file ./scripts/single_gpu/trian.sh"),
        ("job_script=a.conf", [], "not executable"),
        ("job_script=true\nlr = 0.1", [], "cannot read lr = 0.1"),
        ("job_script=true\nlr: 0.1", [], "cannot read lr: 0.1"),
        ("job_script=true\nexport lr = 0.1", [], "cannot read export lr = 0.1"),
        ("job_script=true\nsave_path=/my runs", [], "quotes around a value"),
        ('job_script=true\nlr="0.1', [], "not valid shell"),
        ("job_script=true\nsource ./comon.conf", [], "cannot source ./comon.conf"),
        ("job_script=true", ["--lr", "1"], "name=value"),
    ],
)
def test_a_conf_that_cannot_start(text, arguments, message, tmp_path):
    shell(JOB_SH, write(tmp_path / "a.conf", text), *arguments).refused(message)


@pytest.mark.parametrize(
    ("line", "arguments", "message"),
    [
        *(
            (line, [], "the line that sets api_key")
            for line in (
                "api_key = sk-swordfish",
                "api_key =swordfish",
                "api_key= swordfish",
                "api_key= 'swordfish'",
                "api_key= a/swordfish==",
                "api_key=my swordfish",
                "api_key: swordfish",
                "export api_key = sk-swordfish",
                "export api_key= sk-swordfish",
            )
        ),
        ("HF_TOKEN = swordfish", [], "the line that sets HF_TOKEN"),
        ('infer_args = "--api_key swordfish"', [], "the line that sets infer_args"),
        ("api_key=swordfish(1)", [], "not valid shell, at line 2"),
        ("api_key=(a) swordfish)", [], "not valid shell, at line 2"),
        ("", ["--api_key=swordfish"], "name=value"),
        ("", ["api_key=", "swordfish"], "name=value"),
        ('infer_args="--api_key my swordfish"', [], "follows no flag"),
        ('infer_args="api_key=swordfish"', [], "follows no flag"),
    ],
)
def test_a_mistake_beside_a_key_does_not_show_the_key(line, arguments, message, tmp_path):
    conf = write(tmp_path / "a.conf", f"job_script=./scripts/single_gpu/run_server.sh\n{line}\n")
    outcome = shell(JOB_SH, conf, *arguments).refused(message)
    assert "swordfish" not in outcome.out + outcome.err


@pytest.mark.parametrize(
    ("line", "key"),
    [("api_key='a b'", "a b"), ("api_key=a port=1", "a"), ("export api_key=$(echo a) # b", "a"), ("api_key= # b", "")],
)
def test_ways_to_write_a_key(line, key, resolved):
    assert resolved(line, job="run_server")["api_key"] == key


def test_a_full_temporary_folder(training, tmp_path):
    # No file can grow in this shell. The conf is longer than a pipe holds, so that a here-string would need a file.
    full_disk = ["bash", "-c", 'trap "" XFSZ; ulimit -f 0; exec "$@"', "-"]
    conf = write_conf(tmp_path / "a.conf", "train", **training, dry_run=True)
    write(conf, conf.read_text() + "# a comment\n" * 10_000)
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    assert "max_steps=6" in shell(*full_disk, JOB_SH, conf, TMPDIR=str(scratch)).ok().out
    for folder in (scratch, tmp_path / "missing"):
        outcome = shell(*full_disk, JOB_SH, conf, "lr=1", TMPDIR=str(folder)).refused(folder, "set TMPDIR")
        assert "required" not in outcome.err
    assert os.listdir(scratch) == []


def test_a_line_break_in_a_value_stays_in_the_resolved_conf(training, resolved, tmp_path):
    odd = "a\ntouch made\rtouch made #'"
    yaml = write(tmp_path / f"{odd}.yaml", "lr: 0.5\n")  # its name goes into a comment
    train_file = shutil.copy(training["train_file"], tmp_path / "it's\r.tsv")
    run("train", **training | {"max_steps": 1, "save_path": odd, "train_file": train_file}, yaml_config=yaml).ok()
    options = resolved(lambda _header: Path(odd, "resolved_train.conf").read_bytes())
    assert (options["save_path"], options["train_file"]) == (str(tmp_path / odd), str(train_file))
    assert not Path("made").exists()


def test_a_conf_that_sets_the_field_separator(resolved):
    assert "Did you mean max_steps?" in resolved("IFS=,", "lr=1", "max_step=2")["problems"][0]


def test_a_missing_conf():
    shell(JOB_SH, "gone.conf").refused("gone.conf")


def test_any_executable_gets_the_conf_and_gives_its_status(tmp_path):
    script(tmp_path / "my jobs" / "own.sh", 'source "$1"; echo "$greeting|$1"; python -c "import knover"; exit 7')
    conf = write(
        tmp_path / "my jobs" / "a.conf", "job_script=./own.sh\ngreeting=hello\ngpus=$(no-such-tool 2>/dev/null)\n"
    )
    assert job_sh(conf) == (7, f"hello|{conf}\n", "")

    (tmp_path / "scratch").mkdir()
    outcome = shell(*job_command(conf, greeting="good day"), TMPDIR=str(tmp_path / "scratch"))
    assert (outcome.status, outcome.out.split("|")[0]) == (7, "good day")
    deadline = time.monotonic() + 30
    while os.listdir("scratch") and time.monotonic() < deadline:
        time.sleep(0.05)
    assert os.listdir("scratch") == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signals_reach_the_job(number, trained, tmp_path):
    conf = write_conf(tmp_path / "a.conf", "interact", init_params=trained["Plato"])
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        job_command(conf, topk=2), **pipes, text=True, env=environment(), preexec_fn=restore_sigint
    ) as job:
        assert "[EXIT]" in job.stdout.readline()
        until(lambda: Path(f"/proc/{job.pid}/stat").read_text().rpartition(")")[2].split()[0] == "S")  # it is reading
        job.send_signal(number)
        assert job.wait(60) == 128 + number
        assert "Traceback" not in job.stderr.read()


def test_a_checkout_and_a_working_folder_with_spaces(training, tmp_path):
    checkout = tmp_path / "my knover"
    for folder in ("knover", "scripts", "package", "data"):
        shutil.copytree(ROOT / folder, checkout / folder, ignore=shutil.ignore_patterns("__pycache__"))
    elsewhere = tmp_path / "my runs"
    elsewhere.mkdir()
    write(elsewhere / "log" / "workerlog.3", "from an earlier job")
    relative = {"train_file": "./data/example/train_filelist", "valid_file": "./data/example/valid_filelist"}
    options = training | relative | {"file_format": "filelist", "save_path": "my out", "log_dir": "log"}
    write_conf(checkout / "my confs" / "a b.conf", "train", **options)
    shell(checkout / "scripts" / "local" / "job.sh", "my confs/a b.conf", cwd=elsewhere).ok()
    assert len(losses(elsewhere / "my out")) == 6
    assert os.listdir(elsewhere / "log") == ["workerlog.0"]
    log = (elsewhere / "log" / "workerlog.0").read_text()
    assert "[train][1] progress: " in log
    assert "[Evaluation][6] loss: " in log


def test_a_script_without_a_conf_reads_the_environment(trained, tmp_path):
    variables = {"init_params": str(trained["NSPModel"]), "eval_file": str(EXAMPLE / "valid.tsv")}
    shell(ROOT / "scripts" / "distributed" / "evaluate.sh", **variables, eval_args="--use_mlm false").ok()
    assert set(json.loads((tmp_path / "output" / "evaluation.json").read_text())) >= {"loss", "nsp_loss", "nsp_acc"}


@pytest.mark.parametrize("job", JOBS)
def test_help_explains_each_flag(job):
    by_module = shell(sys.executable, "-m", f"knover.scripts.{job}", "--help", cwd=ROOT).ok().out
    assert shell(sys.executable, ROOT / "knover" / "scripts" / f"{job}.py", "--help").ok().out == by_module
    text = " ".join(by_module.split())
    for name, spec in SPECS.items():
        assert (f"--{name} " in text) == spec.applies_to(table.JOBS[job])
        assert not spec.applies_to(table.JOBS[job]) or spec.help.replace("- ", "-") in text.replace("- ", "-")


def test_empty_arrays_tildes_and_backslashes(resolved):
    assert resolved("train_args=()")["problems"] == []
    options = resolved(r"""save_path="~/run"; train_args='--monitor_target layers\.\d+ --system_prompt #1'""")
    assert [options[name] for name in ("save_path", "monitor_target", "system_prompt")] == [
        os.path.expanduser("~/run"),
        r"layers\.\d+",
        "#1",
    ]
