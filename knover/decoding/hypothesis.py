"""A reply as far as it has been decoded."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from knover.config.decoding_options import DecodingOptions
from knover.decoding.token_logprobs import TokenLogprob

if TYPE_CHECKING:
    from knover.decoding.guide import Guide


@dataclass(frozen=True, slots=True)
class Hypothesis:
    prompt: int
    """The index of its prompt among those of its search."""
    sample: int = 0
    token_ids: tuple[int, ...] = ()
    log_probability: float = 0.0
    parent: int = 0
    """The sequence, among those of its search, whose logits its last token was chosen from."""
    logprobs: tuple[TokenLogprob, ...] = ()
    """One for each token, if the option logprobs is on."""
    guide: "Guide | None" = None
    """Its place in the grammar, if the reply is constrained."""

    def extended(self, token_id: int, log_probability: float, parent: int) -> "Hypothesis":
        return Hypothesis(
            self.prompt,
            self.sample,
            (*self.token_ids, int(token_id)),
            self.log_probability + float(log_probability),
            int(parent),
            self.logprobs,
            self.guide,
        )

    def score(self, options: DecodingOptions) -> float:
        length = len(self.token_ids)
        if options.length_average:
            return self.log_probability / length
        return self.log_probability / float(((5 + length) / 6) ** options.length_penalty)
