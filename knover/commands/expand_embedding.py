"""A checkpoint with more, or fewer, rows in one of its tables."""

import dataclasses
import logging
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from knover.checkpoint.adapter import AdapterCheckpoint
from knover.checkpoint.base import TABLES, Array, Checkpoint
from knover.checkpoint.native import Snapshot, write_snapshot
from knover.checkpoint.opening import open_checkpoint
from knover.checkpoint.variable_file import write_variable
from knover.common.errors import Findings, UserError
from knover.common.seeds import random_stream, truncated_normal
from knover.common.writing import new_folder
from knover.config.jobs import CHECKPOINT_JOBS
from knover.config.options import Options
from knover.config.schema import option
from knover.data.tokenizers.base import load_tokenizer
from knover.planning.job_spec import JobSpec
from knover.planning.model_plan import read_config
from knover.planning.plan import ToolPlan
from knover.planning.settling import recorded_options

logger = logging.getLogger(__name__)

_KEYS = {
    "word_embedding": "vocab_size",
    "pos_embedding": "max_position_embeddings",
    "sent_embedding": "type_vocab_size",
    "role_embedding": "role_type_size",
}
_BY_TOKEN = ("lm_head.bias", "lm_head.weight", "bow_head.bias", "bow_head.weight")


@dataclass(frozen=True)
class ExpandOptions:
    """Resizing an embedding table"""

    embedding_name: str = option(
        "pos_embedding",
        "The table to resize; token, position, type and role work too.",
        choices=tuple(_KEYS),
        words={
            "token": "word_embedding",
            "position": "pos_embedding",
            "type": "sent_embedding",
            "role": "role_embedding",
        },
    )
    embedding_new_size: int = option(0, "The table's new number of rows.", required=True, at_least=2)
    initializer_range: float = option(
        0.02, "The standard deviation of the new rows.", when={"replace_weight": False}, above=0
    )
    replace_weight: bool = option(False, "Give the new rows the standard deviation of the old ones instead.")


def run(plan: ToolPlan) -> None:
    options = plan.options
    checkpoint = open_checkpoint("param_path", options.model.init_params, options.lora.lora_base)
    checkpoint.verify(for_resuming=False)
    if isinstance(checkpoint, AdapterCheckpoint):
        checkpoint = checkpoint.merged()
    key, size = _KEYS[options.of(ExpandOptions).embedding_name], options.of(ExpandOptions).embedding_new_size
    if TABLES[key] not in checkpoint.shapes:
        hint = "Training with use_role=true adds one." if key == "role_type_size" else "Choose another embedding_name."
        raise UserError(f"{checkpoint} has no {options.of(ExpandOptions).embedding_name}. {hint}")
    weights = {name: checkpoint.weight(name) for name in checkpoint.shapes}
    old_size = len(weights[TABLES[key]])
    weights[TABLES[key]] = _resized(weights[TABLES[key]], options, TABLES[key])
    for name in _BY_TOKEN if key == "vocab_size" else ():
        if name in weights:
            weights[name] = np.ascontiguousarray(_resized(weights[name].T, options, name).T)

    with new_folder(Path(options.run.save_path)) as folder:
        if checkpoint.options:
            write_snapshot(_snapshot(checkpoint, weights, key, size), folder)
        else:  # Knover's format has no JSON and no tokenizer to carry over
            folder.mkdir()
            for name, weight in weights.items():
                write_variable(folder / checkpoint.stored_name(name), weight)
    reminder = "" if checkpoint.options else f" Set {key} to {size} in its JSON."
    if key == "max_position_embeddings":
        reminder += " The length budgets stay as they were, until you set them."
    name = options.of(ExpandOptions).embedding_name
    logger.info(f"Wrote {options.run.save_path}: {name} has {size} rows, not {old_size}.{reminder}")


def _resized(rows: Array, options: Options, name: str) -> Array:
    """New rows of a matrix are random. A new token's bias is the mean, so that it starts as an ordinary one."""
    tools = options.of(ExpandOptions)
    shape = (max(tools.embedding_new_size - len(rows), 0), *rows.shape[1:])
    if rows.ndim == 1:
        added = np.full(shape, rows.mean(), np.float32)
    else:
        deviation = float(rows.std()) if tools.replace_weight else tools.initializer_range
        added = truncated_normal(random_stream(options.run.random_seed, "rows", name), shape, deviation)
    return np.concatenate([rows[: tools.embedding_new_size], added])


def _snapshot(checkpoint: Checkpoint, weights: dict[str, Array], key: str, size: int) -> Snapshot:
    findings = Findings()
    options = Options(SPEC).replace(**recorded_options(checkpoint) | {"lora_rank": 0})
    config, from_json = read_config(options.model.config_path, None, findings)
    options = options.replace(**from_json)
    findings.raise_problems()
    assert config
    tokenizer = load_tokenizer(options.tokenizer)
    if key == "vocab_size" and size < tokenizer.size:
        raise UserError(f"embedding_new_size: the tokenizer of {checkpoint} needs {tokenizer.size} rows. Raise it.")
    architecture = dataclasses.replace(config, **{key: size})  # type: ignore[arg-type]
    return Snapshot(options.recorded(), architecture.to_json(), tokenizer.files, weights, saved_at=time.time())


def _check(options: Options, findings: Findings) -> None:
    if not options.model.init_params:
        findings.problems.append("param_path is required: the checkpoint whose table is to be resized.")


SPEC = JobSpec(
    name="expand_embedding",
    summary="Resize a table of a checkpoint (param_path), into a new one (save_path).",
    run=run,
    kinds=CHECKPOINT_JOBS,
    options=(ExpandOptions,),
    also_takes=("save_path", "random_seed"),
    check=_check,
    writes_new_folder=True,
)
