"""Giving each option its one value. This is the only place that knows which source outranks which."""

import dataclasses
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from knover.checkpoint.base import Checkpoint
from knover.checkpoint.hugging_face.folder import HuggingFaceFolder
from knover.common.errors import Findings, UserError
from knover.common.registry import MODELS, TASKS, TOKENIZERS
from knover.config.data_options import TokenizerOptions
from knover.config.jobs import MODEL_JOBS, SCORED_JOBS, TRAIN
from knover.config.model_config import ModelConfig
from knover.config.options import SPECS, Options
from knover.config.schema import as_text
from knover.config.training_options import FROM_THE_DATA
from knover.data.dialogue import Dialogue
from knover.data.tokenizers.base import Tokenizer
from knover.planning.budgets import pretrained_budgets
from knover.planning.data_plan import training_rows
from knover.planning.job_spec import Needs, job_spec
from knover.planning.model_plan import open_tokenizer, read_config, with_switches
from knover.planning.starting_point import StartingPoint
from knover.tasks.spec import Evidence

Values = Mapping[str, Any]

_USUAL_LAYER_DECAY = 0.65


class Settled(NamedTuple):
    """The config and the tokenizer are None if the job has none, or if they have problems."""

    options: Options
    config: ModelConfig | None
    tokenizer: Tokenizer | None


def settle(given: Options, start: StartingPoint, folders: Sequence[Path], findings: Findings) -> Settled:
    """`given` has what the user set, and plain defaults. The other sources are opened here."""
    job, checkpoint = job_spec(given), start.checkpoint
    from_job: dict[str, Any] = {}
    from_json: dict[str, Any] = {}
    from_user = {name: given[name] for name in given.origins if SPECS[name].applies_to(job)}
    derived: dict[str, Any] = {}
    recorded = recorded_options(checkpoint) if checkpoint else {}
    if not start.resumes:  # only the run that fixed the date goes on printing it
        recorded.pop("template_date", None)
    defaults = {name: given[name] for name in SPECS} | dict(job.defaults)
    # An option has the value of the first source that sets it.
    values = ChainMap(from_job, from_json, from_user, derived, recorded, defaults)

    derived |= _from_other_options(values)
    config = None
    if job.needs >= Needs.MODEL:
        if given.inline_architecture and not values["config_path"]:
            derived["config_path"] = given.inline_architecture.source
        config, json_options = read_config(values["config_path"], given.inline_architecture, findings)
        if config and checkpoint:
            config = checkpoint.fit_to(config, findings)
        from_json |= json_options
        for name, value in from_json.items():
            if from_user.get(name, value) != value:
                path = values["config_path"]
                findings.warnings.append(f"{name} is {as_text(value)}: {path} says so, and outranks the option.")

    if job.does(TRAIN) and values["task"]:
        derived |= _model_for_a_new_task(values)
    elif isinstance(checkpoint, HuggingFaceFolder) and not job.does(TRAIN):
        derived |= checkpoint.inference_options
    if values["task"] and (part := TASKS[values["task"]].model_parts.get(values["model"])):
        from_job["model"] = part
    if values["model"]:
        model = MODELS[values["model"]]
        derived["task"] = model.task
        if values["task"] in TASKS[model.task].bases:  # the conf names the general task, and the model has a variant
            from_job["task"] = model.task
        if job.does(MODEL_JOBS) and not job.does(SCORED_JOBS):
            from_job |= dict.fromkeys(model.training_heads, False)

    if values["task"]:

        def rows() -> Iterator[Dialogue]:
            return training_rows(given.replace(task=values["task"], use_role=values["use_role"]), folders)

        evidence = Evidence(job, values, ChainMap(from_json, from_user), checkpoint, start.resumes, rows)
        with findings.collecting():
            derived |= TASKS[values["task"]].derive_options(evidence, findings)
        if values["model"]:
            derived |= MODELS[values["model"]].derive_options(evidence)

    tokenizer = open_tokenizer(_tokenizer_options(values), findings)
    if tokenizer and any(values[name] != value for name, value in tokenizer.option_defaults.items()):
        for name in from_user.keys() & tokenizer.option_defaults.keys():
            findings.warnings.append(f"{name} is set against what the tokenizer was built with. Unset it.")
        derived |= tokenizer.option_defaults
        tokenizer = open_tokenizer(_tokenizer_options(values), findings)
    if tokenizer and tokenizer.template_date and job.does(TRAIN):
        derived["template_date"] = tokenizer.template_date
    if config and tokenizer and tokenizer.record_style != "knover":
        derived |= pretrained_budgets(job, from_user, recorded, config, tokenizer)

    if config and tokenizer and tokenizer.first_added_id is not None:
        config = dataclasses.replace(config, vocab_size=max(config.vocab_size, tokenizer.size))

    options = given.replace(**values)
    if options.why_unused("latent_id"):  # as for Plato's partner, which shares its decoding options
        options = options.replace(latent_id=None)
    return Settled(options, config and with_switches(config, options), tokenizer)


def recorded_options(checkpoint: Checkpoint) -> dict[str, Any]:
    """Raises UserError for a name that is not known here. A checkpoint never says which code to import."""
    for option, registry in (("model", MODELS), ("tokenizer", TOKENIZERS)):
        name = checkpoint.options.get(option)
        if name and name not in registry:
            raise UserError(f"{checkpoint} has {option}={name}. Set plugins to the module that registers it.")
    for name in checkpoint.options:
        if name not in SPECS:
            raise UserError(
                f"{checkpoint} records the option {name}, which this release does not know. "
                "Upgrade knover, or set plugins to the module that declares it."
            )
    return dict(checkpoint.options)


def _from_other_options(values: Values) -> dict[str, Any]:
    derived: dict[str, Any] = {}
    if values["max_steps"]:
        derived["num_epochs"] = 0
    if values["documents"]:  # each reply has passages of its own
        derived["last_turn_only"] = True
    if values["layer_scale"]:
        derived["layer_decay"] = _USUAL_LAYER_DECAY
    if values["warmup_ratio"]:
        derived["max_decay_steps"] = FROM_THE_DATA
    if values["use_sharding"] and values["shard_weights"]:  # or the gathered weights would be kept
        derived["use_recompute"] = True
    return derived


def _model_for_a_new_task(values: Values) -> dict[str, Any]:
    """A conf may name only its task, and start from another model's weights. One model must do that task."""
    task = TASKS[values["task"]]
    able = [name for name, model in MODELS.items() if model.task in (task.name, *task.bases) and not model.bases]
    if len(able) != 1:
        return {}
    current = MODELS.get(values["model"])
    if current and able[0] in (current.name, *current.bases):
        return {}
    return {"model": able[0]}


def _tokenizer_options(values: Values) -> TokenizerOptions:
    return TokenizerOptions(**{field.name: values[field.name] for field in dataclasses.fields(TokenizerOptions)})
