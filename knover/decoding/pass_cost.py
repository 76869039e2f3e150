"""An estimate of what a forward pass costs, from its shape alone, so that every rank comes to the same figure.

The unit is what one more token adds to a pass over short sequences.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from knover.config.model_config import ModelConfig

_CPU_PASS, _GPU_PASS = 16, 256
"""Reading the weights takes about as long as computing with so many tokens."""
_CHOICE = 0.5
"""A sequence's token also needs its logits, and a choice among them."""
_GRAMMAR, _LOGPROBS = 4.0, 1.0
"""For each sequence: a mask and the search for a way to close the JSON; a second softmax and top k."""
_READS_PER_COPY = 32
"""Mostly for the new pages that a copy writes to."""
MOST_GUESSES = 15
_GUESS_MARGIN = 2.5
"""A guess must be likely to save so many times its cost. In int8, the first few rows cost twice the estimate."""
_OWN_EXPERTS = 0.25
"""In a mixture of experts, the share of a pass that a further token spends on reading experts that no other needs."""


class StepShape(NamedTuple):
    """The size of a decoding step."""

    sequences: int
    slots: int
    sequences_per_slot: int
    width: int
    """The cache positions in use in the fullest slot."""
    controls: float = 0.0
    """The cost of its grammars and log-probabilities, from `cost_of_controls`."""

    @classmethod
    def together(cls, shapes: Iterable["StepShape"]) -> "StepShape":
        """Attention pads every slot to the largest."""
        sequences, slots, sequences_per_slot, widths, controls = zip(*shapes, strict=True)
        return cls(sum(sequences), sum(slots), max(sequences_per_slot), max(widths), sum(controls))


class GuessLimits(NamedTuple):
    """Which of prompt lookup's guesses are worth a place in a step."""

    most: int = 0
    """After each sequence."""
    least_chance: float = 1.0
    """Of being right."""


def cost_of_controls(sequences: int, has_grammar: bool, has_logprobs: bool) -> float:
    return sequences * (_GRAMMAR * has_grammar + _LOGPROBS * has_logprobs)


class PassCost:
    def __init__(self, config: ModelConfig, is_on_gpu: bool) -> None:
        weights_per_layer = 12 * config.hidden_size**2
        head_size = config.key_size + config.value_size
        if config.multi_latent_attention:  # each head meets the whole cached entry, as its key and as its value
            head_size = 2 * config.cached_values
        self.fixed = _GPU_PASS if is_on_gpu else _CPU_PASS
        self._has_experts = config.num_experts > 0
        # Attention's small products and its softmax run at about half the speed of the large products.
        self._per_score = 2 * config.num_attention_heads * head_size / weights_per_layer
        self._per_read = self.fixed * config.cached_values / weights_per_layer

    def of_prefill(self, tokens: int, width: int) -> float:
        """For tokens that each see up to `width` positions."""
        return self.fixed + tokens * (1 + self._per_score * width)

    def of_step(self, shape: StepShape) -> float:
        per_position = self._per_read + self._per_score * shape.sequences_per_slot
        attention = shape.slots * shape.width * per_position
        return self.fixed + (1 + _CHOICE) * shape.sequences + attention + shape.controls

    def of_copy(self, positions: int) -> float:
        return _READS_PER_COPY * self._per_read * positions

    def of_choosing(self, sequences: int) -> float:
        """The part of a step that is not its pass."""
        return _CHOICE * sequences

    def chunk_length(self, budget: int, start: int) -> int:
        """How many tokens from position `start` on cost as much as `budget` at a prompt's beginning."""
        return max(int(budget / (1 + self._per_score * start)), min(budget, self.fixed))

    def copy_length(self, budget: int) -> int:
        return max(int(budget / self.of_copy(1)), budget)

    def passes_for(self, budget: int, shape: StepShape) -> int:
        """Into how many passes a step must be divided. Each of them reads the weights and the cache again."""
        return min(math.ceil(self._of_sequences(shape) / budget), shape.sequences)

    def guess_limits(self, budget: int, shape: StepShape) -> GuessLimits:
        """Guesses may at most double the cost of a step, and never divide it into passes.

        A right guess saves one sequence's share of a step. So the more sequences there are, the surer it must be.
        """
        step, per_round = self.of_step(shape), self._of_sequences(shape)
        per_guess = self._of_sequences(shape._replace(sequences=1, sequences_per_slot=1))
        if self._has_experts:
            per_guess += _OWN_EXPERTS * self.fixed / shape.sequences
        least_chance = _GUESS_MARGIN * per_guess / (step / shape.sequences)
        if least_chance >= 1:
            return GuessLimits()
        most = int(min(step, budget - per_round) / per_round)
        return GuessLimits(min(max(most, 0), MOST_GUESSES), least_chance)

    def _of_sequences(self, shape: StepShape) -> float:
        """The part of a step's cost that grows with its sequences."""
        return self.of_step(shape) - self.of_step(shape._replace(sequences=0, sequences_per_slot=0))
