"""The inference job: one line of output for each row of input."""

import json
import logging
import re
import time
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

import paddle

from knover.common.progress import progress_bar
from knover.common.writing import replacing
from knover.data.batching import batches, chunks
from knover.data.dataset import Reader
from knover.data.stream import record_length
from knover.jobs.building import build_task, report_cuts
from knover.jobs.option_checks import output_names
from knover.jobs.plan import Plan
from knover.jobs.resolved_conf import write_resolved_conf

logger = logging.getLogger(__name__)

_BATCHES_SORTED_TOGETHER = 16
_BREAKS = re.compile("[\t\n\v\f\r\x1c-\x1e\x85\u2028\u2029]+")


def run(plan: Plan) -> None:
    options = plan.options
    task = build_task(plan)
    names = output_names(options)
    path = Path(options.run.save_path) / "inference_output.txt"
    began, rows, step = time.monotonic(), 0, 0
    reader = Reader(plan.data, plan.data.paths)
    with replacing(path) as file, progress_bar("infer", unit="row") as bar, paddle.no_grad(), task.precision.autocast():
        in_file_order = batches(map(task.prompt, reader), options.batches, record_length)
        for window in chunks(in_file_order, _BATCHES_SORTED_TOGETHER):
            lines = {}
            for examples in batches(sorted(chain(*window), key=record_length), options.batches, record_length):
                for example, prediction in zip(examples, task.predict(examples), strict=True):
                    lines[example.data_id] = _line(names, example.data_id, prediction)
                bar.update(len(examples))
                step += 1
                if step % options.run.log_steps == 0:
                    speed = (rows + len(lines)) / (time.monotonic() - began)
                    logger.info(f"[infer] step: {step}, rows: {rows + len(lines)}, speed: {speed:.2f} rows/s")
            file.writelines(lines.get(row) or _line(names, row, {}) for row in range(rows, max(lines) + 1))
            rows = max(lines) + 1
        file.writelines(_line(names, skipped, {}) for skipped in range(rows, reader.cursor.data_id))
    reader.report()
    report_cuts(task)
    write_resolved_conf(plan)
    logger.info(f"Wrote {reader.cursor.data_id:,} rows to {path} in {time.monotonic() - began:.1f} s.")


def _line(names: Sequence[str], data_id: int, prediction: Mapping[str, object]) -> str:
    """A row that was skipped has no prediction, and gets empty cells."""
    return "\t".join(_cell(data_id if name == "data_id" else prediction.get(name, "")) for name in names) + "\n"


def _cell(value: object) -> str:
    """On one line and without tabs. JSON escapes them; in plain text each run of them becomes a space."""
    if isinstance(value, list):
        return _BREAKS.sub(lambda found: json.dumps(found.group())[1:-1], json.dumps(value, ensure_ascii=False))
    return _BREAKS.sub(" ", str(value))
