"""What any checkpoint offers, whatever its format. Opening one does not import Paddle."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]

OPTIMIZER_SLOTS = ("moment1", "moment2", "beta1_pow_acc", "beta2_pow_acc")


class Checkpoint(ABC):
    path: Path
    shapes: Mapping[str, tuple[int, ...]]
    """The weights, under our names."""
    options: Mapping[str, Any]
    """What it records, as option values. This includes the paths of its own tokenizer and JSON."""
    can_resume: bool

    @abstractmethod
    def weight(self, name: str) -> Array: ...

    @abstractmethod
    def training_state(self) -> dict[str, Any]:
        """The step, and whatever else the format keeps of a run's progress."""

    @abstractmethod
    def training_tensor(self, slot: str, name: str) -> Array | None:
        """A weight's optimiser slot, or its value before averaging (slot `weight`)."""

    @abstractmethod
    def verify(self, for_resuming: bool) -> None:
        """Raise UserError, naming the file, if something that will be read is damaged."""

    def stored_name(self, name: str) -> str:
        """What a user would find this weight under."""
        return name
