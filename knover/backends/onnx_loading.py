"""From a checkpoint to a running ONNX back end."""

import dataclasses
import logging
from functools import partial
from pathlib import Path

from knover.backends.compiled.library import InstructionSet, find_kernels
from knover.backends.conversions import load_converted
from knover.backends.onnx_backend import OnnxBackend
from knover.backends.support import GRAPH_VERSION
from knover.checkpoint.base import Checkpoint
from knover.checkpoint.exported import ExportedModel
from knover.checkpoint.matching import finite_weight, match_weights
from knover.models.outlines import ModelOutline

logger = logging.getLogger(__name__)


def load_onnx(model: ModelOutline, checkpoint: Checkpoint, quantization: str) -> OnnxBackend:
    """Raises NotImplementedInOnnx, or OSError if the conversion cannot be written."""
    shapes = model.weight_shapes()
    match_weights(shapes, checkpoint, is_new_stage=False)
    if isinstance(checkpoint, ExportedModel):
        backend, instructions = OnnxBackend(checkpoint.path, model.config), None
    else:
        kernels = find_kernels()
        instructions = kernels.instructions if kernels else None

        def convert_into(folder: Path) -> None:
            logger.info(f"Converting for ONNX Runtime, once, into {folder.parent}.")
            convert(model, checkpoint, quantization, folder, instructions)

        key = [GRAPH_VERSION, checkpoint.fingerprint(), dataclasses.asdict(model.config), quantization]
        key += [model.onnx_head, sorted(shapes), instructions]
        backend = load_converted(key, convert_into, partial(OnnxBackend, config=model.config, kernels=kernels))
    precision = "float32" if quantization == "none" else quantization
    source = f"knover's, for {instructions.name}" if instructions else "its own"
    logger.info(f"Back end: ONNX Runtime on the CPU, {precision}. Kernels: {source}.")
    return backend


def convert(
    model: ModelOutline,
    checkpoint: Checkpoint,
    quantization: str,
    folder: Path,
    instructions: InstructionSet | None = None,
) -> None:
    """Without `instructions`, the graph has only operators that ONNX Runtime provides."""
    from knover.backends.onnx_graph import write_graph  # a cached conversion need not pay for importing onnx

    write_graph(folder, model, partial(finite_weight, checkpoint), quantization, instructions)
