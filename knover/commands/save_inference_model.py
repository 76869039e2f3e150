"""A checkpoint as an ONNX graph, in a folder that jobs and other programs can run."""

import logging
from dataclasses import dataclass
from pathlib import Path

from knover.checkpoint.exported import EXPORT_MANIFEST, FORMAT_VERSION
from knover.checkpoint.manifest import ARCHITECTURE, seal, write_json
from knover.common.errors import Findings
from knover.common.writing import new_folder
from knover.config.jobs import BUILDS_A_MODEL
from knover.config.options import Options
from knover.config.schema import option
from knover.planning.job_spec import JobSpec, Needs
from knover.planning.plan import Plan

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportOptions:
    """The ONNX export"""

    inference_model_path: str = option(
        "output/inference_model", "A new or empty folder for the ONNX export.", is_output_path=True
    )


def run(plan: Plan) -> None:
    from knover.backends.onnx_loading import convert
    from knover.checkpoint.matching import match_weights
    from knover.commands.paddle_models import declare_model

    options = plan.options
    model, checkpoint = declare_model(plan.model)
    assert checkpoint
    match_weights(model.weight_shapes(), checkpoint, is_new_stage=False)
    with new_folder(Path(options.of(ExportOptions).inference_model_path)) as folder:
        folder.mkdir()
        convert(model, checkpoint, options.backend.quantization, folder)
        write_json(folder / ARCHITECTURE, model.config.to_json())
        entries = {
            "options": options.replace(lora_rank=0).recorded(),
            "quantization": options.backend.quantization,
            "shapes": model.weight_shapes(),
        }
        seal(folder / EXPORT_MANIFEST, FORMAT_VERSION, plan.tokenizer.files, entries)
    logger.info(f"Wrote {options.of(ExportOptions).inference_model_path}. Use it as init_params or nsp_init_params.")


def _check(options: Options, findings: Findings) -> None:
    folder = Path(options.of(ExportOptions).inference_model_path)
    if folder.is_dir() and any(folder.iterdir()):
        findings.problems.append(f"inference_model_path: {folder} is not empty. Name a new or empty folder.")


SPEC = JobSpec(
    name="save_inference_model",
    summary="Export init_params for ONNX Runtime, into inference_model_path.",
    run=run,
    needs=Needs.TRAINED_MODEL,
    kinds=BUILDS_A_MODEL,
    options=(ExportOptions,),
    also_takes=("quantization",),
    never_takes=("weight_dtype", "load_in_8bit", "load_in_4bit"),
    args_variable="save_args",
    check=_check,
    needs_onnx=True,
)
