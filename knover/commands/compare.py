"""Is B better than A?"""

from knover.common.errors import UserError
from knover.evaluation.runs import open_runs
from knover.evaluation.tables import comparison_tables
from knover.planning.plan import ToolPlan


def run(plan: ToolPlan) -> None:
    first, *others = runs = open_runs(plan.options.evaluation.runs)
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
