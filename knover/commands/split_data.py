"""A corpus into training, validation and test files."""

import logging
from dataclasses import dataclass
from pathlib import Path

from knover.commands.corpus import WritingOptions, read_corpus, write_corpus
from knover.common.errors import Findings, UserError, counted
from knover.common.writing import new_folder
from knover.config.jobs import DATA_JOBS
from knover.config.options import Options
from knover.config.schema import option
from knover.data.formats.detection import format_name, open_format
from knover.data.formats.tsv import TableOfRecords
from knover.data.splitting import assign_groups, related_rows
from knover.planning.data_plan import reading_of
from knover.planning.job_spec import JobSpec
from knover.planning.option_checks import check_text_data
from knover.planning.plan import ToolPlan

logger = logging.getLogger(__name__)

_SUFFIXES = {"tsv": "tsv", "csv": "csv", "messages": "jsonl", "sharegpt": "json", "alpaca": "json"}


@dataclass(frozen=True)
class SplitOptions:
    """Splitting data"""

    valid_share: float = option(0.05, "The share of the rows for validation.", at_least=0, below=1)
    test_share: float = option(0.05, "The share of the rows for testing.", at_least=0, below=1)


def run(plan: ToolPlan) -> None:
    options, shares = plan.options, plan.options.of(SplitOptions)
    data_format = options.of(WritingOptions).output_format or _own_format(plan)
    sources, rows = zip(*read_corpus(plan, data_format, keeps_reply_lists=True), strict=True)
    groups = related_rows(rows, sources)
    parts = assign_groups(groups, {"valid": shares.valid_share, "test": shares.test_share}, options.run.random_seed)
    if empty := [name for name, indices in parts.items() if not indices]:
        raise UserError(
            f"{options.files.input_file} has {counted(len(groups), 'unrelated dialogue')}, which leaves "
            f"{empty[0]} empty. Add data, or change valid_share and test_share."
        )
    names = {part: f"{part}.{_SUFFIXES.get(data_format, 'txt')}" for part in parts}
    with new_folder(Path(options.run.save_path)) as folder:
        for part, indices in parts.items():
            write_corpus([rows[index] for index in indices], data_format, folder / names[part])
    sizes = ", ".join(f"{names[part]} ({counted(len(indices), 'row')})" for part, indices in parts.items())
    found = f"{counted(len(rows), 'row')} in {counted(len(groups), 'unrelated dialogue')}"
    logger.info(f"{found}. Wrote {sizes} in {options.run.save_path}.")


def _own_format(plan: ToolPlan) -> str:
    path, reading = plan.paths[0], reading_of(plan.options)
    if isinstance(open_format(path, reading), TableOfRecords):  # Knover's table may have no place for its columns
        return "messages"
    return "csv" if ".csv" in path.suffixes else format_name(path, reading)


def _check(options: Options, findings: Findings) -> None:
    check_text_data(options, findings)
    shares = options.of(SplitOptions)
    if shares.valid_share + shares.test_share >= 1:
        findings.problems.append("valid_share and test_share leave nothing to train on. Lower them.")


SPEC = JobSpec(
    name="split_data",
    summary="Split a corpus (input_file) by dialogue into train, valid and test files (in save_path).",
    run=run,
    kinds=DATA_JOBS,
    options=(SplitOptions, WritingOptions),
    also_takes=("input_file", "save_path", "random_seed"),
    check=_check,
    data_option="input_file",
    reading={"use_role": True},
    writes_new_folder=True,
)
