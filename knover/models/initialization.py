"""Random starting weights."""

from collections.abc import Collection

import numpy as np

from knover.common.seeds import random_stream, truncated_normal
from knover.models.base import DialogueModel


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
            parameter.set_value(truncated_normal(rng, parameter.shape, model.config.initializer_range))
