"""Training options that are fine alone, but not together."""

import re
from pathlib import Path

from knover.checkpoint.adapter import AdapterCheckpoint
from knover.common.errors import Findings
from knover.common.registry import MODELS, TASKS
from knover.config.lora_targets import lora_targets
from knover.config.model_config import ModelConfig
from knover.config.options import Options
from knover.config.training_options import parse_layers
from knover.planning.starting_point import StartingPoint
from knover.tasks.spec import Metric
from knover.tasks.table import model_spec, task_spec

_FINE_TUNING_RATE = 5e-5


def check_training(options: Options, start: StartingPoint, config: ModelConfig | None, findings: Findings) -> None:
    _check_eval_metric(options, findings)
    _check_length_and_validation(options, findings)
    _check_step(options, start, findings)
    _check_offloading(options, config, findings)
    _check_monitoring(options, config, findings)
    _check_lora(options, start, config, findings)


def declared_metrics(options: Options) -> dict[str, Metric]:
    """The metrics that the specs promise. A plugin may report more."""
    model, task = model_spec(options), task_spec(options)
    of_the_model = [metric for metric in (model.metrics if model else ()) if metric.name not in task.drops_metrics]
    metrics = [Metric("loss", "lower"), *of_the_model, *task.metrics]
    return {metric.name: metric for metric in metrics if not options.why_unmet(metric.when)}


def _check_eval_metric(options: Options, findings: Findings) -> None:
    metrics, value = declared_metrics(options), options.loop.eval_metric
    name, model = value.removeprefix("-"), model_spec(options)
    if name not in metrics:
        is_plugin = TASKS.is_plugin(options.model.task) or (model and MODELS.is_plugin(model.name))
        if not is_plugin:  # training checks a plugin's metric on the first validation batch
            findings.problems.append(f"eval_metric: this model has no metric {name!r}, only {', '.join(metrics)}.")
    elif metrics[name].better == ("higher" if value.startswith("-") else "lower"):
        findings.warnings.append(f"eval_metric={value} keeps the worst model as best. A minus means lower is better.")


def _check_length_and_validation(options: Options, findings: Findings) -> None:
    loop, problems = options.loop, findings.problems
    if not (loop.num_epochs or loop.max_steps):
        problems.append("num_epochs=0 needs max_steps, or training never ends.")
    if 0 < loop.max_steps <= loop.start_step:
        problems.append("max_steps is where the step counter stops, so it must be above start_step.")
    intervals = (loop.validation_steps, loop.validation_steps_ratio, loop.eval_epoch_interval, loop.evals_per_epoch)
    validates = loop.do_eval and any(intervals)
    if loop.early_stopping_patience and not validates:
        problems.append("early_stopping_patience needs validation_steps or eval_epoch_interval.")
    if loop.val_set_size and options.files.valid_file:
        problems.append("val_set_size and valid_file both give the validation data. Unset one.")
    if loop.val_set_size and options.batches.data_format == "numerical":
        problems.append("val_set_size needs text to tell dialogues apart. Set valid_file instead.")


def _check_step(options: Options, start: StartingPoint, findings: Findings) -> None:
    schedule, problems = options.schedule, findings.problems
    if schedule.warmup_steps and schedule.warmup_ratio:
        problems.append("warmup_steps and warmup_ratio say the same thing. Keep one.")
    if not options.why_unused("max_decay_steps") and 0 < schedule.max_decay_steps < schedule.warmup_steps:
        problems.append("max_decay_steps includes the warm-up, so it must be at least warmup_steps.")
    if not options.why_unused("min_learning_rate") and schedule.min_learning_rate > schedule.learning_rate:
        problems.append("min_learning_rate is above learning_rate. Lower it.")
    if schedule.warmup_lr_init and not (schedule.warmup_steps or schedule.warmup_ratio):
        findings.notes.append("warmup_lr_init does not apply: not used without warmup_steps or warmup_ratio.")
    elif schedule.warmup_lr_init > schedule.learning_rate:
        problems.append("warmup_lr_init is above learning_rate, which the warm-up rises to. Lower it.")
    if options.step.ema_decay and options.step.ema_alpha:
        problems.append("ema_decay and ema_alpha say the same thing. Keep one.")
    if options.is_given("global_norm_spike_threshold") and not options.step.watches_for_spikes:
        findings.notes.append(
            "global_norm_spike_threshold does not apply: not used without use_skip_data_by_global_norm."
        )
    has_weights = start.checkpoint or options.model.init_params or options.model.init_checkpoint
    if not has_weights and schedule.learning_rate <= _FINE_TUNING_RATE:
        findings.warnings.append(
            f"learning_rate={schedule.learning_rate:g} suits fine-tuning, but this model starts from scratch and will "
            "learn very slowly. Set init_params, or a rate from 1e-4 to 1e-3 with warmup_steps."
        )


def _check_offloading(options: Options, config: ModelConfig | None, findings: Findings) -> None:
    if not (options.step.activation_offloading and options.step.offload_layers):
        return
    try:
        last = max(layers[-1] for layers in parse_layers(options.step.offload_layers))
    except ValueError as error:
        findings.problems.append(f"offload_layers: {error}")
        return
    if config and last >= config.num_hidden_layers:
        findings.problems.append(
            f"offload_layers names layer {last}, but the model's are 0 to {config.num_hidden_layers - 1}. Leave it out."
        )


def _check_monitoring(options: Options, config: ModelConfig | None, findings: Findings) -> None:
    monitor = options.monitor
    if monitor.profile and monitor.profile_stop_step < monitor.profile_start_step:
        findings.problems.append("profile_stop_step is before profile_start_step. Raise it.")
    for name in ("print_expert_load", "log_expert_load_to_tensorboard"):
        if options[name] and config and not config.num_experts:
            findings.notes.append(f"{name} does not apply: the model has no experts.")
    if not monitor.monitor_on:
        return
    for name in ("local_norm_format", "weight_state_format", "optimizer_state_format"):
        if "tensorboard" in options[name] and not monitor.tensorboard_dir:
            findings.problems.append(f"{name}={options[name]} needs tensorboard_dir.")
    try:
        re.compile(monitor.monitor_target)
    except re.error as error:
        findings.problems.append(f"monitor_target is not a regular expression: {error}.")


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
