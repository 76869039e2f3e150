"""Random starting weights."""

from collections.abc import Collection

import numpy as np

from knover.common.seeds import random_stream, truncated_normal
from knover.config.lora_targets import TOKEN_DELTA
from knover.models.base import DialogueModel
from knover.models.narrow_weights import fill_weight, named_weights


def initialize(model: DialogueModel, names: Collection[str], seed: int) -> None:
    """Draw the named matrices from a truncated normal. Biases stay 0, norm scales 1, and an adapter adds nothing yet.

    Each matrix has its own random stream, so the result does not depend on the device or on what else is drawn.
    """
    for name, weight in named_weights(model).items():
        if name not in names:
            continue
        rng = random_stream(seed, "weights", name)
        if len(weight.shape) == 1 or name.endswith((".lora_b", TOKEN_DELTA)):
            weight.initialize()
        elif name.endswith(".lora_a"):  # uniform within 1 / sqrt(inputs), as in peft
            fill_weight(weight, rng.uniform(-1, 1, weight.shape).astype(np.float32) * weight.shape[0] ** -0.5)
        else:
            fill_weight(weight, truncated_normal(rng, weight.shape, model.config.initializer_range))
