"""The options of the preference tasks. Planning reads this module, so it must not import Paddle."""

from dataclasses import dataclass
from typing import Any

from knover.config.jobs import SCORED_JOBS
from knover.config.schema import option

_DPO_OR_KTO: dict[str, Any] = {"when": {"task": ("DPO", "KTO")}, "is_recorded": True}
_DPO: dict[str, Any] = {"when": {"task": "DPO"}, "is_recorded": True}
_KTO: dict[str, Any] = {"when": {"task": "KTO"}, "is_recorded": True}


@dataclass(frozen=True)
class PreferenceOptions:
    """Learning from preferences"""

    JOBS = SCORED_JOBS

    preference_beta: float = option(
        0.1, "The beta of DPO and KTO. A larger one keeps the model closer to its reference.", above=0, **_DPO_OR_KTO
    )
    reference_params: str = option(
        "",
        "The reference model, which must have the same architecture and tokenizer. "
        "Unset: the model that preference training started from.",
        **_DPO_OR_KTO,
    )
    reference_checksum: str = option(
        "", "What the reference's weights must hash to. Training records it, to notice a replaced model.", **_DPO_OR_KTO
    )
    sft_weight: float = option(
        0.0,
        "The weight of the ordinary loss on the good replies, added to the preference loss. "
        "It keeps their likelihood from falling.",
        at_least=0,
        **_DPO_OR_KTO,
    )
    dpo_loss_type: str = option(
        "sigmoid",
        "sigmoid is DPO's own loss, hinge is SLiC's, and ipo is IPO's, on log-probabilities per token.",
        choices=("sigmoid", "hinge", "ipo"),
        **_DPO,
    )
    kto_desirable_weight: float = option(1.0, "The weight of the replies with thumbs up.", at_least=0, **_KTO)
    kto_undesirable_weight: float = option(1.0, "The weight of the replies with thumbs down.", at_least=0, **_KTO)
    center_rewards_coefficient: float = option(
        0.0,
        "The weight of a penalty on the square of each pair's summed rewards, which keeps the rewards around 0.",
        at_least=0,
        when={"task": "RewardModeling"},
        is_recorded=True,
    )
