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
    """Raises NotImplementedInOnnx, or OSError if the conversion cannot be written."""
    match_weights(model, checkpoint, is_new_stage=False)
    if isinstance(checkpoint, ExportedModel):
        backend = OnnxBackend(checkpoint.path, model.config)
    else:

        def convert_into(folder: Path) -> None:
            logger.info(f"Converting for ONNX Runtime, once, into {folder.parent}.")
            convert(model, checkpoint, quantization, folder)

        key = [GRAPH_VERSION, checkpoint.fingerprint(), dataclasses.asdict(model.config), quantization]
        key += [model.onnx_head, [name for name, _ in model.named_parameters()]]
        backend = load_converted(key, convert_into, partial(OnnxBackend, config=model.config))
    logger.info(f"Back end: ONNX Runtime on the CPU, {'float32' if quantization == 'none' else quantization}.")
    return backend


def convert(model: DialogueModel, checkpoint: Checkpoint, quantization: str, folder: Path) -> None:
    write_graph(folder, model, partial(finite_weight, checkpoint), int8=quantization == "int8")
