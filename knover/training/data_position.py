"""On resuming, check that the checkpoint's position in the data still points at the same rows."""

import hashlib
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from knover.config.options import SPECS, Options
from knover.data.digests import contents_digest, upgrade_digest
from knover.data.selection import selection_of
from knover.data.stream import Position, pool_sizes
from knover.training.state import TrainingState

logger = logging.getLogger(__name__)


def adopt_data(state: TrainingState, paths: Sequence[Path], options: Options) -> None:
    """Record this run's data in the state. If it differs from the checkpoint's, warn and correct the position."""
    old, new = state.data_signature, _signature(paths, options)
    state.data_signature = new
    if old:
        old = old | {"contents": upgrade_digest(old["contents"], paths)}
    if not old or old == new:
        return
    if old["names"] != new["names"] and old["contents"] != new["contents"]:
        logger.warning("train_file is not the data that the checkpoint was reading, so it starts at epoch 1, row 1.")
        state.position = Position()
    elif old["contents"] != new["contents"]:
        logger.warning("train_file has changed since the checkpoint. Reading goes on at the same row number.")
    if len(paths) > 1 and _file_order(old) != _file_order(new) and state.position != Position(state.position.epoch):
        logger.warning("The seed or the shuffling has changed, and so has the files' order: the epoch starts again.")
        state.position = Position(state.position.epoch)
    if state.position.examples_done and old["order"] != new["order"]:
        changed = ", ".join(name for name, value in new["order"].items() if old["order"].get(name) != value)
        logger.warning(
            f"{changed} changed since the checkpoint, so the pool that it was in is read again from its start."
        )
        state.position = state.position._replace(examples_done=0)
    if any(old[part] != new[part] for part in ("contents", "order", "batching")):
        state.batches_per_epoch = state.steps_per_epoch = None


def _file_order(signature: dict[str, Any]) -> int | None:
    """The seed that shuffles the files, or None if they are read in order."""
    order = signature["order"]
    return int(order["random_seed"]) if order["sort_pool_size"] or order["shuffle_pool_size"] else None


def _signature(paths: Sequence[Path], options: Options) -> dict[str, Any]:
    """Everything that decides which row a position means. It has no folder names, so the data can be moved."""
    batching = {
        name: options[name] for name in ("batch_size", "in_tokens", "max_src_len", "max_tgt_len", "max_knowledge_len")
    }
    if options.batches.sample_packing:
        batching["sample_packing"] = True
    order = {name: options[name] for name in ("random_seed", "neg_pool_size", "mix_negative_sample")}
    order |= {
        name: options[name]
        for name in ("field_names", "role_names", "reply_turns", "last_turn_only", "val_set_size", "drop_remainder")
        if options[name] != SPECS[name].default
    }
    order["sort_pool_size"], order["shuffle_pool_size"] = pool_sizes(options.batches)
    return {
        "names": hashlib.sha256(
            b"/".join(os.fsencode(path.name + selection_of(path).suffix) for path in paths)
        ).hexdigest(),
        "contents": contents_digest(paths),
        "order": order | batching if order["sort_pool_size"] else order,
        "batching": batching,
    }
