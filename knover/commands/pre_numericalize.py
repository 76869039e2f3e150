"""Raw or tokenized data to numerical data."""

import logging
from pathlib import Path

from knover.common.errors import Findings
from knover.common.writing import replacing
from knover.config.jobs import CHECKPOINT_JOBS, DATA_JOBS, RECORD_JOBS, TOKENIZER_JOBS
from knover.data.formats.numerical import format_record
from knover.planning.job_spec import JobSpec, Needs
from knover.planning.plan import Plan

logger = logging.getLogger(__name__)


def run(plan: Plan) -> None:
    with replacing(Path(plan.options.files.output_file)) as file:
        file.writelines(format_record(example.record) + "\n" for example in plan.data)
    logger.info(f"Wrote {plan.options.files.output_file}.")


def _check_columns(path: Path, columns: set[str], findings: Findings) -> None:
    if "label" in columns:
        findings.problems.append(f"{path} has a label column, which numerical data cannot hold. Use pre_tokenize.")


SPEC = JobSpec(
    name="pre_numericalize",
    summary="Convert raw or tokenized data to numerical data.",
    run=run,
    needs=Needs.TOKENIZER,
    kinds=CHECKPOINT_JOBS | TOKENIZER_JOBS | RECORD_JOBS | DATA_JOBS,
    also_takes=("input_file", "output_file"),
    data_option="input_file",
    check_columns=_check_columns,
    prints_result=True,
)
