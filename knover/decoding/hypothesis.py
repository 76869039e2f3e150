"""A reply as far as it has been decoded."""

from dataclasses import dataclass

from knover.config.decoding_options import DecodingOptions


@dataclass(frozen=True, slots=True)
class Hypothesis:
    prompt: int
    """The index of its prompt among those of its search."""
    sample: int = 0
    token_ids: tuple[int, ...] = ()
    log_probability: float = 0.0
    parent: int = 0
    """The sequence, among those of its search, whose logits its last token was chosen from."""

    def extended(self, token_id: int, log_probability: float, parent: int) -> "Hypothesis":
        return Hypothesis(
            self.prompt,
            self.sample,
            (*self.token_ids, int(token_id)),
            self.log_probability + float(log_probability),
            int(parent),
        )

    def score(self, options: DecodingOptions) -> float:
        length = len(self.token_ids)
        if options.length_average:
            return self.log_probability / length
        return self.log_probability / float(((5 + length) / 6) ** options.length_penalty)
