"""Options that add heads and losses to a model. Planning reads this module, so it must not import Paddle."""

from dataclasses import dataclass
from typing import Any, ClassVar

from knover.config.jobs import MODEL_JOBS, SCORED_JOBS, TRAIN
from knover.config.schema import option

_KEPT: dict[str, Any] = {"is_recorded": True, "is_in_json": True}


@dataclass(frozen=True)
class PlatoOptions:
    """Plato's latent values and losses"""

    JOBS = SCORED_JOBS
    WHEN: ClassVar[dict[str, Any]] = {"model": "Plato"}

    latent_assignment: str = option(
        "recognition",
        "How a training reply gets its latent value. With recognition, the model learns to tell it, as in Knover, and "
        "the values often collapse into one. With clusters, the job clusters the replies first, and the value is the "
        "reply's cluster. Unset with latent_position=reply: clusters.",
        choices=("recognition", "clusters"),
        **_KEPT,
    )
    latent_position: str = option(
        "context",
        "Where the latent value enters. context makes it a token before the context, as in Knover. reply adds it to "
        "the token that starts the reply, so that a context is encoded once for all values. "
        "Unset with a chat model: reply.",
        choices=("context", "reply"),
        **_KEPT,
    )
    latent_noise: float = option(
        0.0,
        "The share of training replies that get a random latent value in place of their cluster. A value that does not "
        "suit a context then falls back on a reply that does, at some cost in variety.",
        jobs=TRAIN,
        when={"model": "Plato", "latent_assignment": "clusters"},
        at_least=0,
        below=1,
    )
    latent_type_size: int = option(
        0,
        "The number of latent values. 0: as in the architecture JSON. Unset with a chat model: 8.",
        at_least=0,
        at_most=1024,
        is_recorded=True,
    )
    use_bow: bool = option(
        True,
        "Add the bag-of-words loss: the latent alone predicts the reply's tokens. "
        "Unset with latent_assignment=clusters: false.",
        **_KEPT,
    )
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
