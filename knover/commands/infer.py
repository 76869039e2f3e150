"""The inference job: one line of output for each row of input."""

import json
import logging
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from knover.commands.resolved_conf import write_resolved_conf
from knover.commands.signature import signature_of
from knover.common.errors import Findings, counted
from knover.common.progress import progress_bar
from knover.common.resumable import ResumableLines
from knover.common.writing import explaining_write_errors, sync_to_disk
from knover.config.data_options import BatchOptions
from knover.config.jobs import BUILDS_A_MODEL, DATA_JOBS, INFER, RANK_JOBS
from knover.config.options import Options
from knover.data.batching import batches, chunks
from knover.data.dataset import Example, Reader
from knover.data.stream import record_length
from knover.planning.job_spec import JobSpec, Needs
from knover.planning.plan import Plan
from knover.tasks.table import task_spec

logger = logging.getLogger(__name__)

_BATCHES_SORTED_TOGETHER = 16
_BREAKS = re.compile("[\t\n\v\f\r\x1c-\x1e\x85\u2028\u2029]+")


def run(plan: Plan) -> None:
    from knover.commands.building import build_task, report_cuts

    options = plan.options
    task = build_task(plan)
    ranks, names = task.ranks, options.files.output_names
    output = _open_output(plan) if ranks.is_first else None
    rows = first_row = ranks.broadcast(output.count if output else 0)
    began, step = time.monotonic(), 0
    reader = Reader(plan.data, plan.data.paths)
    windows = (window for window in _windows(map(task.prompt, reader), options.batches) if window.end > first_row)
    with progress_bar("infer", initial=rows, unit="row") as bar, task.precision.autocast():
        for at_once in chunks(windows, plan.degrees.data):
            lines = {}
            all_batches = [examples for window in at_once for examples in window.batches]
            for examples in all_batches[ranks.data_index :: plan.degrees.data]:
                for example, prediction in zip(examples, task.predict(examples), strict=True):
                    if example.dialogue and example.dialogue.sources is not None:
                        prediction["sources"] = list(example.dialogue.sources)
                    lines[example.data_id] = _line(names, example.data_id, prediction)
                bar.update(len(examples) * plan.degrees.data)
                step += 1
                if step % options.run.log_steps == 0:
                    speed = (rows - first_row + len(lines) * plan.degrees.data) / (time.monotonic() - began)
                    logger.info(f"[infer] step: {step}, rows written: {rows}, speed: {speed:.2f} rows/s")
            for found in ranks.gather_data(lines):
                lines |= found
            if output:
                output.append([lines.get(row) or _line(names, row, {}) for row in range(rows, at_once[-1].end)])
            rows = at_once[-1].end
    reader.report()
    report_cuts(task)
    if output:
        output.append([_line(names, skipped, {}) for skipped in range(rows, reader.cursor.data_id)])
        output.finish()
        path = _as_array(output.path, output.count, plan) if options.files.save_name else output.path
        write_resolved_conf(plan)
        logger.info(f"Wrote {counted(output.count, 'row')} to {path} in {time.monotonic() - began:.1f} s.")


class _Window(NamedTuple):
    batches: list[list[Example]]
    end: int
    """The data_id of the first row after this window."""


def _windows(examples: Iterable[Example], options: BatchOptions) -> Iterator[_Window]:
    """Group the rows into batches of similar length, a window of the file at a time.

    The batches do not depend on the number of ranks or on where a run resumed, so neither does the output.
    """
    for in_file_order in chunks(batches(examples, options, record_length), _BATCHES_SORTED_TOGETHER):
        by_length = sorted(chain(*in_file_order), key=record_length)
        yield _Window(list(batches(by_length, options, record_length)), in_file_order[-1][-1].data_id + 1)


def _open_output(plan: Plan) -> ResumableLines:
    save_name = plan.options.files.save_name
    path = Path(plan.options.run.save_path) / (f"{save_name}.txt" if save_name else "inference_output.txt")
    output = ResumableLines(path, signature_of(plan, plan.data.paths))
    output.report("row")
    return output


def _as_array(lines_path: Path, num_rows: int, plan: Plan) -> Path:
    """Turn the finished lines into a [rows, size] array of float64, as Knover's is. A skipped row gets zeros."""
    path = lines_path.with_name(plan.options.files.save_name.removesuffix(".npy") + ".npy")
    partial = path.with_name(f".{path.name}.partial")
    with explaining_write_errors(path), lines_path.open(encoding="utf-8") as lines, partial.open("wb") as file:
        first = next(filter(str.strip, lines), None)
        size = len(json.loads(first)) if first else plan.model.architecture.hidden_size
        np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": (num_rows, size)})
        lines.seek(0)
        for line in lines:
            file.write(np.array(json.loads(line) if line.strip() else [0] * size, "<f8").tobytes())
    sync_to_disk(partial)
    partial.replace(path)
    lines_path.unlink()
    return path


def _check(options: Options, findings: Findings) -> None:
    files = options.files
    if not (files.save_name and options.model.task):
        return
    if Path(files.save_name).name != files.save_name:
        findings.problems.append("save_name is the name of a file in save_path, such as src.npy. Remove its folder.")
    if files.output_name.strip() not in task_spec(options).vector_fields:
        findings.problems.append(f"save_name holds vectors, and output_name is {files.output_name}. Unset one of them.")


def _line(names: Sequence[str], data_id: int, prediction: Mapping[str, object]) -> str:
    """A row that was skipped has no prediction, and gets empty cells."""
    return "\t".join(_cell(data_id if name == "data_id" else prediction.get(name, "")) for name in names) + "\n"


def _cell(value: object) -> str:
    """A value as one cell. JSON escapes tabs and line breaks; in plain text each run of them becomes a space."""
    if isinstance(value, list | dict):
        return _BREAKS.sub(lambda found: json.dumps(found.group())[1:-1], json.dumps(value, ensure_ascii=False))
    return _BREAKS.sub(" ", str(value))


SPEC = JobSpec(
    name="infer",
    summary="Write a reply or a score for each row, into save_path/inference_output.txt.",
    run=run,
    needs=Needs.TRAINED_MODEL,
    kinds=BUILDS_A_MODEL | RANK_JOBS | DATA_JOBS | INFER,
    data_option="infer_file",
    check=_check,
    reading={"numbers_bad_rows": True, "allows_no_rows": True, "needs_labels": False},
)
