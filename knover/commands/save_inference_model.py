"""A checkpoint as an ONNX graph, in a folder that jobs and other programs can run."""

import logging
from pathlib import Path

from knover.backends.onnx_loading import convert
from knover.checkpoint.exported import EXPORT_MANIFEST, FORMAT_VERSION
from knover.checkpoint.loading import match_weights
from knover.checkpoint.manifest import ARCHITECTURE, seal, write_json
from knover.commands.building import declare_model
from knover.common.writing import new_folder
from knover.planning.plan import Plan

logger = logging.getLogger(__name__)


def run(plan: Plan) -> None:
    options = plan.options
    model, checkpoint = declare_model(plan.model)
    assert checkpoint
    match_weights(model, checkpoint, is_new_stage=False)
    with new_folder(Path(options.files.inference_model_path)) as folder:
        folder.mkdir()
        convert(model, checkpoint, options.backend.quantization, folder)
        write_json(folder / ARCHITECTURE, model.config.to_json())
        entries = {
            "options": options.replace(lora_rank=0).recorded(),
            "quantization": options.backend.quantization,
            "shapes": {name: list(weight.shape) for name, weight in model.named_parameters()},
        }
        seal(folder / EXPORT_MANIFEST, FORMAT_VERSION, plan.tokenizer.files, entries)
    logger.info(f"Wrote {options.files.inference_model_path}. Use it as init_params or nsp_init_params.")
