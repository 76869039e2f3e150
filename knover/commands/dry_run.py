"""What a job would run with. Nothing is loaded, locked or written."""

import math
import shlex
from collections.abc import Sequence

from knover.checkpoint.adapter import is_adapter_weight
from knover.config.jobs import MODEL_JOBS, TRAIN
from knover.config.model_config import KEYS, OPTIONS_IN_JSON
from knover.config.options import GROUPS, SPECS, Options
from knover.config.schema import as_text
from knover.config.sources import Sources
from knover.planning.model_plan import ModelPlan
from knover.planning.plan import Plan, ToolPlan
from knover.runtime import device

_WIDEST_COLUMN = 60


def run(plan: Plan | ToolPlan, sources: Sources) -> None:
    options = plan.options
    if sources.yaml:
        _show(f"{sources.yaml.path}, key by key", sources.yaml.outcomes)
    recorded = plan.start.checkpoint.options if isinstance(plan, Plan) and plan.start.checkpoint else {}
    for group in GROUPS:
        names = [name for name, spec in SPECS.items() if spec.owner is group and not options.why_unused(name)]
        _show(
            str(group.__doc__),
            [(_assignment(name, options[name]), _origin(name, options, name in recorded)) for name in names],
        )
    if isinstance(plan, Plan) and options.job.does(MODEL_JOBS):
        _show_architecture(plan.model)
        device.start()
        _show_size("The model", plan, plan.model)
        if plan.reranker:
            _show_size("The reranker", plan, plan.reranker)
    print(f"\nThis was a dry run of {options.job.name}. Nothing was run or written.")


def _assignment(name: str, value: object) -> str:
    if value and name in SPECS and SPECS[name].is_secret:
        return f"{name}=(hidden)"
    return f"{name}={shlex.quote(as_text(value)) if as_text(value) else ''}"


def _origin(name: str, options: Options, is_recorded: bool) -> str:
    spec = SPECS[name]
    if options.is_given(name):
        return options.origins[name]
    if is_recorded:
        return "the checkpoint"
    if options[name] in (spec.default, spec.conf_defaults.get(options.job.name, spec.default)):
        return "default"
    return "worked out from the other options and the model"


def _show_architecture(model: ModelPlan) -> None:
    inline, config = model.options.inline_architecture, model.architecture
    origins = {name: setting.origin for name, setting in inline.keys.items()} if inline else {}
    changed = [
        name
        for name, spec in KEYS.items()
        if name in origins or (name not in OPTIONS_IN_JSON and getattr(config, name) != spec.default)
    ]
    lines = [(_assignment(name, getattr(config, name)), origins.get(name, "")) for name in changed]
    _show(f"The architecture, from {model.options.model.config_path}", lines)


def _show_size(title: str, plan: Plan, model_plan: ModelPlan) -> None:
    from knover.commands.building import declare_model  # these load Paddle
    from knover.parallel.memory import activation_memory, cache_memory, weight_memory

    options, model = plan.options, declare_model(model_plan)[0]
    is_trained, batches, length = options.job.does(TRAIN), options.batches, model_plan.options.records.total_budget
    for name, weight in model.named_parameters():
        weight.stop_gradient = not is_trained or (options.lora.lora_rank > 0 and not is_adapter_weight(name))
    memory = weight_memory(model, plan.degrees, options.step.optimizer == "Muon")._asdict()
    tokens = batches.batch_size if batches.in_tokens else batches.batch_size * length
    if is_trained:
        recomputes = options.step.use_recompute and not options.step.recompute_layers
        memory["activations"] = activation_memory(model, plan.degrees, tokens, length, recomputes)
    else:
        memory["activations"] = cache_memory(model, plan.degrees, tokens)
    trained = sum(math.prod(weight.shape) for weight in model.trainable().values())
    lines = [("parameters", f"{sum(math.prod(weight.shape) for weight in model.parameters()):,}")]
    lines += [("trained", f"{trained:,}")] * is_trained
    lines += [(name, f"{size / 2**20:,.1f} MB") for name, size in memory.items() if size]
    lines += [("memory on each rank", f"about {sum(memory.values()) / 2**20:,.0f} MB, and 400 MB for Paddle itself")]
    _show(f"{title}, in float32, with a batch of {tokens:,} tokens", lines)


def _show(title: str, lines: Sequence[tuple[str, str]]) -> None:
    if lines:
        width = min(max(len(first) for first, _ in lines), _WIDEST_COLUMN)
        print(f"\n{title}", *(f"  {first:{width}}  {second}".rstrip() for first, second in lines), sep="\n")
