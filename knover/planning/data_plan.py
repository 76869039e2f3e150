"""A job's data files, found and checked by their first rows."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from knover.common.errors import Findings, UserError
from knover.config.jobs import MODEL_JOBS, RECORD_JOBS, SCORED_JOBS, TRAIN
from knover.config.model_config import ModelConfig
from knover.config.options import Options
from knover.data.dataset import DataSet
from knover.data.dialogue import DOCUMENT_IDS, Dialogue
from knover.data.files import DEFAULT_TAG, expand, split_tagged
from knover.data.formats.base import Reading
from knover.data.formats.detection import open_format
from knover.data.holdout import hold_out
from knover.data.parsing.names import names_for
from knover.data.rows import RowReader
from knover.data.tokenizers.base import Tokenizer
from knover.planning.job_spec import job_spec
from knover.planning.model_plan import has_room_for_knowledge
from knover.tasks.table import task_spec

MAIN = "train"
"""The key of a job's own data, a name that no validation tag can have."""
_FILES_INSPECTED_AT_LEAST = 50


def plan_files(
    options: Options, config: ModelConfig | None, folders: Sequence[Path], findings: Findings
) -> dict[str, list[Path]]:
    """The job's own files under MAIN, and the validation files under their tags."""
    named = []
    if (option := job_spec(options).data_option) and options[option]:
        named.append((option, MAIN, options[option]))
    if options.files.valid_file and not options.why_unused("valid_file"):
        with findings.collecting():
            tagged = split_tagged(options.files.valid_file, folders)
            named += [("valid_file", tag, value) for tag, value in tagged]
            if DEFAULT_TAG not in dict(tagged):
                findings.notes.append(
                    f"valid_file has no set tagged {DEFAULT_TAG}, so {tagged[0][0]} picks the best model."
                )
    files: dict[str, list[Path]] = defaultdict(list)
    reading = reading_of(options)
    try:
        names_for(reading.field_names, reading.role_names, reading.task_columns)
    except UserError as error:
        findings.problems += error.problems
        return files
    try:
        "".encode(reading.encoding or "utf-8")
    except (LookupError, ValueError):
        findings.problems.append(f"encoding: there is none called {reading.encoding!r}. Try gbk, shift_jis or cp1252.")
        return files
    for option, tag, value in named:
        with findings.collecting():
            files[tag] += expand(option, value, options.batches.file_format, folders, reading.encoding)
    output = Path(options.files.output_file)
    if output.is_file() and any(output.samefile(path) for path in files.get(MAIN, ())):
        findings.problems.append(f"output_file: {output} is the input, which would be lost. Choose another path.")
    for index, path in enumerate(dict.fromkeys(path for paths in files.values() for path in paths)):
        if findings.problems and index >= _FILES_INSPECTED_AT_LEAST:  # the job cannot start, so say so soon
            break
        with findings.collecting():
            _check_columns(path, open_format(path, reading).inspect(findings), options, config, findings)
    return files


def plan_overlap_files(options: Options, folders: Sequence[Path], findings: Findings) -> list[Path]:
    if value := options.evaluation.overlap_with:
        with findings.collecting():
            return expand("overlap_with", value, options.batches.file_format, folders, options.batches.encoding)
    return []


def data_sets(
    options: Options, tokenizer: Tokenizer, config: ModelConfig | None, files: Mapping[str, list[Path]]
) -> dict[str, DataSet]:
    sets = {tag: _data_set(options, tokenizer, config, paths, tag == MAIN) for tag, paths in files.items()}
    if options.loop.val_set_size and not options.why_unused("val_set_size"):
        held_out = sets[DEFAULT_TAG] = _data_set(options, tokenizer, config, files[MAIN], is_main=False)
        sources = hold_out(files[MAIN], held_out.reading, options.loop.val_set_size)
        held_out.keeps, sets[MAIN].keeps = sources.__contains__, lambda source: source not in sources
    return sets


def _data_set(
    options: Options, tokenizer: Tokenizer, config: ModelConfig | None, paths: list[Path], is_main: bool
) -> DataSet:
    task, step = task_spec(options), options.step
    builder = task.builder_factory(options)(tokenizer, options.records)
    reading = dataclasses.replace(reading_of(options), bos_id=tokenizer.bos_id, abilities=builder.abilities)
    is_learnt, is_chat = is_main and options.job.does(TRAIN), tokenizer.record_style == "chat"
    learns_every_reply = is_learnt and task.generated_fields and not task.needs_preferences
    if learns_every_reply and (step.train_on_inputs or (is_chat and not step.last_turn_only)):
        reading = dataclasses.replace(reading, teachable_replies=builder.teachable_replies, joins_table_rows=is_chat)
    most_rows = 0 if is_learnt or not options.job.does(SCORED_JOBS) else options.batches.max_eval_rows
    needs_replies = options.job.does(MODEL_JOBS) and task.has_replies and task.reads_replies(options)
    return DataSet(
        paths,
        reading,
        tokenizer,
        options.records,
        config,
        needs_replies,
        most_rows,
        make_builder=task.builder_factory(options),
        label_of=task.label_reader(options),
    )


def reading_of(options: Options) -> Reading:
    batches, task, is_scored = options.batches, task_spec(options), options.job.does(SCORED_JOBS)
    writes_replies = bool(task.generated_fields) and not task.needs_preferences
    reading = Reading(
        batches.data_format,
        batches.encoding,
        use_role=options.records.use_role,
        reply_turns=batches.reply_turns,
        skip_bad_rows=batches.skip_bad_rows,
        allows_open_end=not task.reads_replies(options),
        needs_labels=task.uses_labels,
        skips_bad_replies=writes_replies and is_scored,
        takes_references=writes_replies and not options.job.does(TRAIN),
        uses_rejected=bool(task.name) and task.uses_labels and is_scored,
        needs_preferences=task.needs_preferences if is_scored else "",
        field_names=batches.field_names,
        role_names=batches.role_names,
        task_columns=(*task.columns, DOCUMENT_IDS) if options.retrieval.documents and is_scored else task.columns,
        has_replies=task.has_replies,
    )
    return dataclasses.replace(reading, **job_spec(options).reading)


def training_rows(options: Options, folders: Sequence[Path]) -> Iterator[Dialogue]:
    """The text of train_file, for a task that works out an option from it. Bad files and rows are reported later."""
    reading = dataclasses.replace(reading_of(options), skip_bad_rows=True)
    with suppress(UserError, LookupError):
        paths = expand("train_file", options.files.train_file, options.batches.file_format, folders, reading.encoding)
        for row in RowReader(paths, reading, is_quiet=True).read(lambda _, row: row):
            if isinstance(row, Dialogue):
                yield row


def _check_columns(
    path: Path, columns: set[str], options: Options, config: ModelConfig | None, findings: Findings
) -> None:
    job, task = job_spec(options), task_spec(options)
    if job.check_columns:
        job.check_columns(path, columns, findings)
    if not job.does(RECORD_JOBS):
        return
    needed = task.needed_columns(options) if task.name and job.does(MODEL_JOBS) else set()
    for column in sorted(needed - columns):
        findings.problems.append(f"{path} has no {column} column, which this job needs. Check its header.")
    if "src" not in columns | needed and not task.vector_fields:
        findings.warnings.append(f"{path} has no src column, so its replies have no context.")

    if "knowledge" not in columns:
        return
    if not options.records.max_knowledge_len and options.is_given("max_knowledge_len"):
        findings.warnings.append(f"{path}: the knowledge column is left out, as max_knowledge_len=0 asks.")
        return
    if not options.records.max_knowledge_len:
        findings.problems.append(
            f"{path} has a knowledge column that would be ignored. "
            "Set max_knowledge_len: a budget, or 0 to leave it out."
        )
    if config and not has_room_for_knowledge(options, config):
        findings.problems.append(
            f"{path} has a knowledge column, but {options.model.config_path} has no type embedding for it. "
            "Use a model whose type_vocab_size is 3."
        )
