"""Random starting weights."""

from collections.abc import Collection

import numpy as np

from knover.common.seeds import random_stream
from knover.models.base import DialogueModel

_TRUNCATION = 2.0


def initialize(model: DialogueModel, names: Collection[str], seed: int) -> None:
    """Draw the named matrices from a truncated normal. Biases stay 0, norm scales 1, and an adapter adds nothing yet.

    Each has its own stream, so the result does not depend on the device or on what else is drawn.
    """
    for name, parameter in model.trainable().items():
        if name not in names:
            continue
        parameter.initialize()
        if parameter.ndim == 1 or name.endswith(".lora_b"):
            continue
        rng = random_stream(seed, "weights", name)
        if name.endswith(".lora_a"):
            parameter.set_value(rng.uniform(-1, 1, parameter.shape).astype(np.float32) * parameter.shape[0] ** -0.5)
        else:
            values = rng.standard_normal(int(np.prod(parameter.shape)), np.float32)
            redrawn = np.flatnonzero(np.abs(values) > _TRUNCATION)
            while len(redrawn):
                values[redrawn] = rng.standard_normal(len(redrawn), np.float32)
                redrawn = redrawn[np.abs(values[redrawn]) > _TRUNCATION]
            parameter.set_value(values.reshape(parameter.shape) * np.float32(model.shape.initializer_range))
