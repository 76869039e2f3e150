"""Prefill: each prompt is encoded once, however many replies continue it."""

import dataclasses
import sys
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from knover.backends.base import Backend, Cache, CacheIndex, Logits, Pass
from knover.common.steps import Steps, run_to_end
from knover.config.data_options import BatchOptions
from knover.config.model_config import ModelConfig
from knover.data.batch import Ints, Sequences, as_ints
from knover.data.batching import batches
from knover.data.record import Record
from knover.decoding.pass_cost import PassCost
from knover.decoding.prefix_cache import PrefixCache
from knover.models import rotary
from knover.models.layout import Bools, Layout, index_within_group
from knover.models.outlines import GeneratorOutline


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
    cached_tokens: int
    """How many of the tokens came from the prefix cache."""
    last_work: float
    """The cost of its last pass."""


class _Prefilled(NamedTuple):
    logits: Logits
    cached_tokens: int
    last_work: float


class PromptEncoder:
    def __init__(
        self,
        model: GeneratorOutline,
        backend: Backend,
        prefix_cache: PrefixCache | None = None,
        step_tokens: int = sys.maxsize,
    ) -> None:
        """A pass has at most `step_tokens`, or one context that attends both ways, since that cannot be divided."""
        self.config = model.config
        self.backend = backend
        self.step_tokens = step_tokens
        self.cost = PassCost(model.config, backend.is_on_gpu)
        self._model = model
        # Where a context attends both ways, a new turn changes the keys and values of all the others.
        can_reuse = model.config.context_attention == "causal" and not model.has_latent_token
        self._prefix_cache = prefix_cache if can_reuse else None

    @property
    def remembers_replies(self) -> bool:
        """Whether a reply's keys and values stay the same when it becomes a turn of the next prompt."""
        config = self.config
        marks_replies = self._model.has_latent or config.type_vocab_size
        return self._prefix_cache is not None and not marks_replies and not rotary.depends_on_length(config)

    def shares_context(self, record: Record) -> bool:
        """Whether the latent values differ only in the prompt's last token, so that the rest is encoded once."""
        model = self._model
        has_latent_at_end = model.has_latent and not model.has_latent_token and not record.reply_ids
        return has_latent_at_end and len(record) > 1 and not rotary.depends_on_length(self.config)

    def encode(self, prompts: Sequence[Prompt]) -> list[Encoded]:
        return run_to_end(self.encode_in_steps(prompts))

    def encode_in_steps(self, prompts: Sequence[Prompt]) -> Steps[list[Encoded]]:
        """It returns straight after the last pass, so that the result can be used at once. The caller yields then."""
        batching = BatchOptions(in_tokens=True, batch_size=min(self.backend.tokens_per_pass, self.step_tokens))
        parts: list[Steps[Encoded]] = []
        for is_shared, run in groupby(prompts, lambda prompt: self.shares_context(prompt.record)):
            if is_shared:
                groups = [list(group) for _, group in groupby(run, lambda prompt: id(prompt.record))]
                parts += map(self._encode_shared, batches(groups, batching, lambda group: len(group[0].record)))
            else:
                parts += map(self._encode, batches(run, batching, lambda prompt: len(prompt.record)))
        encoded: list[Encoded] = []
        for part in parts:
            if encoded:
                yield encoded[-1].last_work
            encoded.append((yield from part))
        return encoded

    def remember(self, record: Record, cache: Cache, entries: CacheIndex) -> None:
        """Keep the keys and values of a prompt and its reply, which are at `entries`."""
        if self._prefix_cache:
            self._prefix_cache.store(self._digests(Sequences.of([record])), cache, entries)

    def forget(self) -> None:
        if self._prefix_cache:
            self._prefix_cache.clear()

    def _encode(self, prompts: Sequence[Prompt]) -> Steps[Encoded]:
        """Each prompt gets a slot of its own."""
        tokens = Sequences.of([prompt.record for prompt in prompts])
        latent_ids = as_ints(prompt.latent_id for prompt in prompts)
        inputs = Pass.with_latents(self._model, tokens, tokens.ends - 1, latent_ids)
        cache = self.backend.cache(len(prompts), inputs.layout.width, growth=0)
        prefilled = yield from self._prefill(inputs, cache)
        lengths = tokens.lengths + int(self._model.has_latent_token)
        visible = np.arange(lengths.max()) < lengths[:, None]
        last_ids = tokens.id_table()[tokens.ends - 1]
        return Encoded(prompts, last_ids, cache, np.arange(len(prompts)), visible, *prefilled)

    def _encode_shared(self, groups: Sequence[Sequence[Prompt]]) -> Steps[Encoded]:
        """A group is one record with several latent values. They share a slot, and each has its own last token."""
        records, sizes = [group[0].record for group in groups], as_ints(map(len, groups))
        contexts = Sequences.of(records, drop_last=True)
        layout = self._model.layout(contexts)
        cache = self.backend.cache(len(groups), layout.width + int(sizes.max()), growth=0)
        prefilled = yield from self._prefill(Pass(contexts, layout, contexts.ends - 1), cache)
        yield prefilled.last_work

        prompts = [prompt for group in groups for prompt in group]
        slots, indices = np.repeat(np.arange(len(groups)), sizes), np.arange(len(prompts))
        whole = Sequences.of(records)
        last_ids = whole.id_table()[whole.ends - 1][slots]
        positions = contexts.lengths[slots] + index_within_group(slots)
        visible = np.arange(positions.max() + 1) < contexts.lengths[slots, None]
        visible[indices, positions] = True
        last_tokens = Sequences.of_tokens(last_ids).with_reply_latents(as_ints(item.latent_id for item in prompts))
        inputs = Pass(last_tokens, Layout.of_decoding_step(slots, positions, visible, len(groups)), indices)
        logits = self.backend.next_token_logits(inputs, cache)
        work = self.cost.of_prefill(len(prompts), inputs.layout.width)
        return Encoded(prompts, last_ids, cache, slots, visible, logits, prefilled.cached_tokens, work)

    def _prefill(self, inputs: Pass, cache: Cache) -> Steps[_Prefilled]:
        tokens, layout = inputs.tokens, inputs.layout
        if len(tokens) == 1 and layout.is_causal and tokens.pos_ids[-1] == tokens.pos_ids.max():
            return (yield from self._prefill_in_chunks(inputs, cache))
        logits = self.backend.next_token_logits(inputs, cache)
        return _Prefilled(logits, 0, self.cost.of_prefill(len(layout.slots), layout.width))

    def _prefill_in_chunks(self, inputs: Pass, cache: Cache) -> Steps[_Prefilled]:
        """The prefix cache is asked before each chunk, so requests that arrive together share the work too."""
        length, digests = inputs.layout.width, self._digests(inputs.tokens)
        start = cached_tokens = 0
        while True:
            # The last token is always encoded, since it gives the logits.
            stop = min(start + self.cost.copy_length(self.step_tokens), length - 1)
            if self._prefix_cache and (loaded := self._prefix_cache.load(digests, cache, start, stop)):
                start += loaded
                cached_tokens += loaded
                yield self.cost.of_copy(loaded)
                continue
            stop = start + self.cost.chunk_length(self.step_tokens, start)
            stop = min(max(stop, 1 + len(inputs.latent_ids)), length)  # a latent token cannot go alone
            logits = self.backend.next_token_logits(chunk_of(inputs, self.config, start, stop), cache)
            if self._prefix_cache:
                self._prefix_cache.store(digests, cache, CacheIndex(np.zeros(stop, np.int64), np.arange(stop)))
            work = self.cost.of_prefill(stop - start, stop)
            if stop == length:
                return _Prefilled(logits, cached_tokens, work)
            yield work
            start = stop

    def _digests(self, tokens: Sequences) -> list[bytes]:
        """The names of one sequence's blocks in the prefix cache."""
        if not self._prefix_cache or tokens.latent_ids is not None:
            return []
        if not self.config.type_vocab_size:  # then a reply's tokens are the same as the context's
            tokens = dataclasses.replace(tokens, type_ids=np.zeros_like(tokens.type_ids))
        rotation = b""
        if rotary.depends_on_length(self.config):
            rotation = rotary.frequencies(self.config, sequence_length=tokens.pos_ids.max() + 1).tobytes()
        return self._prefix_cache.digests(tokens.id_table(), rotation)


def chunk_of(inputs: Pass, config: ModelConfig, start: int, stop: int) -> Pass:
    """The part of a causal sequence's pass that fills these cache positions. It wants the logits of one token."""
    layout = inputs.layout
    # The rotation may depend on the whole sequence's length, which a back end reads from the highest position.
    # So the next token comes along, at that position. The next chunk overwrites its key and value.
    looks_ahead = stop < layout.width and rotary.depends_on_length(config)
    rows = np.flatnonzero((layout.cache_positions >= start) & (layout.cache_positions < stop + looks_ahead))
    token_rows = rows[rows < len(inputs.tokens.token_ids)]  # the latent token comes after them
    tokens = inputs.tokens.at(token_rows)
    if looks_ahead:
        tokens.pos_ids[-1] = inputs.tokens.pos_ids[-1]
    latent_ids = inputs.latent_ids[: len(rows) - len(token_rows)]
    return Pass(tokens, layout.only(rows), as_ints([len(token_rows) - 1]), latent_ids)
