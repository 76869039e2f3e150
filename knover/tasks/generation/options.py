"""The options of DialogGeneration. Those of decoding and ranking are in config/decoding_options.py."""

from dataclasses import dataclass
from typing import Any, ClassVar

from knover.config.jobs import EVALUATE, INFER
from knover.config.schema import option


@dataclass(frozen=True)
class GenerationOptions:
    """Generating and evaluating replies"""

    WHEN: ClassVar[dict[str, Any]] = {"task": "DialogGeneration"}

    do_generation: bool = option(True, "false scores each row's tgt instead of writing a reply.", jobs=INFER)
    tgt_as_prefix: bool = option(
        False, "Make each reply continue the row's tgt.", jobs=INFER, when={"do_generation": True}
    )
    generation_metrics: bool = option(
        False, "Also write replies, with the decoding and ranking options, and score them.", jobs=EVALUATE
    )
    context_ablation: bool = option(
        False,
        "Also score the replies with their history dropped, shuffled or swapped, and without knowledge.",
        jobs=EVALUATE,
    )
    marginal_likelihood: bool = option(
        False,
        "Also average each reply's likelihood over all latent values. Unlike ppl, that is comparable with other "
        "models.",
        jobs=EVALUATE,
        when={"model": "Plato"},
    )
