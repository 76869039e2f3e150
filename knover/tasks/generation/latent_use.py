"""How many of Plato's latent values training really uses."""

import math

import numpy as np

from knover.models.outlines import LATENT_COUNTS
from knover.tasks.totals import Totals

_COLLAPSED_BELOW = 1.5


def latents_in_use(totals: Totals) -> float:
    """The exponential of the mutual information between a reply and its latent value.

    It is the number of values if each reply has one and all are equally common. It is 1 if all replies get the same
    value, and also if each reply is spread over all values, which then say nothing about it.
    """
    examples = totals.counts["examples"]
    shares = totals.sums[LATENT_COUNTS] / examples
    entropy_of_all = -float(np.sum(shares * np.log(shares.clip(min=1e-12))))
    mean_entropy_of_one = -totals.sums.get("entropy_loss", 0.0) / examples
    return math.exp(entropy_of_all - mean_entropy_of_one)


def collapse_warnings(totals: Totals, num_latents: int) -> list[str]:
    in_use = latents_in_use(totals)
    if num_latents == 1 or not in_use < _COLLAPSED_BELOW:
        return []
    is_recognised = "entropy_loss" in totals.sums
    remedy = "Train with latent_assignment=clusters." if is_recognised else "The training replies are too alike."
    return [
        f"Plato's latent values have collapsed: in effect, {in_use:.1f} of the {num_latents} are in use, "
        f"so they will give much the same reply. {remedy}"
    ]
