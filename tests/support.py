"""What many tests share: paths, a tiny model, and ways to run a job."""

import io
import json
import os
import runpy
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
from safetensors.numpy import load_file

from knover.checkpoint.pieces import TensorFiles
from knover.common.errors import Findings, UserError
from knover.common.lock import FolderLock
from knover.config.schema import as_text
from knover.launch.main import main
from knover.planning.plan import make_plan
from knover.planning.sources import read_sources

ROOT = Path(__file__).resolve().parents[1]
JOB_SH = ROOT / "scripts" / "local" / "job.sh"
EXAMPLE = ROOT / "data" / "example"
REFERENCE = ROOT.parent / "shared" / "reference"
needs_reference = pytest.mark.skipif(not REFERENCE.is_dir(), reason="Knover's reference outputs are not here")
CORPORA = REFERENCE.parent / "corpora"
needs_corpora = pytest.mark.skipif(not CORPORA.is_dir(), reason="the corpora are not here")

TOKENIZER = {
    "vocab_path": ROOT / "package" / "dialog_en" / "vocab.txt",
    "spm_model_file": ROOT / "package" / "dialog_en" / "spm.model",
}
TINY = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 1001,
    "max_position_embeddings": 300,
    "type_vocab_size": 3,
    "latent_type_size": 3,
    "role_type_size": 4,
    "hidden_act": "gelu",
    "hidden_dropout_prob": 0.1,
    "attention_probs_dropout_prob": 0.1,
    "initializer_range": 0.2,
    "pre_encoder_cmd": "d",
    "preprocess_cmd": "n",
    "postprocess_cmd": "da",
}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
EXPERTS = {
    "num_experts": 6,
    "expert_hidden_size": 8,
    "num_shared_experts": 1,
    "expert_capacity_factor": 1.2,
    "expert_aux_loss_coef": 0.1,
    "expert_bias": True,
}
MODELS = ("UnifiedTransformer", "Plato", "NSPModel")


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def ok(self):
        assert self.status == 0, self.out + self.err
        return self

    def refused(self, *words):
        assert self.status == 2, self.out + self.err
        assert "Traceback" not in self.err
        for word in words:
            assert str(word) in self.err
        return self


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def write_architecture(path, **changes):
    return write(path, json.dumps({key: value for key, value in (TINY | changes).items() if value is not None}))


def write_rows(path, count, source="train.tsv"):
    return write(path, "".join((EXAMPLE / source).read_text().splitlines(keepends=True)[: count + 1]))


def write_conf(path, job, folder="single_gpu", **options):
    options = {"job_script": f"./scripts/{folder}/{job}.sh", **options}
    return write(path, "".join(f"{name}={shlex.quote(as_text(value))}\n" for name, value in options.items()))


def flags(**options):
    return [word for name, value in options.items() for word in (f"--{name}", as_text(value))]


def _in_this_process(entry_point, stdin):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), mock.patch("sys.stdin", io.StringIO(stdin)):
        status = entry_point()
    return Outcome(status, out.getvalue(), err.getvalue())


def run(job, *words, stdin="", **options):
    """Through the real entry point, in this process, which saves loading Paddle each time."""
    return _in_this_process(lambda: main(job, [*words, *flags(**options)]), stdin)


def run_conf(conf, stdin="", cwd=None, **overrides):
    """Like `job_sh`, but quick: the real scripts read the conf, and the Python that they would start runs here."""
    with tempfile.TemporaryDirectory() as folder:
        handover = Path(folder, "handover")
        python = write(Path(folder, "python"), f"#!/bin/sh\n{{ printf '%s\\0' \"$1\"; env -0; }} >'{handover}'\n")
        python.chmod(0o755)
        scripts = shell(*job_command(conf, **overrides), cwd=cwd, KNOVER_PYTHON=str(python))
        if scripts.status != 0:
            return scripts
        entry, *assignments = os.fsdecode(handover.read_bytes()).split("\0")[:-1]
    variables = dict(assignment.split("=", 1) for assignment in assignments) | {"KNOVER_PYTHON": sys.executable}
    job = _in_this_process(lambda: _run_as_program(entry, variables), stdin)
    return Outcome(job.status, scripts.out + job.out, scripts.err + job.err)


def _run_as_program(entry, variables):
    """Run an entry script with this environment, undo what it does to the process, and return its exit status."""
    with ExitStack() as undo:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            undo.callback(signal.signal, number, signal.getsignal(number))
        undo.callback(os.chdir, os.getcwd())
        undo.enter_context(mock.patch.dict(os.environ, variables, clear=True))
        undo.enter_context(mock.patch.multiple(sys, argv=[entry], path=list(sys.path)))
        os.chdir(variables["PWD"])
        with pytest.raises(SystemExit) as ending:
            runpy.run_path(entry, run_name="__main__")
    return ending.value.code


def plan(job, *words, **options):
    findings, lock = Findings(), FolderLock()
    try:
        return make_plan(job, read_sources(job, [*words, *flags(**options)], {}, findings), lock, findings)
    finally:
        lock.release()


def environment(**extra):
    return {**os.environ, "KNOVER_PYTHON": sys.executable, "OMP_NUM_THREADS": "1", **extra}


def shell(*command, stdin="", cwd=None, **extra_environment):
    done = subprocess.run(
        list(map(str, command)),
        input=stdin,
        capture_output=True,
        text=True,
        cwd=cwd,
        env=environment(**extra_environment),
        timeout=600,
    )
    return Outcome(done.returncode, done.stdout, done.stderr)


def job_command(conf, **overrides):
    return [str(JOB_SH), str(conf), *(f"{name}={as_text(value)}" for name, value in overrides.items())]


def job_sh(conf, stdin="", cwd=None, **overrides):
    """In a process of its own, which takes a second or two. Where the process is not the subject, use `run_conf`."""
    return shell(*job_command(conf, **overrides), stdin=stdin, cwd=cwd)


def metrics(save_path, split="train"):
    lines = [json.loads(line) for line in (Path(save_path) / "metrics.jsonl").read_text().splitlines()]
    return [line for line in lines if line["split"] == split]


def losses(save_path, split="train"):
    return [(line["step"], line["loss"]) for line in metrics(save_path, split)]


def evaluation(save_path):
    return json.loads((Path(save_path) / "evaluation.json").read_text())


def figures(save_path):
    """Every number in an evaluation, however deep, by its path."""

    def below(path, part):
        if isinstance(part, dict | list):
            for name, item in part.items() if isinstance(part, dict) else enumerate(part):
                yield from below(f"{path}/{name}".lstrip("/"), item)
        elif not isinstance(part, str):
            yield path, part

    return dict(below("", evaluation(save_path)))


def output_rows(save_path):
    return [line.split("\t") for line in (Path(save_path) / "inference_output.txt").read_text().split("\n")[:-1]]


def weights(checkpoint, file="model.safetensors"):
    """The tensors of this file, or of the ranks' files that stand in its place."""
    paths = sorted(Path(checkpoint).glob(file.replace(".", "-[0-9][0-9][0-9][0-9][0-9].")))
    if not paths:
        return load_file(Path(checkpoint) / file)
    tensors = TensorFiles(paths, UserError)
    return {name: tensors.read(name) for name in tensors.shapes}


def same_bits(first, second):
    ours, theirs = (
        {path.name: path.read_bytes() for path in Path(folder).glob("*.safetensors")} for folder in (first, second)
    )
    assert len(ours) >= 2, f"{first} lacks its weights or its optimiser state"
    return ours == theirs


def checkpoint_names(save_path):
    return sorted(path.name for path in Path(save_path).iterdir() if (path / "checkpoint.json").exists())


def restore_sigint():
    """For a child process: a test run that was started in the background hands SIGINT down as ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def until(holds):
    deadline = time.monotonic() + 120
    while not (result := holds()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def short_training(folder, num_rows=60, num_valid_rows=8, **architecture):
    """Writes a tiny model's architecture and data into `folder`, and returns the options that most runs share."""
    return {
        "model": "UnifiedTransformer",
        **TOKENIZER,
        "config_path": write_architecture(folder / "tiny.json", **architecture),
        "train_file": write_rows(folder / "train.tsv", num_rows),
        "valid_file": write_rows(folder / "valid.tsv", num_valid_rows, "valid.tsv"),
        "in_tokens": False,
        "batch_size": 4,
        "lr": 0.01,
        "max_steps": 6,
        "log_steps": 1,
    }
