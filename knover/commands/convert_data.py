"""From one text format to another."""

import logging
from pathlib import Path

from knover.commands.corpus import WritingOptions, read_corpus, write_corpus
from knover.common.errors import counted
from knover.config.jobs import DATA_JOBS
from knover.planning.job_spec import JobSpec
from knover.planning.option_checks import check_text_data
from knover.planning.plan import ToolPlan

logger = logging.getLogger(__name__)

_BY_SUFFIX = {".csv": "csv", ".jsonl": "messages", ".json": "sharegpt"}


def run(plan: ToolPlan) -> None:
    path = Path(plan.options.files.output_file)
    suffix = Path(path.name.removesuffix(".gz")).suffix
    data_format = plan.options.of(WritingOptions).output_format or _BY_SUFFIX.get(suffix, "tsv")
    count = write_corpus((row for _, row in read_corpus(plan, data_format)), data_format, path)
    logger.info(f"Wrote {counted(count, 'row')} to {path}, as {data_format}.")


SPEC = JobSpec(
    name="convert_data",
    summary="Convert data (input_file) to another format (output_file).",
    run=run,
    kinds=DATA_JOBS,
    options=(WritingOptions,),
    also_takes=("input_file", "output_file"),
    check=check_text_data,
    data_option="input_file",
    reading={"use_role": True},
    prints_result=True,
)
