"""Options that are missing, or that are fine alone but not together, in any job."""

import re
from pathlib import Path

from knover.common.errors import Findings, did_you_mean
from knover.common.writing import check_output_path
from knover.config.job_options import FileOptions
from knover.config.jobs import FILE_JOBS, INFER, TRAIN, all_jobs
from knover.config.model_config import ModelConfig
from knover.config.options import SPECS, Options
from knover.data.stream import pool_sizes
from knover.planning.job_spec import job_spec
from knover.planning.model_plan import has_room_for_knowledge
from knover.planning.starting_point import StartingPoint
from knover.planning.training_checks import check_training
from knover.tasks.table import model_spec, task_spec

_FEW_TOKENS = 256
_NEW_TOKENIZER = " For a new model, make a tokenizer from your data with python -m knover.tools.build_tokenizer."


def check_required(options: Options, may_be_recorded: bool, findings: Findings) -> None:
    """`may_be_recorded`: the checkpoint could not be opened, and might have supplied the model's files."""
    data_options = [*dict.fromkeys(job.data_option for job in all_jobs().values() if job.data_option), "valid_file"]
    for name, spec in SPECS.items():
        if not spec.required or options[name] or options.is_given(name) or options.why_unused(name):
            continue
        if may_be_recorded and spec.owner is not FileOptions:
            continue
        problem = f"{name} is required. {spec.help}"
        if name in ("vocab_path", "spm_model_file"):
            problem += _NEW_TOKENIZER
        if name == "valid_file":
            problem += " To hold out a part of train_file, set val_set_size. For no validation, set do_eval=false."
        unread = [other for other in data_options if options.is_given(other) and options.why_unused(other)]
        if name in data_options and unread:
            problem += f" {unread[0]} is set, but {options.job.name} does not read it."
        findings.problems.append(problem)


def check_job(options: Options, findings: Findings) -> None:
    """The checks that need no model."""
    _check_outputs(options, findings)
    job = job_spec(options)
    if job.check:
        job.check(options, findings)


def check_model_job(options: Options, start: StartingPoint, config: ModelConfig | None, findings: Findings) -> None:
    _check_records_and_batches(options, findings)
    if options.precision.bf16 == "true" and options.precision.fp16:
        findings.problems.append("bf16=true and fp16=true exclude each other. Keep one.")
    model, task = model_spec(options), task_spec(options)
    if not model:
        return
    if not options.is_a("task", model.task):
        findings.problems.append(f"model={model.name} does task={model.task}, not {task.name}. Change one of them.")
    elif options.job.does(INFER):
        fields = task.output_fields(options)
        for name in options.files.output_names:
            if name not in fields:
                findings.problems.append(
                    f"output_name: this job has no field {name!r}, only {', '.join(fields)}."
                    + did_you_mean(name, fields)
                )
    task.check(options, start.checkpoint, config, findings)
    model.check(options, start.checkpoint, config, findings)
    if options.job.does(TRAIN):
        check_training(options, start, config, findings)
    takes_knowledge = options.records.max_knowledge_len and not options.why_unused("persona")
    if takes_knowledge and config and not has_room_for_knowledge(options, config):
        findings.problems.append(
            f"A persona as knowledge needs a type_vocab_size of 3, unlike {options.model.config_path}. "
            "Set max_knowledge_len=0, and it leads the context."
        )
    for name in ("system_prompt", "persona"):
        if re.search("[\udc80-\udcff]", options[name]):
            findings.problems.append(f"{name} is not UTF-8 text. Save the conf as UTF-8.")


def check_text_data(options: Options, findings: Findings) -> None:
    """For the tools that read data without a tokenizer."""
    if options.batches.data_format in ("numerical", "tokenized"):
        findings.problems.append(
            f"data_format={options.batches.data_format}: this tool reads text. Give it the raw files."
        )


def check_writes_replies(options: Options, findings: Findings) -> None:
    """For the jobs that hold conversations."""
    model = model_spec(options)
    if model and not task_spec(options).generated_fields:
        remedy = "Name it in nsp_init_params, beside a generator." if model.is_reranker else "Use it with infer."
        findings.problems.append(f"model={model.name} cannot write replies. {remedy}")


def _check_records_and_batches(options: Options, findings: Findings) -> None:
    records, batches = options.records, options.batches
    if options.is_given("max_seq_len") and records.max_seq_len < records.total_budget:
        findings.problems.append(
            f"max_seq_len is {records.max_seq_len}, but max_src_len + max_knowledge_len + max_tgt_len is "
            f"{records.total_budget}. Raise it, or lower them."
        )
    if batches.shuffle_pool_size and pool_sizes(batches)[0] not in (0, batches.shuffle_pool_size):
        findings.notes.append(
            f"shuffle_pool_size does not apply: not used with sort_pool_size={batches.sort_pool_size}."
        )
    if records.max_knowledge_len == 1:
        findings.problems.append("max_knowledge_len must be 0, or at least 2 for BOS and EOS.")
    if (
        options.job.does(FILE_JOBS)
        and batches.in_tokens
        and batches.batch_size < min(records.total_budget, _FEW_TOKENS)
    ):
        findings.warnings.append(
            f"batch_size={batches.batch_size} counts tokens, so many batches will hold one example. "
            "To count examples, set in_tokens=false."
        )


def _check_outputs(options: Options, findings: Findings) -> None:
    """Find out now, and not when the work is done, that a result cannot be written."""
    folder = Path(options.run.save_path)
    if job_spec(options).writes_new_folder:
        is_in_use = folder.is_dir() and any(folder.iterdir())
        if is_in_use or not options.is_given("save_path"):
            findings.problems.append("save_path must be set to a new or empty folder, so that nothing is overwritten.")
    for name, spec in SPECS.items():
        if spec.is_output_path and options[name] and not options.why_unused(name):
            check_output_path(name, Path(options[name]), findings)
