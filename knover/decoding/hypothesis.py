"""A reply in the making."""

from dataclasses import dataclass

from knover.config.decoding_options import DecodingOptions


@dataclass(frozen=True, slots=True)
class Hypothesis:
    prompt: int
    """Its index in the session."""
    sample: int = 0
    token_ids: tuple[int, ...] = ()
    log_probability: float = 0.0
    parent_row: int = 0
    """The session's row that its last token was chosen from."""

    def extended(self, token_id: int, log_probability: float, row: int) -> "Hypothesis":
        return Hypothesis(
            self.prompt,
            self.sample,
            (*self.token_ids, int(token_id)),
            self.log_probability + float(log_probability),
            row,
        )

    def score(self, options: DecodingOptions) -> float:
        length = len(self.token_ids)
        if options.length_average:
            return self.log_probability / length
        return self.log_probability / float(((5 + length) / 6) ** options.length_penalty)
