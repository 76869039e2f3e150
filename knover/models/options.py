"""Options that add heads and losses to a model. Planning reads this module, so it must not import Paddle."""

from dataclasses import dataclass
from typing import Any, ClassVar

from knover.config.jobs import MODEL_JOBS, SCORED_JOBS
from knover.config.schema import option

_KEPT: dict[str, Any] = {"is_recorded": True, "is_in_json": True}


@dataclass(frozen=True)
class PlatoOptions:
    """Plato's losses"""

    JOBS = SCORED_JOBS
    WHEN: ClassVar[dict[str, Any]] = {"model": "Plato"}

    use_bow: bool = option(True, "Add the bag-of-words loss: the latent alone predicts the reply's tokens.", **_KEPT)
    use_entropy: bool = option(False, "Add the negative entropy of the latent's distribution to the loss.", **_KEPT)
    entropy_loss_coef: float = option(0.01, "The weight of that entropy term.", when={"use_entropy": True}, **_KEPT)
    use_nsp: bool = option(False, "Add a loss for telling the right reply from another row's.", **_KEPT)


@dataclass(frozen=True)
class NSPOptions:
    """NSPModel"""

    JOBS = SCORED_JOBS

    use_mlm: bool = option(True, "Add the masked language model loss.", when={"model": "NSPModel"}, **_KEPT)
    attention_style: str = option(
        "bidirectional",
        "For NSPModel and rerankers. unidirectional uses the generator's mask and pools the last token. "
        "causal, the default from a chat model, does too, and lets no token see a later one.",
        jobs=MODEL_JOBS,
        choices=("bidirectional", "unidirectional", "causal"),
        **_KEPT,
    )
