"""Which back ends can do a model's work in a job, and which should."""

from typing import NamedTuple

from knover.checkpoint.exported import ExportedModel
from knover.common.errors import UserError
from knover.common.registry import MODELS
from knover.config.degrees import Degrees
from knover.config.options import Options
from knover.config.schema import EXPORT, REPLY_JOBS
from knover.planning.model_plan import ModelPlan
from knover.planning.option_checks import decodes, generates

# ONNX Runtime wins on few rows and on all that is not a product; Paddle's MKL wins on large products.
_WIDE = 1024


class BackendChoice(NamedTuple):
    needs_onnx: bool
    prefers_onnx: bool
    """On a CPU."""
    quantization: str


def choose_backend(job: Options, model: ModelPlan, degrees: Degrees) -> BackendChoice:
    """For the job's own model or its reranker. Raises UserError if what was asked for cannot be done."""
    backend, quantization = job.backend.backend, job.backend.quantization
    checkpoint, name = model.checkpoint, model.options.model.model
    work = _work(job, is_reranker=name != job.model.model)
    is_able = checkpoint is not None and work in MODELS.facts(name).get("onnx_work", ())
    if model.architecture.num_experts:
        is_able, name = False, "a mixture of experts"
    if degrees.mp > 1 or degrees.shards_weights:
        if backend == "onnx" or quantization != "none" or isinstance(checkpoint, ExportedModel):
            raise UserError("ONNX Runtime, which int8 and exports need, cannot split a model. Unset the degrees.")
        return BackendChoice(False, False, quantization)
    if isinstance(checkpoint, ExportedModel):
        if not is_able or backend == "paddle" or job.job in EXPORT:
            raise checkpoint.not_a_checkpoint()
        if job.is_given("quantization") and quantization != checkpoint.quantization:
            raise UserError(f"{checkpoint} was exported with quantization={checkpoint.quantization}. Unset the option.")
        return BackendChoice(True, True, checkpoint.quantization)
    if quantization != "none" and backend == "paddle":
        raise UserError(f"quantization={quantization} needs ONNX Runtime. Unset backend=paddle.")
    needs_onnx = quantization != "none" or backend == "onnx" or job.job in EXPORT
    if needs_onnx and not is_able:
        raise UserError(
            f"ONNX Runtime cannot {work} with {name if checkpoint else 'random weights'}. "
            "Unset backend and quantization, and use Paddle."
        )
    is_faster = model.architecture.hidden_size < _WIDE if name == "NSPModel" else decodes(job)
    is_free = backend == "auto" and not model.options.weights.asks_for_narrow_weights
    return BackendChoice(needs_onnx, needs_onnx or (is_able and is_faster and is_free), quantization)


def _work(job: Options, is_reranker: bool) -> str:
    if job.job in EXPORT:
        return "generate" if job.is_a("task", "DialogGeneration") else "score"
    if is_reranker:
        return "score"
    if job.job not in REPLY_JOBS:
        return job.job
    return "generate" if generates(job) else "score"
