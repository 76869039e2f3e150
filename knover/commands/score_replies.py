"""Evaluating replies that were written earlier, without a model."""

import logging
from pathlib import Path

from knover.commands.corpus import turns_of
from knover.common.errors import UserError
from knover.data.rows import RowReader
from knover.evaluation.leakage import mark_overlaps
from knover.evaluation.replies import read_replies
from knover.evaluation.rows import Row, number_dialogues
from knover.evaluation.summary import SUMMARY_FILE, Summary
from knover.evaluation.tables import describe
from knover.planning.data_plan import reading_of
from knover.planning.option_checks import output_names
from knover.planning.plan import ToolPlan

logger = logging.getLogger(__name__)


def run(plan: ToolPlan) -> None:
    options = plan.options.underlay({"output_name": "response"})
    folder, reading = Path(options.run.save_path), reading_of(options)
    if (folder / "resolved_evaluate.conf").exists():
        raise UserError(f"save_path: {folder} has a model's evaluation, which would be lost. Choose another folder.")
    reader = RowReader(plan.paths, reading)
    rows, sources = [], []
    for data_id, dialogue in reader.read(lambda *numbered: numbered):
        if dialogue.reply:
            rows.append(Row.of(data_id, dialogue))
            sources.append(reader.source)
        else:
            reader.remarks["rows have no reference, and are not scored"] += 1
    reader.report()
    if not rows:
        raise UserError(f"{reader.name} has no reply to compare with. Name a file that has the references.")
    number_dialogues(rows, sources)
    replies_file = Path(options.evaluation.replies_file)
    read_replies(rows, reader.cursor.data_id, replies_file, output_names(options), reading.encoding)
    if plan.overlap_paths:
        mark_overlaps(rows, turns_of(RowReader(plan.overlap_paths, reading)))
    summary = Summary(rows)
    summary.write(folder, {"examples_num": len(rows)})
    logger.info(f"{describe(summary)}\nWrote {folder / SUMMARY_FILE}.")
