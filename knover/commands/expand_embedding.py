"""A checkpoint with more, or fewer, rows in one of its tables."""

import dataclasses
import logging
import time
from pathlib import Path

import numpy as np

from knover.checkpoint.adapter import AdapterCheckpoint
from knover.checkpoint.base import Array, Checkpoint
from knover.checkpoint.native import Snapshot, write_snapshot
from knover.checkpoint.opening import open_checkpoint
from knover.checkpoint.variable_file import write_variable
from knover.common.errors import Findings, UserError
from knover.common.seeds import random_stream, truncated_normal
from knover.common.writing import new_folder
from knover.config.options import Options
from knover.data.tokenizers.base import load_tokenizer
from knover.planning.model_plan import TABLES, plan_architecture
from knover.planning.plan import ToolPlan

logger = logging.getLogger(__name__)

_KEYS = {
    "word_embedding": "vocab_size",
    "pos_embedding": "max_position_embeddings",
    "sent_embedding": "type_vocab_size",
    "role_embedding": "role_type_size",
}
_BY_TOKEN = ("lm_head.bias", "lm_head.weight", "bow_head.bias", "bow_head.weight")


def run(plan: ToolPlan) -> None:
    options = plan.options
    checkpoint = open_checkpoint("param_path", options.model.init_params, options.lora.lora_base)
    checkpoint.verify(for_resuming=False)
    if isinstance(checkpoint, AdapterCheckpoint):
        checkpoint = checkpoint.merged()
    key, size = _KEYS[options.tools.embedding_name], options.tools.embedding_new_size
    if TABLES[key] not in checkpoint.shapes:
        hint = "Training with use_role=true adds one." if key == "role_type_size" else "Choose another embedding_name."
        raise UserError(f"{checkpoint} has no {options.tools.embedding_name}. {hint}")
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
    reminder += " The length budgets stay as they were, until you set them." * (key == "max_position_embeddings")
    logger.info(
        f"Wrote {options.run.save_path}: {options.tools.embedding_name} has {size} rows, not {old_size}.{reminder}"
    )


def _resized(rows: Array, options: Options, name: str) -> Array:
    """New rows of a matrix are random. A new token's bias is the mean, so that it starts as an ordinary one."""
    tools = options.tools
    shape = (max(tools.embedding_new_size - len(rows), 0), *rows.shape[1:])
    if rows.ndim == 1:
        added = np.full(shape, rows.mean(), np.float32)
    else:
        deviation = float(rows.std()) if tools.replace_weight else tools.initializer_range
        added = truncated_normal(random_stream(options.run.random_seed, "rows", name), shape, deviation)
    return np.concatenate([rows[: tools.embedding_new_size], added])


def _snapshot(checkpoint: Checkpoint, weights: dict[str, Array], key: str, size: int) -> Snapshot:
    findings = Findings()
    options, config = plan_architecture(Options("evaluate").replace(**{**checkpoint.options, "lora_rank": 0}), findings)
    findings.raise_problems()
    assert config
    tokenizer = load_tokenizer(options.tokenizer)
    if key == "vocab_size" and size < tokenizer.size:
        raise UserError(f"embedding_new_size: the tokenizer of {checkpoint} needs {tokenizer.size} rows. Raise it.")
    architecture = dataclasses.replace(config, **{key: size})  # type: ignore[arg-type]
    return Snapshot(options.recorded(), architecture.to_json(), tokenizer.files, weights, saved_at=time.time())
