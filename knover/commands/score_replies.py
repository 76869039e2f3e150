"""Evaluating replies that were written earlier, without a model."""

import logging
from dataclasses import dataclass
from pathlib import Path

from knover.commands.corpus import turns_of
from knover.commands.similarity import load_similarity
from knover.common.errors import Findings, UserError
from knover.config.jobs import DATA_JOBS
from knover.config.schema import option
from knover.data.rows import RowReader
from knover.evaluation.leakage import mark_overlaps
from knover.evaluation.replies import read_replies
from knover.evaluation.rows import RowMaker, number_dialogues
from knover.planning.data_plan import reading_of
from knover.planning.job_spec import JobSpec
from knover.planning.option_checks import check_text_data
from knover.planning.plan import ToolPlan
from knover.runtime import device

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RepliesOptions:
    """Scoring replies that were written earlier"""

    replies_file: str = option(
        "",
        "A line for each row of eval_file, with the fields of output_name, such as an inference_output.txt.",
        required=True,
        is_input_path=True,
    )


def run(plan: ToolPlan) -> None:
    from knover.evaluation.summary import SUMMARY_FILE, Summary
    from knover.evaluation.tables import describe

    options = plan.options
    folder, reading = Path(options.run.save_path), reading_of(options)
    if (folder / "resolved_evaluate.conf").exists():
        raise UserError(f"save_path: {folder} has a model's evaluation, which would be lost. Choose another folder.")
    reader = RowReader(plan.paths, reading)
    rows, sources = [], []
    maker = RowMaker()
    for data_id, dialogue in reader.read(lambda *numbered: numbered):
        if dialogue.reply:
            rows.append(maker.make(data_id, dialogue))
            sources.append(reader.source)
        else:
            reader.remarks["rows have no reference, and are not scored"] += 1
    reader.report()
    if not rows:
        raise UserError(f"{reader.name} has no reply to compare with. Name a file that has the references.")
    number_dialogues(rows, sources)
    replies_file = Path(options.of(RepliesOptions).replies_file)
    read_replies(rows, reader.cursor.data_id, replies_file, options.files.output_names)
    if options.evaluation.similarity_model:
        device.start()
        load_similarity(options)(rows)
    if plan.overlap_paths:
        mark_overlaps(rows, turns_of(RowReader(plan.overlap_paths, reading)))
    summary = Summary(rows)
    summary.write(folder, {"examples_num": len(rows)})
    logger.info(f"{describe(summary)}\nWrote {folder / SUMMARY_FILE}.")


def _check_columns(path: Path, columns: set[str], findings: Findings) -> None:
    if "tgt" not in columns:
        findings.problems.append(f"{path} has no tgt column, so there is nothing to compare with. Check its header.")


SPEC = JobSpec(
    name="score_replies",
    summary="Score an existing file of replies against eval_file, into save_path/evaluation.json.",
    run=run,
    kinds=DATA_JOBS,
    options=(RepliesOptions,),
    also_takes=("eval_file", "save_path", "output_name", "overlap_with", "similarity_model"),
    defaults={"output_name": "response"},
    check=check_text_data,
    data_option="eval_file",
    reading={"numbers_bad_rows": True, "allows_open_end": True, "needs_labels": False, "takes_references": True},
    check_columns=_check_columns,
)
