"""Is B better than A?"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from knover.common.errors import Findings, UserError
from knover.config.options import Options
from knover.config.schema import option
from knover.evaluation.judge_options import JudgeOptions
from knover.planning.job_spec import JobSpec
from knover.planning.plan import ToolPlan
from knover.serving.page.options import PageOptions

if TYPE_CHECKING:
    from knover.evaluation.runs import Run
    from knover.evaluation.tables import Table

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunsOptions:
    """Comparing runs"""

    runs: str = option(
        "",
        "The save_path of each run, as comma-separated [name:]folder. The others are compared with the first. "
        "Required, unless compare is given a feedback_file.",
    )


def run(plan: ToolPlan) -> None:
    if plan.options.of(RunsOptions).runs:
        _compare_runs(plan)
    if feedback_file := plan.options.of(PageOptions).feedback_file:
        from knover.evaluation.votes import vote_tables

        print(*vote_tables(Path(feedback_file)), sep="\n")


def _compare_runs(plan: ToolPlan) -> None:
    from knover.evaluation.provenance import settings_table, warnings_about
    from knover.evaluation.runs import open_runs
    from knover.evaluation.tables import comparison_tables

    first, *others = runs = open_runs(plan.options.of(RunsOptions).runs)
    if not others:
        raise UserError("runs names one run. Name at least two, as in runs=output/a,output/b.")
    for found in runs:
        if not found.rows:
            raise UserError(f"runs: {found.name} has not been evaluated. Name the save_path of an evaluation.")
        for warning in warnings_about(found):
            logger.warning(warning)
    if differences := settings_table(runs):
        print(differences)
    for other in others:
        tables = comparison_tables((first.name, other.name), first.rows, other.rows)
        if not tables:
            raise UserError(
                f"runs: {first.name} and {other.name} have no metric of the same rows. Evaluate both on one file."
            )
        print(*tables, sep="\n")
    for table in judge_tables(plan, runs):
        print(table)


def judge_tables(plan: ToolPlan, runs: Sequence["Run"]) -> list["Table"]:
    """Each run's replies against the first's. Without judge_url there are none, and nothing is sent."""
    options = plan.options.of(JudgeOptions)
    if not options.judge_url:
        return []
    from knover.evaluation.llm_judge import LlmJudge

    writers = [run for run in runs if any(row.response is not None for row in run.rows)]
    if len(writers) < 2:
        raise UserError("judge_url needs two runs with replies. Evaluate them with generation_metrics=true.")
    judge, first = LlmJudge(options), writers[0]
    return [judge.compare((first.name, other.name), first.rows, other.rows) for other in writers[1:]]


def _check(options: Options, findings: Findings) -> None:
    runs, feedback_file = options.of(RunsOptions).runs, options.of(PageOptions).feedback_file
    if not runs and not feedback_file:
        findings.problems.append(
            "runs is required, as in runs=output/a,output/b. To count the chat page's votes instead, set feedback_file."
        )
    if feedback_file and not Path(feedback_file).is_file():
        findings.problems.append(f"feedback_file: there is no file {feedback_file}. Check the path.")
    if options.of(JudgeOptions).judge_url and feedback_file and not runs:
        findings.problems.append("judge_url judges the replies of runs, and not votes. Set runs, or unset it.")


SPEC = JobSpec(
    name="compare",
    summary="Print each metric's difference between evaluated runs, or the win rate in blind votes, with intervals.",
    run=run,
    options=(RunsOptions, JudgeOptions),
    also_takes=("feedback_file",),
    check=_check,
)
