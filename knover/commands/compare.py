"""Is B better than A?"""

from dataclasses import dataclass

from knover.common.errors import UserError
from knover.config.schema import option
from knover.planning.job_spec import JobSpec
from knover.planning.plan import ToolPlan


@dataclass(frozen=True)
class RunsOptions:
    """Comparing runs"""

    runs: str = option(
        "",
        "The save_path of each run, as comma-separated [name:]folder. The others are compared with the first.",
        required=True,
    )


def run(plan: ToolPlan) -> None:
    from knover.evaluation.runs import open_runs
    from knover.evaluation.tables import comparison_tables

    first, *others = runs = open_runs(plan.options.of(RunsOptions).runs)
    if not others:
        raise UserError("runs names one run. Name at least two, as in runs=output/a,output/b.")
    for found in runs:
        if not found.rows:
            raise UserError(f"runs: {found.name} has not been evaluated. Name the save_path of an evaluation.")
    for other in others:
        tables = comparison_tables((first.name, other.name), first.rows, other.rows)
        if not tables:
            raise UserError(
                f"runs: {first.name} and {other.name} have no metric of the same rows. Evaluate both on one file."
            )
        print(*tables, sep="\n")


SPEC = JobSpec(
    name="compare",
    summary="Print each metric's difference between evaluated runs, with its interval.",
    run=run,
    options=(RunsOptions,),
)
