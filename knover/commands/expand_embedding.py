"""A checkpoint with more, or fewer, rows in one of its tables."""

import dataclasses
import logging
import os
import shutil
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from knover.checkpoint.adapter import plain_weights
from knover.checkpoint.added_tokens import CLUSTER_SCORES, resized_cluster_scores
from knover.checkpoint.base import OPTIMIZER_SLOTS, SELECTOR, TABLES, VOCAB_AXES, Array, Checkpoint
from knover.checkpoint.knover_folder import KnoverFolder, knover_name
from knover.checkpoint.native import NativeCheckpoint, Snapshot, write_snapshot
from knover.checkpoint.opening import open_checkpoint
from knover.checkpoint.store import replace_folder
from knover.checkpoint.variable_file import write_variable
from knover.common.errors import Findings, UserError
from knover.common.lock import FolderLock
from knover.common.seeds import random_stream, truncated_normal
from knover.common.writing import explaining_write_errors, new_folder, sync_to_disk
from knover.config.jobs import CHECKPOINT_JOBS
from knover.config.options import Options
from knover.config.schema import option
from knover.data.tokenizers.base import load_tokenizer
from knover.planning.job_spec import JobSpec
from knover.planning.model_plan import read_config
from knover.planning.plan import ToolPlan
from knover.planning.settling import recorded_options

logger = logging.getLogger(__name__)

_KEYS = {knover_name(weight): key for key, weight in TABLES.items()}
_OTHER_NAMES = {
    "token": "word_embedding",
    "position": "pos_embedding",
    "type": "sent_embedding",
    "role": "role_embedding",
    **{knover_name(SELECTOR + weight): knover_name(weight) for weight in TABLES.values()},
    **{knover_name(weight): "word_embedding" for weight in VOCAB_AXES},
}
_SLOTS = (*OPTIMIZER_SLOTS, "weight")


@dataclass(frozen=True)
class ExpandOptions:
    """Resizing an embedding table"""

    embedding_name: str = option(
        "pos_embedding",
        "The table to resize; token, position, type and role work too. The weights that must match it follow: the "
        "output layer and its bias, and PlatoKAG's dual_encoder_ tables. Any of their names selects the same.",
        choices=tuple(_KEYS),
        words=_OTHER_NAMES,
    )
    embedding_new_size: int = option(0, "The table's new number of rows.", required=True, at_least=2)
    initializer_range: float = option(
        0.02, "The standard deviation of the new rows.", when={"replace_weight": False}, above=0
    )
    replace_weight: bool = option(False, "Give the new rows the standard deviation of the old ones instead.")


def run(plan: ToolPlan) -> None:
    options, own = plan.options, plan.options.of(ExpandOptions)
    checkpoint = plain_weights(open_checkpoint("param_path", options.model.init_params, options.lora.lora_base))
    checkpoint.verify(for_resuming=False)
    key, size = _KEYS[own.embedding_name], own.embedding_new_size
    if TABLES[key] not in checkpoint.shapes:
        hint = "Training with use_role=true adds one." if key == "role_type_size" else "Choose another embedding_name."
        raise UserError(f"{checkpoint} has no {own.embedding_name}. {hint}")
    axes = {TABLES[key]: 0, SELECTOR + TABLES[key]: 0} | (VOCAB_AXES if key == "vocab_size" else {})
    axes = {name: axis for name, axis in axes.items() if name in checkpoint.shapes}
    old_sizes = {name: checkpoint.shapes[name][axis] for name, axis in axes.items()}
    resized = {name: _resized(checkpoint.weight(name), axis, options, name) for name, axis in axes.items()}
    if key == "vocab_size" and CLUSTER_SCORES in checkpoint.shapes:
        resized[CLUSTER_SCORES] = resized_cluster_scores(checkpoint, size)

    if not _is_in_place(options):
        with new_folder(Path(options.run.save_path)) as folder:
            _write_weights(checkpoint, resized, options, folder)
    elif set(old_sizes.values()) == {size}:
        logger.info(f"{checkpoint}: {', '.join(map(checkpoint.stored_name, axes))} have {size} rows already.")
        return
    elif max(old_sizes.values()) > size:
        raise UserError(
            f"embedding_new_size: {checkpoint} has {max(old_sizes.values())} rows, and cutting it in place would lose "
            "the rest. Set save_path to a new folder."
        )
    else:
        _grow_in_place(checkpoint, resized, options)

    changes = ", ".join(f"{checkpoint.stored_name(name)} had {old}" for name, old in old_sizes.items())
    reminder = "" if "config_path" in checkpoint.options else f" Set {key} to {size} in its JSON."
    if key == "max_position_embeddings":
        reminder += " The length budgets stay as they were, until you set them."
    logger.info(f"Wrote {options.run.save_path} with {size} rows: {changes}.{reminder}")


def _resized(weight: Array, axis: int, options: Options, name: str) -> Array:
    """New rows of a matrix are random. A new token's bias is the mean, so that it starts as an ordinary one."""
    own, rows = options.of(ExpandOptions), np.moveaxis(weight, axis, 0)
    shape = (max(own.embedding_new_size - len(rows), 0), *rows.shape[1:])
    if rows.ndim == 1:
        added = np.full(shape, rows.mean(), np.float32)
    else:
        deviation = float(rows.std()) if own.replace_weight else own.initializer_range
        added = truncated_normal(random_stream(options.run.random_seed, "rows", name), shape, deviation)
    return np.ascontiguousarray(np.moveaxis(np.concatenate([rows[: own.embedding_new_size], added]), 0, axis))


def _write_weights(checkpoint: Checkpoint, resized: Mapping[str, Array], options: Options, folder: Path) -> None:
    if "config_path" in checkpoint.options:
        write_snapshot(_snapshot(checkpoint, resized, options), folder)
        return
    folder.mkdir()  # in Knover's format, which needs no JSON and no tokenizer
    stored_name = checkpoint.stored_name if isinstance(checkpoint, KnoverFolder) else knover_name
    for name in checkpoint.shapes:
        write_variable(folder / stored_name(name), resized[name] if name in resized else checkpoint.weight(name))


def _snapshot(checkpoint: Checkpoint, resized: Mapping[str, Array], job: Options) -> Snapshot:
    own, findings = job.of(ExpandOptions), Findings()
    key, size = _KEYS[own.embedding_name], own.embedding_new_size
    options = Options(SPEC).replace(**recorded_options(checkpoint) | {"lora_rank": 0})
    config, from_json = read_config(options.model.config_path, None, findings)
    options = options.replace(**from_json)
    findings.raise_problems()
    assert config
    tokenizer = load_tokenizer(options.tokenizer)
    if key == "vocab_size" and size < tokenizer.size:
        raise UserError(f"embedding_new_size: the tokenizer of {checkpoint} needs {tokenizer.size} rows. Raise it.")
    architecture = dataclasses.replace(config, **{key: size})  # type: ignore[arg-type]
    weights = {name: resized[name] if name in resized else checkpoint.weight(name) for name in checkpoint.shapes}
    return Snapshot(options.recorded(), architecture.to_json(), tokenizer.files, weights, saved_at=time.time())


def _grow_in_place(checkpoint: Checkpoint, grown: Mapping[str, Array], options: Options) -> None:
    """Build the whole new folder beside the old one, with the optimiser's state and any other files, and swap them."""
    if not isinstance(checkpoint, KnoverFolder | NativeCheckpoint):
        raise UserError(f"save_path: {checkpoint} would change its format, so not in place. Name a new folder.")
    target = checkpoint.path.resolve()
    partial = target.with_name(f".{target.name}.partial")
    with ExitStack() as stack, explaining_write_errors(target):
        if (target.parent / ".lock").exists():  # the save_path of a run, which may be replacing this checkpoint
            lock = FolderLock()
            lock.acquire(target.parent)
            stack.callback(lock.release)
        shutil.rmtree(partial, ignore_errors=True)
        stack.callback(shutil.rmtree, partial, ignore_errors=True)
        if isinstance(checkpoint, KnoverFolder):
            _write_grown_variables(checkpoint, grown, partial)
        else:
            write_snapshot(_resumable_snapshot(checkpoint, grown, options), partial)
        written = os.listdir(partial)
        shutil.copytree(
            target,
            partial,
            symlinks=True,
            ignore=lambda folder, _names: written if Path(folder) == target else (),
            dirs_exist_ok=True,
        )
        for path in (*partial.iterdir(), partial):
            if not path.is_symlink():
                sync_to_disk(path)
        replace_folder(partial, target)
        sync_to_disk(target.parent)


def _write_grown_variables(checkpoint: KnoverFolder, grown: Mapping[str, Array], folder: Path) -> None:
    folder.mkdir()
    for name, weight in grown.items():
        write_variable(folder / checkpoint.stored_name(name), weight)
        for slot in _SLOTS:
            stored_name, stored = checkpoint.stored_slot_name(slot, name), checkpoint.training_tensor(slot, name)
            if stored_name and stored is not None:
                write_variable(folder / stored_name, _grown_slot(slot, stored, weight))


def _resumable_snapshot(checkpoint: NativeCheckpoint, grown: Mapping[str, Array], options: Options) -> Snapshot:
    snapshot = dataclasses.replace(
        _snapshot(checkpoint, grown, options),
        step=checkpoint.step,
        saved_at=checkpoint.saved_at,
        is_healthy=checkpoint.is_healthy,
    )
    if not checkpoint.can_resume:
        return snapshot
    checkpoint.verify(for_resuming=True)
    tensors = {}
    for name in checkpoint.shapes:
        for slot in _SLOTS:
            if (stored := checkpoint.training_tensor(slot, name)) is not None:
                tensors[f"{slot}/{name}"] = _grown_slot(slot, stored, grown[name]) if name in grown else stored
    return dataclasses.replace(snapshot, training_state=checkpoint.training_state(), training_tensors=tensors)


def _grown_slot(slot: str, stored: Array, weight: Array) -> Array:
    """New rows have moments of 0, and the same values in every copy of the weight."""
    if slot.endswith("_pow_acc"):
        return stored
    grown = weight.copy() if slot == "weight" else np.zeros_like(weight)
    grown[tuple(map(slice, stored.shape))] = stored
    return grown


def _is_in_place(options: Options) -> bool:
    source, target = Path(options.model.init_params), Path(options.run.save_path)
    return options.is_given("save_path") and source.exists() and target.exists() and source.samefile(target)


def _check(options: Options, findings: Findings) -> None:
    if not options.model.init_params:
        findings.problems.append("param_path is required: the checkpoint whose table is to be resized.")
    folder = Path(options.run.save_path)
    is_in_use = folder.is_dir() and any(folder.iterdir()) and not _is_in_place(options)
    if is_in_use or not options.is_given("save_path"):
        findings.problems.append("save_path must be set to a new or empty folder, or to param_path to work in place.")


SPEC = JobSpec(
    name="expand_embedding",
    summary="Resize a table of a checkpoint (param_path), into a new one or in place (save_path).",
    run=run,
    kinds=CHECKPOINT_JOBS,
    options=(ExpandOptions,),
    also_takes=("save_path", "random_seed"),
    check=_check,
)
