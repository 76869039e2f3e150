"""What a job would run with. Nothing is loaded, locked or written."""

import shlex
from collections.abc import Sequence

from knover.checkpoint.matching import check_shapes
from knover.config.jobs import FILE_JOBS, MODEL_JOBS, TRAIN
from knover.config.model_config import KEYS, OPTIONS_IN_JSON
from knover.config.options import GROUPS, SPECS, Options
from knover.config.schema import as_text
from knover.config.sources import Sources
from knover.planning.model_plan import ModelPlan
from knover.planning.plan import Plan, ToolPlan
from knover.runtime import device
from knover.runtime.precision import start_precision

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
        _check_weights(plan)
        _show_memory(plan)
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


def _check_weights(plan: Plan) -> None:
    """Planning has compared the job with a checkpoint's own JSON. Knover's have none, so compare every weight."""
    from knover.commands.paddle_models import declare_model  # it loads Paddle

    for model_plan in filter(None, (plan.model, plan.reranker)):
        if model_plan.checkpoint and "config_path" not in model_plan.checkpoint.options:
            model, checkpoint = declare_model(model_plan)
            assert checkpoint
            is_new_stage = plan.options.job.does(TRAIN) and not plan.start.resumes
            check_shapes(model.weight_shapes(), checkpoint, is_new_stage)


def _show_memory(plan: Plan) -> None:
    from knover.commands import memory_estimate  # it loads Paddle

    precision = start_precision(plan.options.precision)
    own = memory_estimate.estimate(plan, plan.model, precision)
    lines = [("parameters", f"{own.num_parameters:,}")]
    if own.num_trained:
        lines.append(("trained", f"{own.num_trained:,}"))
    source = "a chat of that length"
    if plan.options.job.does(FILE_JOBS):
        source = f"the largest in the first {memory_estimate.ROWS_SAMPLED:,} rows"
    lines.append(("tokens in a batch", f"{own.workload.tokens:,}: {source}"))

    parts = own.parts
    if plan.reranker:
        reranker = memory_estimate.estimate(plan, plan.reranker, precision, own.workload._replace(labels=0))
        parts["the reranker"] = sum(reranker.parts.values())
    if plan.reference:
        reference = memory_estimate.estimate(plan, plan.reference, precision, own.workload)
        parts["the reference model"] = reference.parts["weights"]
    if plan.partner:
        parts["the partner"] = sum(memory_estimate.estimate(plan.partner, plan.partner.model, precision).parts.values())
    parts["the process itself"] = memory_estimate.process_bytes()
    lines += [(name, f"{size / 2**20:,.1f} MB") for name, size in parts.items() if size]
    total, available = sum(parts.values()) / 2**20, device.total_memory_bytes() / 2**20
    lines.append(("memory on each rank", f"about {total:,.0f} MB, of the {available:,.0f} MB here"))
    _show(f"The model, computing in {precision.dtype}", lines)


def _show(title: str, lines: Sequence[tuple[str, str]]) -> None:
    if lines:
        width = min(max(len(first) for first, _ in lines), _WIDEST_COLUMN)
        print(f"\n{title}", *(f"  {first:{width}}  {second}".rstrip() for first, second in lines), sep="\n")
