"""The evaluation job."""

import logging
from pathlib import Path

from knover.common.progress import progress_bar
from knover.common.writing import metrics_json, replacing
from knover.data.batching import chunks
from knover.jobs.building import build_task
from knover.jobs.plan import Plan
from knover.jobs.resolved_conf import write_resolved_conf
from knover.tasks.totals import Totals, format_metrics

logger = logging.getLogger(__name__)


def run(plan: Plan) -> None:
    task = build_task(plan)
    totals = Totals()
    step = 0
    batches = progress_bar("evaluate", task.stream(plan.data, shuffled=False))
    for step, at_once in enumerate(chunks(batches, plan.degrees.data), 1):
        task.evaluate(at_once, totals)
        if step % plan.options.run.log_steps == 0:
            logger.info(f"[evaluate] step: {step}, so far {format_metrics(totals.metrics())}")
    logger.info(f"[Evaluation][{step}] {format_metrics(totals.metrics())}")
    if not task.ranks.is_first:
        return
    counts = {"examples_num": totals.counts["examples"], "tokens_num": totals.counts["labels"]}
    path = Path(plan.options.run.save_path) / "evaluation.json"
    with replacing(path) as file:
        file.write(metrics_json(totals.metrics() | counts, indent=2) + "\n")
    write_resolved_conf(plan)
    logger.info(f"Wrote {path}.")
