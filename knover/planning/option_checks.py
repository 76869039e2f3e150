"""Options that are fine alone but not together."""

import os
import re
from pathlib import Path

from knover.checkpoint.adapter import AdapterCheckpoint
from knover.checkpoint.base import Checkpoint
from knover.common.errors import Findings, did_you_mean
from knover.common.registry import MODELS, TASKS
from knover.config.lora_targets import lora_targets
from knover.config.model_config import ModelConfig
from knover.config.options import SPECS, Options
from knover.config.schema import CHATS, EXPAND, EXPORT, FILE_JOBS, REPLY_JOBS, SCORE_REPLIES
from knover.config.training_options import FROM_THE_DATA
from knover.data.record import KNOWLEDGE_TYPE
from knover.data.stream import pool_sizes
from knover.planning.starting_point import StartingPoint

_FINE_TUNING_RATE = 5e-5
_USUAL_LAYER_DECAY = 0.65
_FEW_TOKENS = 256
_OUTPUTS = (
    "save_path",
    "log_dir",
    "tensorboard_dir",
    "profile_output",
    "out_file",
    "output_file",
    "inference_model_path",
    "report_file",
)
_DATA_OPTIONS = ("train_file", "valid_file", "eval_file", "infer_file")


def with_derived_defaults(options: Options, checkpoint: Checkpoint | None) -> Options:
    """The defaults that depend on other options."""
    derived: dict[str, object] = {}
    if options.loop.max_steps:
        derived["num_epochs"] = 0
    if options.step.layer_scale:
        derived["layer_decay"] = _USUAL_LAYER_DECAY
    if options.schedule.warmup_ratio:
        derived["max_decay_steps"] = FROM_THE_DATA
    if options.parallel.use_sharding and options.parallel.shard_weights:  # or the gathered weights would be kept
        derived["use_recompute"] = True
    if options.model.model:
        derived["task"] = MODELS.facts(options.model.model)["task"]
    options = options.underlay(derived)
    if options.step.train_on_inputs and not options.why_unused("train_on_inputs") and not checkpoint:
        options = options.underlay({"context_attention": "causal"})
    if options.job == "infer" and options.model.task:
        options = options.underlay({"output_name": output_fields(options)[0]})
    return options


def generates(options: Options) -> bool:
    has_generator = bool(options.model.task) and "generated_fields" in TASKS.facts(options.model.task)
    return options.job in REPLY_JOBS and has_generator and options.inference.do_generation


def decodes(options: Options) -> bool:
    """Also true of an evaluation that writes replies beside scoring the given ones."""
    asks = options.evaluation.generation_metrics and not options.why_unused("generation_metrics")
    return asks or generates(options)


def output_fields(options: Options) -> list[str]:
    facts = TASKS.facts(options.model.task)
    return [*facts["generated_fields" if generates(options) else "scored_fields"], "data_id"]


def output_names(options: Options) -> list[str]:
    return [name.strip() for name in options.files.output_name.split(",")]


def has_room_for_knowledge(options: Options, config: ModelConfig) -> bool:
    """Only Knover's records give knowledge a type of its own."""
    return options.is_a("tokenizer", "HuggingFaceTokenizer") or not 0 < config.type_vocab_size <= KNOWLEDGE_TYPE


def check_required(options: Options, may_be_recorded: bool, findings: Findings) -> None:
    """`may_be_recorded`: the checkpoint could not be opened, and might have supplied the model's files."""
    for name, spec in SPECS.items():
        is_missing = spec.required and not options.why_unused(name) and not options[name] and not options.is_given(name)
        if is_missing and not (may_be_recorded and spec.group != "files"):
            others = [other for other in _DATA_OPTIONS if options.is_given(other) and options.why_unused(other)]
            hint = (
                f" {others[0]} is set, but {options.job} does not read it." if others and name in _DATA_OPTIONS else ""
            )
            if name == "vocab_path":
                hint = " For a new model, make a tokenizer from your data with python -m knover.tools.build_tokenizer."
            findings.problems.append(f"{name} is required. {spec.help}{hint}")


def check_options(options: Options, start: StartingPoint, config: ModelConfig | None, findings: Findings) -> None:
    _check_records_and_batches(options, findings)
    _check_outputs(options, findings)
    if options.precision.bf16 == "true" and options.precision.fp16:
        findings.problems.append("bf16=true and fp16=true exclude each other. Keep one.")
    if not options.model.model:
        return
    _check_task(options, start.checkpoint, findings)
    if options.job == "train":
        _check_training(options, start, findings)
        _check_lora(options, start, config, findings)
    for name in ("print_expert_load", "log_expert_load_to_tensorboard"):
        if options[name] and config and not config.num_experts:
            findings.notes.append(f"{name} does not apply: the model has no experts.")
    takes_knowledge = options.records.max_knowledge_len and not options.why_unused("persona")
    if takes_knowledge and config and not has_room_for_knowledge(options, config):
        findings.problems.append(
            f"A persona as knowledge needs a type_vocab_size of 3, unlike {options.model.config_path}. "
            "Set max_knowledge_len=0, and it leads the context."
        )
    if decodes(options):
        _check_decoding(options, config, findings)
    for name in ("system_prompt", "persona"):
        if re.search("[\udc80-\udcff]", options[name]):
            findings.problems.append(f"{name} is not UTF-8 text. Save the conf as UTF-8.")


def check_tool_options(options: Options, findings: Findings) -> None:
    _check_outputs(options, findings)
    if options.job in EXPAND and not options.model.init_params:
        findings.problems.append("param_path is required: the checkpoint whose table is to be resized.")
    if (data_format := options.batches.data_format) in ("numerical", "tokenized"):
        findings.problems.append(f"data_format={data_format}: this tool reads text. Give it the raw files.")
    if options.tools.valid_share + options.tools.test_share >= 1:
        findings.problems.append("valid_share and test_share leave nothing to train on. Lower them.")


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
    if options.job in FILE_JOBS and batches.in_tokens and batches.batch_size < min(records.total_budget, _FEW_TOKENS):
        findings.warnings.append(
            f"batch_size={batches.batch_size} counts tokens, so many batches will hold one example. "
            "To count examples, set in_tokens=false."
        )


def _check_outputs(options: Options, findings: Findings) -> None:
    """Now, rather than when the work is done."""
    target = Path(options.run.save_path)
    makes_a_folder = options.job not in FILE_JOBS | SCORE_REPLIES and not options.why_unused("save_path")
    if makes_a_folder and (not options.is_given("save_path") or (target.is_dir() and any(target.iterdir()))):
        findings.problems.append("save_path must be set to a new or empty folder, so that nothing is overwritten.")
    target = Path(options.files.inference_model_path)
    if options.job in EXPORT and target.is_dir() and any(target.iterdir()):
        findings.problems.append(f"inference_model_path: {target} is not empty. Name a new or empty folder.")
    for name in _OUTPUTS:
        if not options[name] or options.why_unused(name):
            continue
        path, is_file = Path(options[name]), name.endswith("_file")
        existing = next(place for place in (path, *path.parents) if os.path.exists(place))
        if existing.is_dir() == (is_file and existing == path):
            findings.problems.append(
                f"{name}: {existing} is a {'folder' if existing.is_dir() else 'file'}. Choose another path."
            )
        elif not os.access(existing, os.W_OK):
            findings.problems.append(f"{name}: {existing} cannot be written to. Choose another path.")


def _check_task(options: Options, checkpoint: Checkpoint | None, findings: Findings) -> None:
    model, task = options.model.model, options.model.task
    own_task = MODELS.facts(model)["task"]
    if options.job in CHATS and "generated_fields" not in TASKS.facts(own_task):
        findings.problems.append(f"model={model} cannot write replies. Name it in nsp_init_params, beside a generator.")
    elif task and not options.is_a("task", own_task):
        findings.problems.append(f"model={model} does task={own_task}, not {task}. Change one of them.")
    elif task and options.job == "infer":
        fields = output_fields(options)
        for name in output_names(options):
            if name not in fields:
                findings.problems.append(
                    f"output_name: this job has no field {name!r}, only {', '.join(fields)}."
                    + did_you_mean(name, fields)
                )
    if (
        options.is_given("attention_style")
        and options.is_a("task", "DialogGeneration")
        and not options.ranking.nsp_init_params
    ):
        findings.notes.append("attention_style does not apply: there is no NSPModel in this job.")

    trained_as = checkpoint.options.get("context_attention", "bidirectional") if checkpoint else None
    if options.step.train_on_inputs and not options.why_unused("train_on_inputs"):
        if "bidirectional" in (trained_as, options.model.context_attention):
            culprit = f"the weights in {checkpoint} attend" if checkpoint else "context_attention=bidirectional attends"
            findings.problems.append(
                f"train_on_inputs needs a causal context, but {culprit} both ways, so each context token sees the one "
                "that it should predict. Unset train_on_inputs, or train a new model with context_attention=causal."
            )
    elif trained_as and trained_as != options.model.context_attention:
        findings.warnings.append(
            f"context_attention is {options.model.context_attention}, but the weights learnt {trained_as}."
        )


def _check_training(options: Options, start: StartingPoint, findings: Findings) -> None:
    loop, schedule, monitor = options.loop, options.schedule, options.monitor
    metrics = [
        "loss",
        *(
            name
            for name, switch in MODELS.facts(options.model.model)["metrics"].items()
            if not switch or options[switch]
        ),
    ]
    name = loop.eval_metric.removeprefix("-")
    if name not in metrics:
        findings.problems.append(f"eval_metric: this model has no metric {name!r}, only {', '.join(metrics)}.")
    elif loop.eval_metric.startswith("-") == name.endswith("acc") and name != "entropy_loss":
        findings.warnings.append(
            f"eval_metric={loop.eval_metric} keeps the worst model as best. A minus means lower is better."
        )
    is_wrong = {
        "num_epochs=0 needs max_steps, or training never ends.": not (loop.num_epochs or loop.max_steps),
        "max_steps is where the step counter stops, so it must be above start_step.": 0
        < loop.max_steps
        <= loop.start_step,
        "early_stopping_patience needs validation_steps or eval_epoch_interval.": loop.early_stopping_patience
        and not (loop.do_eval and (loop.validation_steps or loop.eval_epoch_interval or loop.evals_per_epoch)),
        "val_set_size and valid_file both give the validation data. Unset one.": loop.val_set_size
        and options.files.valid_file,
        "val_set_size needs text to tell dialogues apart. Set valid_file instead.": loop.val_set_size
        and options.batches.data_format == "numerical",
        "warmup_steps and warmup_ratio say the same thing. Keep one.": schedule.warmup_steps and schedule.warmup_ratio,
        "max_decay_steps includes the warm-up, so it must be at least warmup_steps.": not options.why_unused(
            "max_decay_steps"
        )
        and 0 < schedule.max_decay_steps < schedule.warmup_steps,
        "min_learning_rate is above learning_rate. Lower it.": not options.why_unused("min_learning_rate")
        and schedule.min_learning_rate > schedule.learning_rate,
        "ema_decay and ema_alpha say the same thing. Keep one.": options.step.ema_decay and options.step.ema_alpha,
        "profile_stop_step is before profile_start_step. Raise it.": monitor.profile
        and monitor.profile_stop_step < monitor.profile_start_step,
    }
    findings.problems += [problem for problem, holds in is_wrong.items() if holds]
    if options.is_given("global_norm_spike_threshold") and not options.step.watches_for_spikes:
        findings.notes.append(
            "global_norm_spike_threshold does not apply: not used without use_skip_data_by_global_norm."
        )
    for name in ("local_norm_format", "weight_state_format", "optimizer_state_format"):
        if monitor.monitor_on and "tensorboard" in options[name] and not monitor.tensorboard_dir:
            findings.problems.append(f"{name}={options[name]} needs tensorboard_dir.")
    try:
        re.compile(monitor.monitor_target if monitor.monitor_on else "")
    except re.error as error:
        findings.problems.append(f"monitor_target is not a regular expression: {error}.")
    if not (start.checkpoint or options.model.init_params or options.model.init_checkpoint) and (
        schedule.learning_rate <= _FINE_TUNING_RATE
    ):
        findings.warnings.append(
            f"learning_rate={schedule.learning_rate:g} suits fine-tuning, but this model starts from scratch and will "
            "learn very slowly. Set init_params, or a rate from 1e-4 to 1e-3 with warmup_steps."
        )


def _check_lora(options: Options, start: StartingPoint, config: ModelConfig | None, findings: Findings) -> None:
    checkpoint = start.checkpoint
    if start.resumes and isinstance(checkpoint, AdapterCheckpoint) != bool(options.lora.lora_rank):
        findings.problems.append(
            f"lora_rank must stay as it was in {checkpoint}. To change it, start from init_params."
        )
    if not options.lora.lora_rank:
        return
    if config:
        with findings.collecting():
            lora_targets(options.lora.lora_target_modules, config)
    if not (options.model.init_params or options.model.init_checkpoint or checkpoint):
        findings.problems.append("lora_rank needs trained weights to adapt. Set init_params.")
    if isinstance(checkpoint, AdapterCheckpoint) and checkpoint.options["lora_alpha"] != options.lora.lora_alpha:
        trained_with = checkpoint.options["lora_alpha"]
        findings.problems.append(f"lora_alpha would rescale the adapters of {checkpoint}. Set it to {trained_with:g}.")
    base = checkpoint.base if isinstance(checkpoint, AdapterCheckpoint) else checkpoint
    if base and base.path.resolve().parent == Path(options.run.save_path).resolve():
        findings.problems.append(f"save_path holds {base}, which the adapters will need unchanged. Choose another.")


def _check_decoding(options: Options, config: ModelConfig | None, findings: Findings) -> None:
    ranking, decoding, records = options.ranking, options.decoding, options.records
    if ranking.ranking_score == "nsp_score" and not ranking.nsp_init_params:
        findings.problems.append("ranking_score=nsp_score needs a reranker. Set nsp_init_params.")
    if ranking.nsp_init_params and ranking.ranking_score != "nsp_score":
        findings.warnings.append("The reranker scores the candidates but does not choose. Set ranking_score=nsp_score.")
    is_alone = decoding.num_samples == 1 and decoding.decoding_strategy != "beam_search"
    if ranking.ranking_score == "consensus_score" and is_alone and not options.is_a("model", "Plato"):
        findings.warnings.append("consensus_score has one candidate to choose from. Raise num_samples.")
    if decoding.min_dec_len >= decoding.max_dec_len:
        findings.warnings.append(
            "min_dec_len is not below max_dec_len, so every reply is cut off and counts as unfinished."
        )
    if 0 < decoding.max_total_len <= records.max_src_len + records.max_knowledge_len:
        findings.warnings.append(
            f"max_total_len={decoding.max_total_len} leaves no room for a reply after a long context. "
            "Raise it, or lower max_src_len."
        )
    before_reply = 0 if records.position_style == "relative" else records.max_src_len + records.max_knowledge_len
    if (
        config
        and not decoding.max_total_len
        and 0 < (room := config.max_position_embeddings - before_reply) < decoding.max_dec_len
    ):
        findings.warnings.append(
            f"max_dec_len is {decoding.max_dec_len}, but after the longest context the position table has room for "
            f"{room} tokens. A reply that reaches its end stops there, and counts as unfinished."
        )
