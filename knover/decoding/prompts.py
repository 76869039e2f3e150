"""Prefill: each prompt is encoded once, however many replies continue it."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from knover.backends.base import Backend, Cache, CacheIndex, Logits, Pass
from knover.config.data_options import BatchOptions
from knover.data.batch import Ints, Sequences, as_ints
from knover.data.batching import batches
from knover.data.record import Record
from knover.models import rotary
from knover.models.layout import Bools, Layout, index_within_group
from knover.models.unified_transformer import UnifiedTransformer


class Prompt(NamedTuple):
    record: Record
    latent_id: int
    """Ignored by a model without latent values."""


class Encoded(NamedTuple):
    """A batch of prompts, in one cache."""

    prompts: Sequence[Prompt]
    last_ids: Ints
    """[prompts, 4]: the id, type, position and role of each prompt's last token."""
    cache: Cache
    slots: Ints
    """[prompts]"""
    visible: Bools
    """[prompts, positions]: the positions of its slot that hold each prompt's tokens."""
    logits: Logits
    """[prompts, vocab_size], for the first token of a reply."""


class PromptEncoder:
    def __init__(self, model: UnifiedTransformer, backend: Backend, is_chat: bool) -> None:
        """With `is_chat`, the keys and values of the start that a prompt shares with the one before it are reused."""
        self.config = model.config
        self.backend = backend
        self._model = model
        # Where a context attends both ways, a new turn changes the keys and values of all the others.
        self._reuses_prefixes = is_chat and model.config.context_attention == "causal" and not model.has_latent_token
        self._previous: tuple[Sequences, Cache] | None = None

    def shares_context(self, record: Record) -> bool:
        """Whether the latent values differ only in the prompt's last token, so that the rest is encoded once."""
        model = self._model
        has_latent_at_end = model.has_latent and not model.has_latent_token and not record.reply_ids
        return has_latent_at_end and len(record) > 1 and not rotary.depends_on_length(self.config)

    def encode(self, prompts: Sequence[Prompt]) -> Iterator[Encoded]:
        batching = BatchOptions(in_tokens=True, batch_size=self.backend.tokens_per_pass)
        for is_shared, run in groupby(prompts, lambda prompt: self.shares_context(prompt.record)):
            if is_shared:
                groups = [list(group) for _, group in groupby(run, lambda prompt: id(prompt.record))]
                yield from map(self._encode_shared, batches(groups, batching, lambda group: len(group[0].record)))
            else:
                yield from map(self._encode, batches(run, batching, lambda prompt: len(prompt.record)))

    def _encode(self, prompts: Sequence[Prompt]) -> Encoded:
        """Each prompt gets a slot of its own."""
        tokens = Sequences.of([prompt.record for prompt in prompts])
        latent_ids = as_ints(prompt.latent_id for prompt in prompts)
        cache, logits = self._prefill(Pass.with_latents(self._model, tokens, tokens.ends - 1, latent_ids))
        lengths = tokens.lengths + int(self._model.has_latent_token)
        visible = np.arange(lengths.max()) < lengths[:, None]
        return Encoded(prompts, tokens.id_table()[tokens.ends - 1], cache, np.arange(len(prompts)), visible, logits)

    def _encode_shared(self, groups: Sequence[Sequence[Prompt]]) -> Encoded:
        """A group is one record with several latent values. They share a slot, and each has its own last token."""
        records, sizes = [group[0].record for group in groups], as_ints(map(len, groups))
        contexts = Sequences.of(records, drop_last=True)
        cache, _ = self._prefill(Pass(contexts, self._model.layout(contexts), contexts.ends - 1), int(sizes.max()))

        prompts = [prompt for group in groups for prompt in group]
        slots, indices = np.repeat(np.arange(len(groups)), sizes), np.arange(len(prompts))
        whole = Sequences.of(records)
        last_ids = whole.id_table()[whole.ends - 1][slots]
        positions = contexts.lengths[slots] + index_within_group(slots)
        visible = np.arange(positions.max() + 1) < contexts.lengths[slots, None]
        visible[indices, positions] = True
        last_tokens = Sequences.of_tokens(last_ids).with_reply_latents(as_ints(item.latent_id for item in prompts))
        inputs = Pass(last_tokens, Layout.of_decoding_step(slots, positions, visible, len(groups)), indices)
        return Encoded(prompts, last_ids, cache, slots, visible, self.backend.next_token_logits(inputs, cache))

    def _prefill(self, inputs: Pass, spare_positions: int = 0) -> tuple[Cache, Logits]:
        tokens, layout = inputs.tokens, inputs.layout
        cache = self.backend.cache(len(tokens), layout.width + spare_positions, growth=0)
        is_kept = self._reuses_prefixes and len(tokens) == 1 and tokens.latent_ids is None
        if is_kept and self._previous and (reused := self._reusable_length(self._previous[0], tokens)):
            prefix = CacheIndex(np.zeros(reused, np.int64), np.arange(reused))
            cache.copy(prefix, self._previous[1], prefix)
            rest = np.arange(reused, layout.width)
            inputs = Pass(tokens.at(rest), layout.only(rest), inputs.wanted - reused)
        logits = self.backend.next_token_logits(inputs, cache)
        if is_kept:
            self._previous = tokens, cache
        return cache, logits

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
