"""Writing the HTML report."""

import logging
from dataclasses import dataclass
from pathlib import Path

from knover.commands.compare import RunsOptions, judge_tables
from knover.common.errors import Findings
from knover.common.writing import replacing
from knover.config.options import Options
from knover.config.schema import option
from knover.evaluation.judge_options import JudgeOptions
from knover.planning.job_spec import JobSpec
from knover.planning.plan import ToolPlan

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReportOptions:
    """The report"""

    report_file: str = option("report.html", "The page to write.", is_output_path=True)


def run(plan: ToolPlan) -> None:
    from knover.evaluation.report import render
    from knover.evaluation.runs import open_runs

    options = plan.options.of(ReportOptions)
    runs = open_runs(plan.options.of(RunsOptions).runs)
    page = render(runs, judge_tables(plan, runs))
    with replacing(Path(options.report_file)) as file:
        file.write(page)
    logger.info(f"Wrote {options.report_file}.")


def _check(options: Options, findings: Findings) -> None:
    if not options.of(RunsOptions).runs:
        findings.problems.append("runs is required: the save_path of each run, as in runs=output/a,output/b.")


SPEC = JobSpec(
    name="report",
    summary="Write one HTML page about some runs: curves, metrics, comparisons and replies.",
    run=run,
    options=(RunsOptions, ReportOptions, JudgeOptions),
    check=_check,
)
