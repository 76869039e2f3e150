"""A tiny model trains in each layout of ranks, and is compared with one process."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle

from knover.commands.doctor.check import Check, Result
from knover.commands.doctor.jobs import ARCHITECTURE, CONTEXTS, NEW_MODEL, REPLIES, as_flags, run_job
from knover.common.errors import counted
from knover.runtime.device import is_gpu

_STEPS, _SAVED_STEP, _BATCHES_IN_A_STEP = 4, 2, 4
_LIMIT = 1e-3
_MOST_SECONDS = 180
# On GPUs, the stages of a pipeline draw other dropout masks than one process.
_DENSE = ARCHITECTURE | {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_dropout_prob": 0}
_MIXTURE = _DENSE | {"num_experts": 4, "expert_hidden_size": 32}


class Layout(NamedTuple):
    name: str
    options: dict[str, Any]
    data_ranks: int = 1
    ranks: int = 2
    architecture: dict[str, Any] = _DENSE


LAYOUTS = (
    Layout("data parallel", {}, data_ranks=2),
    Layout("sharded optimiser", {"use_sharding": True}, data_ranks=2),
    Layout("sharded weights", {"use_sharding": True, "shard_weights": True}, data_ranks=2),
    Layout("tensor parallel", {"mp_degree": 2}),
    Layout("pipeline", {"pp_degree": 2}),
    Layout("context parallel", {"cp_degree": 2}),
    Layout("expert parallel", {"ep_degree": 2}, data_ranks=2, architecture=_MIXTURE),
    Layout("pipeline, sharded optimiser", {"pp_degree": 2, "use_sharding": True}, data_ranks=2, ranks=4),
)


def layout_checks(folder: Path, is_wanted: bool) -> Iterator[Check]:
    gpus = paddle.device.cuda.device_count() if is_gpu() else 0
    for number, layout in enumerate(LAYOUTS):
        why_skipped = "" if is_wanted else "check_layouts is off"
        if 0 < gpus < layout.ranks:
            why_skipped = f"it needs {layout.ranks} GPUs, and this process sees {gpus}"
        name = f"{counted(layout.ranks, 'rank')}: {layout.name}"
        yield Check(name, partial(_check, layout, folder / f"layout-{number}"), why_skipped)


def _check(layout: Layout, folder: Path) -> Result:
    """One process also continues from the ranks' checkpoint, which shows that they saved all of the model."""
    folder.mkdir()
    rows = [f"{context}\t{reply}\n" for context in CONTEXTS for reply in REPLIES]
    (folder / "rows.tsv").write_text("src\ttgt\n" + "".join(rows), "utf-8")
    (folder / "tiny.json").write_text(json.dumps(layout.architecture), "utf-8")
    job = NEW_MODEL | {"config_path": folder / "tiny.json", "train_file": folder / "rows.tsv", "do_eval": False}
    job |= {"in_tokens": False, "batch_size": 2, "gradient_accumulation_steps": _BATCHES_IN_A_STEP}
    job |= {"max_steps": _STEPS, "save_steps": _SAVED_STEP, "learning_rate": 0.005, "log_steps": 1}

    on_ranks = job | layout.options | {"nproc_per_node": layout.ranks, "save_path": folder / "ranks"}
    on_ranks["gradient_accumulation_steps"] = _BATCHES_IN_A_STEP // layout.data_ranks
    if problem := _launch(as_flags(on_ranks)):
        return Result(False, problem.replace(str(folder), ""))
    run_job("train", **job, save_path=folder / "alone")
    run_job("train", **job, save_path=folder / "continued", init_checkpoint=folder / "ranks" / f"step_{_SAVED_STEP}")

    alone = _curve(folder / "alone")
    found, expected = _curve(folder / "ranks") + _curve(folder / "continued"), alone + alone[_SAVED_STEP:]
    error = np.abs(np.array(found) / expected - 1).max()
    return Result(bool(error <= _LIMIT), f"losses and gradients: error {error:.0e}, limit {_LIMIT:.0e}")


def _launch(flags: Sequence[str]) -> str:
    """Run a training job in processes of its own. Returns what went wrong, if anything."""
    script = Path(__file__).resolve().parents[2] / "scripts" / "train.py"
    variables = {name: value for name, value in os.environ.items() if name != "KNOVER_CONF"}
    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    command = [sys.executable, str(script), *flags]
    with subprocess.Popen(command, env=variables, start_new_session=True, errors="replace", **streams) as job:
        try:
            errors = job.communicate(timeout=_MOST_SECONDS)[1]
        except subprocess.TimeoutExpired:
            return f"the ranks had not finished after {_MOST_SECONDS} seconds"
        finally:
            if job.returncode is None:  # ranks that wait for each other in vain do not heed SIGTERM
                with suppress(ProcessLookupError):
                    os.killpg(job.pid, signal.SIGKILL)
    if not job.returncode:
        return ""
    last_line = errors.strip().rpartition("\n")[2]
    return f"status {job.returncode}: {last_line}"


def _curve(save_path: Path) -> list[list[float]]:
    lines = map(json.loads, (save_path / "metrics.jsonl").read_text("utf-8").splitlines())
    return [[line["loss"], line["grad_norm"]] for line in lines]
