"""Prefill: each prompt is encoded once, however many replies continue it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from knover.backends.base import Backend, Cache, CacheIndex, Logits, Pass
from knover.config.data_options import BatchOptions
from knover.data.batch import Ints, Sequences, as_ints
from knover.data.batching import batches
from knover.data.record import Record
from knover.models import rotary
from knover.models.unified_transformer import UnifiedTransformer


class Prompt(NamedTuple):
    record: Record
    latent_id: int
    """Ignored by a model without latent values."""


class Encoded(NamedTuple):
    """A batch of prompts. Prompt i is in slot i of the cache."""

    prompts: Sequence[Prompt]
    tokens: Sequences
    cache: Cache
    lengths: Ints
    """[prompts]: the cache positions that each fills."""
    logits: Logits
    """[prompts, vocab_size], for the first token of a reply."""


class PromptEncoder:
    def __init__(self, model: UnifiedTransformer, backend: Backend, is_chat: bool) -> None:
        """With `is_chat`, the keys and values of the start that a prompt shares with the one before it are reused."""
        self.config = model.config
        self.backend = backend
        self._model = model
        # Where a context attends both ways, a new turn changes the keys and values of all the others.
        self._reuses_prefixes = is_chat and model.config.context_attention == "causal" and not model.has_latent
        self._previous: Encoded | None = None

    def encode(self, prompts: Sequence[Prompt]) -> Iterator[Encoded]:
        batching = BatchOptions(in_tokens=True, batch_size=self.backend.tokens_per_pass)
        for batch in batches(prompts, batching, lambda prompt: len(prompt.record)):
            yield self._encode(batch)

    def _encode(self, prompts: Sequence[Prompt]) -> Encoded:
        tokens = Sequences.of([prompt.record for prompt in prompts])
        latent_ids = as_ints(prompt.latent_id for prompt in prompts if self._model.has_latent)
        layout = self._model.layout(tokens)
        cache = self.backend.cache(len(tokens), layout.width, growth=0)
        inputs = Pass(tokens, layout, tokens.ends - 1, latent_ids)

        is_kept = self._reuses_prefixes and len(prompts) == 1
        if is_kept and self._previous and (reused := self._reusable_length(self._previous.tokens, tokens)):
            prefix = CacheIndex(np.zeros(reused, np.int64), np.arange(reused))
            cache.copy(prefix, self._previous.cache, prefix)
            rest = np.arange(reused, layout.width)
            inputs = Pass(tokens.at(rest), layout.only(rest), inputs.wanted - reused)

        lengths = tokens.lengths + int(self._model.has_latent)
        encoded = Encoded(prompts, tokens, cache, lengths, self.backend.next_token_logits(inputs, cache))
        if is_kept:
            self._previous = encoded
        return encoded

    def _reusable_length(self, previous: Sequences, current: Sequences) -> int:
        """The length of their common prefix. It never has the last token of `current`, which must give the logits."""
        if rotary.depends_on_length(self.config):
            before, now = (
                rotary.frequencies(self.config, sequence_length=item.pos_ids.max() + 1) for item in (previous, current)
            )
            if not np.array_equal(before, now):  # the cached keys are rotated by other angles
                return 0
        length = min(len(previous.token_ids), len(current.token_ids) - 1)
        differs = (previous.id_table()[:length] != current.id_table()[:length]).any(axis=1)
        return int(differs.argmax()) if differs.any() else length
