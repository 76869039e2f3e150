"""Random starting weights."""

from collections.abc import Collection

import numpy as np

from knover.common.seeds import random_stream
from knover.models.base import DialogueModel

_TRUNCATION = 2.0


def initialize(model: DialogueModel, names: Collection[str], seed: int) -> None:
    """Draw the named matrices from a truncated normal. Biases stay 0 and norm scales 1.

    Each has its own stream, so the result does not depend on the device or on what else is drawn.
    """
    for name, parameter in model.named_parameters():
        if name in names and parameter.ndim > 1:
            rng = random_stream(seed, "weights", name)
            values = rng.standard_normal(int(np.prod(parameter.shape)), np.float32)
            redrawn = np.flatnonzero(np.abs(values) > _TRUNCATION)
            while len(redrawn):
                values[redrawn] = rng.standard_normal(len(redrawn), np.float32)
                redrawn = redrawn[np.abs(values[redrawn]) > _TRUNCATION]
            parameter.set_value(values.reshape(parameter.shape) * np.float32(model.shape.initializer_range))
