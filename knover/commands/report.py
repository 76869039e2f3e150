"""Writing the HTML report."""

import logging
from pathlib import Path

from knover.common.writing import replacing
from knover.evaluation.report import render
from knover.evaluation.runs import open_runs
from knover.planning.plan import ToolPlan

logger = logging.getLogger(__name__)


def run(plan: ToolPlan) -> None:
    options = plan.options.evaluation
    page = render(open_runs(options.runs))
    with replacing(Path(options.report_file)) as file:
        file.write(page)
    logger.info(f"Wrote {options.report_file}.")
