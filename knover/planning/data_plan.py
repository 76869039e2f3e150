"""A job's data files, found and checked by their first rows."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from knover.common.errors import Findings
from knover.common.reading import read_entries
from knover.common.registry import TASKS
from knover.config.model_config import ModelConfig
from knover.config.options import Options
from knover.config.schema import BUILD_TOKENIZER, INFER, SCORE_REPLIES, SCORED_JOBS, TEXT_TOOLS, TOOLS
from knover.data.builders.choice import make_builder
from knover.data.dataset import DataSet
from knover.data.files import DEFAULT_TAG, expand, split_tagged
from knover.data.formats.base import Reading
from knover.data.formats.detection import open_format
from knover.data.holdout import hold_out
from knover.data.tokenizers.base import Tokenizer
from knover.planning.option_checks import generates, has_room_for_knowledge

MAIN = "train"
"""The key of a job's own data, a name that no validation tag can have."""
MAIN_OPTIONS = {
    "train": "train_file",
    "evaluate": "eval_file",
    "infer": "infer_file",
    "score_replies": "eval_file",
} | dict.fromkeys(TOOLS | TEXT_TOOLS, "input_file")
_FILES_INSPECTED_AT_LEAST = 50


def plan_files(
    options: Options, config: ModelConfig | None, folders: Sequence[Path], findings: Findings
) -> dict[str, list[Path]]:
    """The job's own files under MAIN, and the validation files under their tags."""
    named = []
    if (option := MAIN_OPTIONS.get(options.job)) and options[option]:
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
        "".encode(reading.encoding or "utf-8")
    except (LookupError, ValueError):
        findings.problems.append(f"encoding: there is none called {reading.encoding!r}. Try gbk, shift_jis or cp1252.")
        return files
    for name, entry in (("in_file", "opening"), ("persona_file", "persona")):
        with findings.collecting():
            if options[name] and not read_entries(Path(options[name]), reading.encoding):
                findings.problems.append(f"{name}: {options[name]} is empty. Write one {entry} on each line.")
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
    reading = dataclasses.replace(reading_of(options), bos_id=tokenizer.bos_id)
    is_learnt, is_chat, step = is_main and options.job == "train", tokenizer.record_style == "chat", options.step
    if is_learnt and (step.train_on_inputs or (is_chat and not step.last_turn_only)):
        turns_kept = make_builder(tokenizer, options.records).turns_kept
        reading = dataclasses.replace(reading, turns_kept=turns_kept, learns_both_speakers=not is_chat)
    most_rows = 0 if is_learnt or options.job not in SCORED_JOBS else options.batches.max_eval_rows
    return DataSet(paths, reading, tokenizer, options.records, config, needs_replies(options), most_rows)


def reading_of(options: Options) -> Reading:
    batches = options.batches
    return Reading(
        batches.data_format,
        batches.encoding,
        use_role=options.records.use_role or options.job in TEXT_TOOLS | {"pre_tokenize"},
        reply_turns=batches.reply_turns,
        skip_bad_rows=batches.skip_bad_rows,
        numbers_bad_rows=options.job in INFER | SCORE_REPLIES,
        allows_open_end=generates(options) or options.job in BUILD_TOKENIZER | SCORE_REPLIES,
        needs_labels=options.job not in INFER | BUILD_TOKENIZER | SCORE_REPLIES and not _ignores_labels(options),
    )


def _ignores_labels(options: Options) -> bool:
    return bool(options.model.task) and not TASKS.facts(options.model.task).get("uses_labels")


def needs_replies(options: Options) -> bool:
    return options.job not in TOOLS and not generates(options)


def _check_columns(
    path: Path, columns: set[str], options: Options, config: ModelConfig | None, findings: Findings
) -> None:
    if options.job in SCORE_REPLIES and "tgt" not in columns:
        findings.problems.append(f"{path} has no tgt column, so there is nothing to compare with. Check its header.")
    if options.job in TEXT_TOOLS | SCORE_REPLIES | {"pre_tokenize"}:
        return
    needed = {"src"} if generates(options) else set()
    if options.model.task and (needs_replies(options) or options.inference.tgt_as_prefix):
        needed.add("tgt")
    for column in sorted(needed - columns):
        findings.problems.append(f"{path} has no {column} column, which this job needs. Check its header.")
    if "src" not in columns | needed:
        findings.warnings.append(f"{path} has no src column, so its replies have no context.")

    if "label" in columns and options.job == "pre_numericalize":
        findings.problems.append(f"{path} has a label column, which numerical data cannot hold. Use pre_tokenize.")
    elif "label" in columns and _ignores_labels(options):
        findings.warnings.append(
            f"{path}: {options.model.task} does not use the label column, and takes every row as right."
        )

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
