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


def cost_of_controls(sequences: int, has_grammar: bool, has_logprobs: bool) -> float:
    return sequences * (_GRAMMAR * has_grammar + _LOGPROBS * has_logprobs)


class PassCost:
    def __init__(self, config: ModelConfig, is_on_gpu: bool) -> None:
        weights_per_layer = 12 * config.hidden_size**2
        head_size = config.key_size + config.value_size
        self.fixed = _GPU_PASS if is_on_gpu else _CPU_PASS
        # Attention's small products and its softmax run at about half the speed of the large products.
        self._per_score = 2 * config.num_attention_heads * head_size / weights_per_layer
        self._per_read = self.fixed * config.num_key_value_heads * head_size / weights_per_layer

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
        divisible = self.of_step(shape) - self.of_step(shape._replace(sequences=0, sequences_per_slot=0))
        return min(math.ceil(divisible / budget), shape.sequences)
