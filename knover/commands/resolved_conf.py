"""A job's resolved options and package versions, as a conf that repeats the job."""

import dataclasses
import json
import os
import platform
import shlex
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from knover import __version__
from knover.common.writing import replacing
from knover.config.jobs import TRAIN
from knover.config.options import GROUPS, SPECS
from knover.config.schema import as_text
from knover.data.files import absolute, split_tagged
from knover.planning.job_spec import job_spec
from knover.planning.plan import Plan
from knover.runtime import rank_environment

_PACKAGES = ("paddlepaddle", "paddlepaddle-gpu", "numpy", "sentencepiece", "safetensors", "tokenizers", "tensorboardX")
_OUTPUT_FOLDERS = ("log_dir", "tensorboard_dir", "profile_output")
# Repeating a run must not delete or continue the original.
_NEVER_REPEATED = ("overwrite_save_path", "resume_training")
_ALREADY_RESOLVED = ("yaml_config", "run_mode")
# These are written only if the user set them, because setting one to its default differs from leaving it unset.
_ONLY_IF_GIVEN = (
    "max_seq_len",
    "max_knowledge_len",
    "attention_style",
    "global_norm_spike_threshold",
    "generate_seed",
    "parse_reply",
)


def write_resolved_conf(plan: Plan, from_step: int | None = None) -> None:
    """Write a conf that repeats this job. A resumed run keeps the first one, and adds another if its options differ."""
    path = Path(plan.options.run.save_path) / f"resolved_{plan.options.job.name}.conf"
    if plan.options.inline_architecture and plan.architecture:  # the conf must not depend on the YAML file
        config_path = path.with_suffix(".json")
        with replacing(config_path) as file:
            file.write(json.dumps(plan.architecture.to_json(), indent=2) + "\n")
        options = dataclasses.replace(plan.options, origins={**plan.options.origins, "config_path": ""})
        plan = dataclasses.replace(plan, options=options.replace(config_path=str(config_path)))
    if plan.options.job.does(TRAIN) and plan.degrees.ranks > 1:
        plan = dataclasses.replace(plan, options=plan.options.replace(**_layout(plan)))
    text = "\n".join(_lines(plan)) + "\n"
    if from_step is not None and path.exists():
        if _assignments(path.read_text("utf-8", "replace")) == _assignments(text):
            return
        path = path.with_suffix(f".from_step_{from_step}.conf")
    with replacing(path) as file:
        file.write(text)


def _layout(plan: Plan) -> dict[str, int]:
    """A launcher or the visible GPUs may have decided it, and the global batch depends on it."""
    degrees, parallel = plan.degrees, plan.options.parallel
    layout = {"dp_degree": degrees.dp, "sharding_degree": degrees.sharding if parallel.use_sharding else 0}
    layout["nproc_per_node"] = 0 if parallel.distributed_args else rank_environment.local_size()
    return {name: value for name, value in layout.items() if value}


def _assignments(text: str) -> list[str]:
    return [line for line in text.splitlines() if not line.startswith(("#", "init_params="))]


def _lines(plan: Plan) -> list[str]:
    options = plan.options
    versions = {"knover": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    lines = [
        "# The resolved options of a job. To repeat it: ./scripts/local/job.sh THIS_FILE save_path=NEW_FOLDER",
        f"# Working directory: {os.getcwd()!r}",
        f"# Versions: {', '.join(f'{name} {version}' for name, version in versions.items())}",
        f"job_script=./scripts/single_gpu/{options.job.name}.sh",
    ]
    for group in GROUPS:
        names = [name for name, spec in SPECS.items() if spec.owner is group and not options.why_unused(name)]
        if assignments := [_assignment(plan, name) for name in names if as_text(options[name])]:
            lines += ["", f"# {group.__doc__}", *assignments]
    return lines


def _assignment(plan: Plan, name: str) -> str:
    options, value = plan.options, as_text(plan.options[name])
    checkpoint = plan.start.checkpoint
    if name == "valid_file":
        tagged = split_tagged(value, plan.input_folders)
        paths = [absolute(path, options.batches.file_format, plan.input_folders) for _, path in tagged]
        value = (
            paths[0]
            if tagged == [("valid", value)]
            else ",".join(f"{tag}:{path}" for (tag, _), path in zip(tagged, paths, strict=True))
        )
    elif name in (job_spec(options).data_option, "overlap_with"):
        value = absolute(value, options.batches.file_format, plan.input_folders)
    elif name == "init_params" and checkpoint and not plan.start.resumes:
        value = checkpoint.address
    elif name == "nsp_init_params" and plan.reranker and plan.reranker.checkpoint:
        value = plan.reranker.checkpoint.address
    elif (SPECS[name].is_input_path and os.path.exists(value)) or name in ("save_path", *_OUTPUT_FOLDERS):
        value = os.path.abspath(value)
    if name in _OUTPUT_FOLDERS:  # these follow save_path, so that a repeat does not write over them
        root = os.path.abspath(options.run.save_path)
        inside = os.path.relpath(value, root) if Path(value).is_relative_to(root) else name.removesuffix("_dir")
        return f'{name}="$save_path"/{_quote(inside)}'
    is_implied = name in _ONLY_IF_GIVEN or SPECS[name].is_input_path  # a path that was not given is the checkpoint's
    is_comment = name in _NEVER_REPEATED + _ALREADY_RESOLVED or (is_implied and not options.is_given(name))
    assignment = f"{name}={_quote(value)}"
    return f"# {assignment}" if is_comment else assignment


def _quote(value: str) -> str:
    """A value for bash, on one line: a real line break would end a comment, and the rest would run as a command."""
    return shlex.quote(value).replace("\n", "'$'\\n''").replace("\r", "'$'\\r''")
