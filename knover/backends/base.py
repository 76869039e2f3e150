"""What inference asks of a back end: a key-value cache, and the logits of one forward pass."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol, Union

import numpy as np

from knover.config.model_config import ModelConfig
from knover.data.batch import Ints, Sequences
from knover.models.layout import Layout
from knover.models.outlines import GeneratorOutline
from knover.runtime.tensors import Floats

if TYPE_CHECKING:
    from paddle import Tensor

Logits = Union[Floats, "Tensor"]
"""[sequences, vocab_size], in float32: an array, or a tensor that has stayed on a GPU."""


@dataclass(frozen=True)
class Pass:
    """The inputs of one forward pass."""

    tokens: Sequences
    layout: Layout
    wanted: Ints
    """The indices of the tokens whose logits are needed."""
    latent_ids: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    """Plato's latent tokens. In `layout` and `wanted` they come after the others."""

    @classmethod
    def with_latents(cls, model: GeneratorOutline, tokens: Sequences, wanted: Ints, latent_ids: Ints) -> "Pass":
        """A pass over whole sequences, with a latent value for each. A model without latent values ignores them."""
        layout = model.layout(tokens)
        if model.has_latent_token:
            return cls(tokens, layout, wanted, latent_ids)
        return cls(tokens.with_reply_latents(latent_ids) if model.has_latent else tokens, layout, wanted)


class CacheIndex(NamedTuple):
    """Entry i of a cache is at (slots[i], positions[i])."""

    slots: Ints
    positions: Ints


class Cache(Protocol):
    """Every layer's keys and values, as [slots, positions], preallocated and written in place."""

    num_slots: int
    capacity: int
    """The number of positions in each slot."""

    def copy(self, index: CacheIndex, source: "Cache", source_index: CacheIndex) -> None:
        """Copy entries from another cache of the same back end."""


def cache_values_per_token(config: ModelConfig) -> int:
    return config.num_hidden_layers * config.cached_values


class Backend(Protocol):
    tokens_per_pass: int
    """How many tokens a pass should hold, where there is a choice."""
    cache_bytes_per_token: int
    is_on_gpu: bool
    is_paddle: bool
    """Whether it runs the model's own layers. Otherwise a task's model is only an outline."""

    def cache(self, num_slots: int, length: int, growth: int) -> Cache:
        """A cache with `length` positions, and room for some decoding steps that each fill `growth` more."""

    def logits(self, inputs: Pass, cache: Cache | None = None) -> Floats:
        """[wanted, outputs]. With a cache, the tokens' keys and values are stored in it, and they see earlier ones."""

    def next_token_logits(self, inputs: Pass, cache: Cache) -> Logits:
        """As `logits`, but they are not copied from a GPU to the host."""
