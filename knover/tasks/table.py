"""Every task and model. A new one is a folder beside this file, and a line here."""

from knover.checkpoint.base import Checkpoint
from knover.common.registry import MODELS, TASKS
from knover.config.options import Options
from knover.tasks.classification import spec as classification
from knover.tasks.diamante import spec as diamante
from knover.tasks.embedding import spec as embedding
from knover.tasks.generation import spec as generation
from knover.tasks.kag import spec as kag
from knover.tasks.next_sentence import spec as next_sentence
from knover.tasks.preference import spec as preference
from knover.tasks.spec import ModelSpec, TaskSpec

for _module in (
    generation,
    next_sentence,
    classification,
    preference,
    diamante,
    embedding,
    kag,
):
    for _task in _module.TASKS:
        TASKS.add(_task)
    for _model in _module.MODELS:
        MODELS.add(_model)

# For the tools, which have no task, and for a conf that names no model.
_NO_TASK = TaskSpec(name="", implementation="", uses_labels=True)


def task_spec(options: Options) -> TaskSpec:
    spec: TaskSpec = TASKS.get(options.model.task, _NO_TASK)
    return spec


def model_spec(options: Options) -> ModelSpec | None:
    spec: ModelSpec | None = MODELS.get(options.model.model)
    return spec


def model_in(checkpoint: Checkpoint) -> ModelSpec | None:
    """The model whose head a checkpoint has trained. None for a plain generator, or an encoder without a head."""
    recorded = checkpoint.options.get("model")
    candidates: list[ModelSpec] = [MODELS[recorded]] if recorded else list(MODELS.values())
    return next((spec for spec in candidates if spec.is_trained_in(checkpoint)), None)
