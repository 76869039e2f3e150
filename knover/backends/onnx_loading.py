"""From a checkpoint to a running ONNX back end."""

import dataclasses
import logging
from functools import partial
from pathlib import Path

from knover.backends.conversions import load_converted
from knover.backends.onnx_backend import OnnxBackend
from knover.backends.onnx_graph import GRAPH_VERSION, write_graph
from knover.checkpoint.base import Checkpoint
from knover.checkpoint.exported import ExportedModel
from knover.checkpoint.loading import finite_weight, match_weights
from knover.models.base import DialogueModel

logger = logging.getLogger(__name__)


def load_onnx(model: DialogueModel, checkpoint: Checkpoint, quantization: str) -> OnnxBackend:
    match_weights(model, checkpoint, is_new_stage=False)
    if isinstance(checkpoint, ExportedModel):
        backend = OnnxBackend(checkpoint.path, model.config)
    else:

        def convert_into(folder: Path) -> None:
            logger.info(f"Converting for ONNX Runtime, once, into {folder.parent}.")
            convert(model, checkpoint, quantization, folder)

        key = [GRAPH_VERSION, checkpoint.fingerprint(), dataclasses.asdict(model.config), quantization]
        backend = load_converted(
            [*key, list(model.trainable())], convert_into, partial(OnnxBackend, config=model.config)
        )
    logger.info(f"Back end: ONNX Runtime on the CPU, {'float32' if quantization == 'none' else quantization}.")
    return backend


def convert(model: DialogueModel, checkpoint: Checkpoint, quantization: str, folder: Path) -> None:
    write_graph(
        folder, model.config, set(model.trainable()), partial(finite_weight, checkpoint), quantization == "int8"
    )
