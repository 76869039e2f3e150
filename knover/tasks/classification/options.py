"""The options of Classifier. Planning reads this module, so it must not import Paddle."""

from dataclasses import dataclass
from typing import Any, ClassVar

from knover.config.jobs import MODEL_JOBS
from knover.config.schema import option

MAX_CLASSES = 10_000


@dataclass(frozen=True)
class ClassifierOptions:
    """Classifier"""

    JOBS = MODEL_JOBS
    WHEN: ClassVar[dict[str, Any]] = {"model": "Classifier"}

    num_classes: int = option(
        2,
        "The number of labels. Unset: as many as the checkpoint or train_file has.",
        at_least=2,
        at_most=MAX_CLASSES,
        is_recorded=True,
        is_in_json=True,
    )
    label_names: str = option(
        "",
        "The names of the classes 0, 1, 2 and so on, separated by commas, or by newlines if a name has a comma. "
        "Unset: the checkpoint's, or those in train_file in alphabetical order.",
        is_recorded=True,
    )
