"""The evaluation job."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from knover.commands.corpus import turns_of
from knover.commands.resolved_conf import write_resolved_conf
from knover.commands.similarity import load_similarity
from knover.common.errors import Findings, UserError
from knover.common.progress import progress_bar
from knover.config.job_options import ParallelOptions, RunOptions
from knover.config.jobs import BUILDS_A_MODEL, DATA_JOBS, EVALUATE, RANK_JOBS
from knover.config.options import SPECS, Options
from knover.config.schema import as_text
from knover.data.batching import chunks, sample
from knover.data.dataset import DataSet, Example, Reader, dialogue_of
from knover.data.dialogue import knowledge_text
from knover.data.rows import RowReader
from knover.evaluation.leakage import mark_overlaps
from knover.evaluation.rows import Row, RowMaker, number_dialogues
from knover.planning.job_spec import JobSpec, Needs
from knover.planning.plan import Plan
from knover.retrieval.retriever import Retriever
from knover.tasks.table import task_spec
from knover.tasks.totals import Totals, format_metrics
from knover.tasks.variations import dialogue_as_read

if TYPE_CHECKING:
    from knover.tasks.base import Task

logger = logging.getLogger(__name__)

_WITHOUT_EFFECT_ON_METRICS = (RunOptions, ParallelOptions)
_FROM_THE_CHECKPOINT = ("config_path", "vocab_path", "spm_model_file", "specials_path")


def run(plan: Plan) -> None:
    from knover.commands.building import build_task, report_cuts
    from knover.evaluation.provenance import write_provenance
    from knover.evaluation.summary import SUMMARY_FILE, Summary
    from knover.evaluation.tables import describe

    task = build_task(plan)
    measure_similarity = load_similarity(plan.options)
    all_rows, examples = _read(plan.data)
    rows = list(sample(all_rows, plan.data.most_rows))
    training = RowReader(plan.overlap_paths, plan.data.reading)
    if plan.overlap_paths:
        _check_training_data(plan)
    totals = _losses(plan, task)
    task.measure_rows(rows, examples, totals)
    if task.retriever:
        _measure_search(task.retriever, rows, examples)
    report_cuts(task)
    if not task.ranks.is_first:
        return
    measure_similarity(rows)
    if plan.overlap_paths:
        mark_overlaps(all_rows, turns_of(training, plan.tokenizer))
    summary, folder = Summary(rows), Path(plan.options.run.save_path)
    counts = {"examples_num": totals.counts["examples"]}
    if "labels" in totals.counts:
        counts["tokens_num"] = totals.counts["labels"]
    summary.write(folder, task.metrics(totals) | counts)
    checkpoint = plan.start.checkpoint
    write_provenance(folder, checkpoint.path if checkpoint else None, _settings(plan.options))
    write_resolved_conf(plan)
    logger.info(f"{describe(summary)}\nWrote {folder / SUMMARY_FILE}.")


def _measure_search(retriever: Retriever, rows: Sequence[Row], examples: Sequence[Example]) -> None:
    for row in progress_bar("search", rows, unit="row"):
        dialogue = dialogue_as_read(examples[row.data_id])
        row.document_rank = retriever.rank_of_wanted(dialogue)
        if dialogue.sources is None:
            continue
        # knowledge_f1 is against the passages alone, without any persona or system text.
        row.knowledge = [knowledge_text(source["title"], source["text"]) for source in dialogue.sources]
        row.sources = [{name: source[name] for name in ("id", "score")} for source in dialogue.sources]
        if row.document_rank is not None:
            wanted = {retriever.index.passages[index].id for index in retriever.wanted(dialogue)}
            row.has_document = any(source["id"] in wanted for source in dialogue.sources)


def _settings(options: Options) -> dict[str, str]:
    """The options that can change an evaluation's figures."""
    return {
        name: as_text(options[name])
        for name, spec in SPECS.items()
        if spec.owner not in _WITHOUT_EFFECT_ON_METRICS and name not in _FROM_THE_CHECKPOINT
        if not (options.why_unused(name) or spec.is_secret)
    }


def _check_training_data(plan: Plan) -> None:
    """A bad row should stop the job now, not when the work is done."""
    try:
        for _ in RowReader(plan.overlap_paths, plan.data.reading, is_quiet=True).read(lambda *_: None):
            pass
    except UserError as error:
        raise UserError(f"overlap_with, which must be raw, tokenized or numerical as eval_file is: {error}") from None


def _read(data: DataSet) -> tuple[list[Row], list[Example]]:
    """Read every row, even if only a sample is scored: grouping the rows into dialogues needs them all."""
    reader = Reader(dataclasses.replace(data, most_rows=0), data.paths, is_quiet=True)
    rows, examples, sources = [], [], []
    maker = RowMaker(data.tokenizer.text_of)
    for example in reader:
        example.dialogue = example.dialogue or dialogue_of(example.record, data.tokenizer)
        rows.append(maker.make(example.data_id, example.unplaced or example.dialogue))
        examples.append(example)
        sources.append(reader.rows.source)
    number_dialogues(rows, sources)
    return rows, examples


def _losses(plan: Plan, task: "Task[Any, Any]") -> Totals:
    totals, step = Totals(), 0
    batches = progress_bar("evaluate", task.stream(plan.data, shuffled=False))
    for step, at_once in enumerate(chunks(batches, plan.degrees.data), 1):
        task.evaluate(at_once, totals)
        if step % plan.options.run.log_steps == 0:
            logger.info(f"[evaluate] step: {step}, so far {format_metrics(task.metrics(totals))}")
    logger.info(f"[Evaluation][{step}] {format_metrics(task.metrics(totals))}")
    return totals


def _check(options: Options, findings: Findings) -> None:
    encoder = options.evaluation.similarity_model
    if encoder and not task_spec(options).decodes(options):
        findings.problems.append("similarity_model scores replies that a model writes. Set generation_metrics=true.")
    for name in ("nsp_init_params", "embedding_model"):
        if encoder and options[name] == encoder:
            findings.warnings.append(f"similarity_model is also {name}, so it favours its own choices. Use another.")


SPEC = JobSpec(
    name="evaluate",
    summary="Measure a model's losses on a data set, into save_path/evaluation.json.",
    run=run,
    needs=Needs.MODEL,
    kinds=BUILDS_A_MODEL | RANK_JOBS | DATA_JOBS | EVALUATE,
    check=_check,
    args_variable="eval_args",
    data_option="eval_file",
)
