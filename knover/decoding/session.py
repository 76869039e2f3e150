"""Decoding steps: advance many sequences by one token each.

The sequences that continue a prompt share one slot of the cache. Each new token takes the slot's next free position,
and a sequence is a mask of the positions that hold its own tokens. So a prompt's keys and values exist once, nothing is
copied as replies grow, and reordering beams moves only masks.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from knover.backends.base import Cache, CacheIndex, Logits, Pass
from knover.data.batch import Ints, Sequences
from knover.decoding.log_probs import concatenate
from knover.decoding.prompts import Encoded, Prompt, PromptEncoder
from knover.models.layout import Bools, Layout, index_within_group

# Each sequence is scored against all the keys of its slot, so a slot's cost grows with the square of its sequences.
_MAX_SEQUENCES_PER_SLOT = 32
_TOKEN, _POSITION = 0, 2
"""Columns of Sequences.id_table."""


class _CachedSequences(NamedTuple):
    cache: Cache
    slots: Ints
    """[sequences]"""
    visible: Bools
    """[sequences, positions]: the positions of its slot that hold each sequence's tokens."""


class _History(NamedTuple):
    prompt: Prompt
    generated: tuple[int, ...] = ()

    def as_prompt(self) -> Prompt:
        record = self.prompt.record
        return Prompt(record.with_reply([*record.reply_ids, *self.generated]), self.prompt.latent_id)


class Session:
    """It starts with one sequence for each prompt."""

    logits: Logits
    """[sequences, vocab_size], for each sequence's next token."""
    _cached: _CachedSequences
    _histories: list[_History]
    _last_ids: Ints
    """[sequences, 4]: the id, type, position and role of each sequence's last token."""
    _filled: Ints
    """[slots]: how many positions are in use."""

    def __init__(self, encoder: PromptEncoder, prompts: Iterable[Encoded]) -> None:
        self._encoder = encoder
        self._backend = encoder.backend
        self._load(list(prompts), keep_current=False)

    def add(self, prompts: Iterable[Encoded]) -> None:
        """Append a sequence for each of these prompts."""
        self._load(list(prompts), keep_current=True)

    def advance(self, parents: Ints, token_ids: Ints) -> None:
        """Sequence i becomes the former sequence parents[i] plus token_ids[i]. Those without a child are dropped."""
        self._last_ids = self._last_ids[parents]
        self._last_ids[:, _TOKEN] = token_ids
        self._last_ids[:, _POSITION] += 1
        self._histories = [
            _History(self._histories[parent].prompt, (*self._histories[parent].generated, token_id))
            for parent, token_id in zip(parents.tolist(), token_ids.tolist(), strict=True)
        ]
        if self._crosses_longrope_limit():
            prompts = [history.as_prompt() for history in self._histories]
            self._load(list(self._encoder.encode(prompts)), keep_current=False)
            return

        self._cached = _CachedSequences(self._cached.cache, self._cached.slots[parents], self._cached.visible[parents])
        if self._needs_a_new_cache():
            self._compact([self._cached])
        cache, slots, visible = self._cached
        positions = self._filled[slots] + index_within_group(slots)
        self._filled += np.bincount(slots, minlength=cache.num_slots)
        sequences = np.arange(len(parents))
        visible[sequences, positions] = True
        layout = Layout.of_decoding_step(slots, positions, visible, cache.num_slots)
        inputs = Pass(Sequences.of_tokens(self._last_ids), layout, sequences)
        self.logits = self._backend.next_token_logits(inputs, cache)

    def _load(self, encoded: Sequence[Encoded], keep_current: bool) -> None:
        logits, last_ids, histories, parts = [], [], [], []
        if keep_current:
            logits, last_ids, histories, parts = [self.logits], [self._last_ids], self._histories, [self._cached]
        for batch in encoded:
            logits.append(batch.logits)
            last_ids.append(batch.last_ids)
            histories += map(_History, batch.prompts)
            parts.append(_CachedSequences(batch.cache, batch.slots, batch.visible))
        self.logits, self._last_ids, self._histories = concatenate(logits), np.concatenate(last_ids), histories
        self._compact(parts)

    def _crosses_longrope_limit(self) -> bool:
        """At this point LongRoPE switches to its long factors, which makes every cached key of the sequence wrong."""
        config = self._encoder.config
        is_longrope = config.position_type == "rotary" and config.rope_type == "longrope"
        return is_longrope and bool((self._last_ids[:, _POSITION] == config.rope_original_positions).any())

    def _needs_a_new_cache(self) -> bool:
        cache = self._cached.cache
        sequences_per_slot = np.bincount(self._cached.slots, minlength=cache.num_slots)
        is_half_empty = 2 * np.count_nonzero(sequences_per_slot) <= cache.num_slots
        is_crowded = sequences_per_slot.max() > _MAX_SEQUENCES_PER_SLOT
        is_full = (self._filled + sequences_per_slot).max() > cache.capacity
        return bool(is_half_empty or is_crowded or is_full)

    def _compact(self, parts: Sequence[_CachedSequences]) -> None:
        """Copy the entries that some sequence still sees into one new cache."""
        moves = [_Move(part) for part in parts]
        self._filled = np.concatenate([move.filled for move in moves])
        growth = max(int(np.bincount(move.new_slots).max()) for move in moves)
        cache = self._backend.cache(len(self._filled), int(self._filled.max()), growth)

        slots, visible = [], []
        first_slot = 0
        for part, move in zip(parts, moves, strict=True):
            kept_slots, old_positions = np.nonzero(move.is_kept)
            destination = CacheIndex(first_slot + kept_slots, move.new_positions[kept_slots, old_positions])
            cache.copy(destination, part.cache, CacheIndex(move.old_slots[kept_slots], old_positions))

            sequences, old_positions = np.nonzero(part.visible)
            part_visible = np.zeros((len(part.slots), cache.capacity), np.bool_)
            part_visible[sequences, move.new_positions[move.new_slots[sequences], old_positions]] = True
            visible.append(part_visible)
            slots.append(first_slot + move.new_slots)
            first_slot += len(move.filled)
        self._cached = _CachedSequences(cache, np.concatenate(slots), np.concatenate(visible))


class _Move:
    """Where some sequences go in a new cache. Empty slots are dropped, and crowded ones are split."""

    def __init__(self, sequences: _CachedSequences) -> None:
        count = len(sequences.slots)
        split_number = index_within_group(sequences.slots) // _MAX_SEQUENCES_PER_SLOT
        groups, new_slots = np.unique(sequences.slots * count + split_number, return_inverse=True)
        self.new_slots = new_slots
        """[sequences]"""
        self.old_slots = groups // count
        """[new slots]"""
        self.is_kept = np.array([sequences.visible[new_slots == slot].any(axis=0) for slot in range(len(groups))])
        """[new slots, old positions]"""
        self.new_positions = np.cumsum(self.is_kept, axis=1) - 1
        """[new slots, old positions]"""
        self.filled: Ints = self.is_kept.sum(axis=1)
        """[new slots]"""
