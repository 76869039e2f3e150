"""What a run must remember, besides tensors, to continue exactly."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from knover.data.rows import Cursor
from knover.data.stream import Position


@dataclass
class TrainingState:
    """There is no random state here: every draw is a function of the seed and of the step or the row."""

    step: int = 0
    schedule_origin: int = 0
    """The step before the first update, which is where the learning rate's schedule starts."""
    position: Position = field(default_factory=Position)
    data_signature: dict[str, Any] = field(default_factory=dict)
    """The files and options that `position` refers to."""
    batches_per_epoch: int | None = None
    steps_per_epoch: int | None = None
    extra_updates: int = 0
    """Added to num_epochs x steps_per_epoch to give the run's length. It is 0 until the data or batching changes."""

    best_of: str = ""
    """The eval_metric that `best_metric` is a value of."""
    best_on: str = ""
    """A digest of the validation data that it was measured on."""
    best_metric: float | None = None
    best_step: int | None = None
    best_on_schedule: float | None = None
    """The best metric for early stopping. It leaves out the extra validation at the end of a run."""
    validations_since_best: int = 0
    validated_step: int | None = None
    owes_validation: bool = False
    """A validation was due at this step, and a signal cut it short."""
    validation_is_finite: bool = True

    loss_scale: float | None = None
    clean_steps: int = 0
    overflows_in_a_row: int = 0
    nonfinite_in_a_row: int = 0
    spikes_in_a_row: int = 0

    def beats(self, value: float, other: float | None) -> bool:
        sign = -1 if self.best_of.startswith("-") else 1
        return math.isfinite(value) and (other is None or sign * value > sign * other)

    def to_json(self) -> dict[str, Any]:
        epoch, window, examples_done = self.position
        position = {"epoch": epoch, "window": window._asdict(), "examples_done": examples_done}
        return dataclasses.asdict(self) | {"position": position}

    def updated_from(self, stored: Mapping[str, Any]) -> "TrainingState":
        values = dict(stored)
        if position := values.get("position"):
            values["position"] = Position(position["epoch"], Cursor(**position["window"]), position["examples_done"])
        return dataclasses.replace(self, **values)
