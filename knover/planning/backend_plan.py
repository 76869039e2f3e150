"""Which back ends can do a model's work in a job, and which should."""

from typing import NamedTuple

from knover.backends.support import why_onnx_cannot
from knover.checkpoint.exported import ExportedModel
from knover.common.errors import UserError
from knover.config.degrees import Degrees
from knover.config.jobs import EVALUATE, TRAIN
from knover.config.options import Options
from knover.planning.job_spec import job_spec
from knover.planning.model_plan import ModelPlan
from knover.tasks.table import model_spec, task_spec

# ONNX Runtime is faster on small products and on everything else; Paddle's MKL is faster on large products.
_WIDE = 1024


class BackendChoice(NamedTuple):
    needs_onnx: bool
    prefers_onnx: bool
    """On a CPU."""
    quantization: str


def choose_backend(job: Options, model: ModelPlan, degrees: Degrees) -> BackendChoice:
    """For the job's own model or its reranker. Raises UserError if what was asked for cannot be done."""
    backend, quantization, checkpoint = job.backend.backend, job.backend.quantization, model.checkpoint
    is_export = job_spec(job).needs_onnx
    work = _work(job, model)
    obstacle = _onnx_obstacle(model, work)
    if degrees.mp * degrees.cp * degrees.ep > 1 or degrees.shards_weights:
        if backend == "onnx" or quantization != "none" or isinstance(checkpoint, ExportedModel):
            raise UserError("ONNX Runtime, which int8, int4 and exports need, cannot split a model. Unset the degrees.")
        return BackendChoice(False, False, quantization)
    if isinstance(checkpoint, ExportedModel):
        if obstacle or backend == "paddle" or is_export:
            raise checkpoint.not_a_checkpoint()
        if job.is_given("quantization") and quantization != checkpoint.quantization:
            raise UserError(f"{checkpoint} was exported with quantization={checkpoint.quantization}. Unset the option.")
        return BackendChoice(True, True, checkpoint.quantization)
    if quantization != "none" and backend == "paddle":
        raise UserError(f"quantization={quantization} needs ONNX Runtime. Unset backend=paddle.")
    if quantization != "none" or backend == "onnx" or is_export:
        if obstacle:
            raise UserError(
                f"ONNX Runtime cannot {work} with {obstacle}. Unset backend and quantization, and use Paddle."
            )
        return BackendChoice(True, True, quantization)
    if task_spec(model.options).generated_fields:
        is_faster = task_spec(job).decodes(job)
    else:
        is_faster = model.architecture.hidden_size < _WIDE
    is_free = backend == "auto" and not model.options.weights.asks_for_narrow_weights
    return BackendChoice(False, is_free and is_faster and not obstacle, quantization)


def _work(job: Options, model: ModelPlan) -> str:
    """What the job asks of the model, in the words of `ModelSpec.onnx_work`."""
    task = task_spec(model.options)
    if task is not task_spec(job):  # a reranker
        return "score"
    if job_spec(job).needs_onnx:
        return "generate" if task.generated_fields else "score"
    if job.job.does(TRAIN):
        return "train"
    if job.job.does(EVALUATE):
        return "evaluate"
    return "generate" if task.generates(job) else "score"


def _onnx_obstacle(model: ModelPlan, work: str) -> str | None:
    """What ONNX Runtime cannot do the work with, or None if it can."""
    spec = model_spec(model.options)
    if not model.checkpoint:
        return "random weights"
    if unsupported := why_onnx_cannot(model.architecture):
        return unsupported
    return None if spec and work in spec.onnx_work else model.options.model.model
