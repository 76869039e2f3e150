"""Decoding steps: advance many sequences by one token each.

The sequences that continue a prompt share one slot of the cache. Each new token takes the slot's next free position,
and a sequence is a mask of the positions that hold its own tokens. So a prompt's keys and values exist once, nothing is
copied as replies grow, and reordering beams moves only masks.

A token that prompt lookup has guessed makes one more sequence. If the guess was wrong, that sequence gets no child.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from knover.backends.base import Cache, CacheIndex, Logits, Pass
from knover.common.steps import Steps
from knover.data.batch import Ints, Sequences, as_ints
from knover.decoding.log_probs import concatenate, rows_of
from knover.decoding.pass_cost import MOST_GUESSES, GuessLimits, StepShape
from knover.decoding.prompts import Encoded, Prompt, PromptEncoder
from knover.models import rotary
from knover.models.layout import Bools, Layout, index_within_group

# Each sequence is scored against all the keys of its slot, so a slot's cost grows with the square of its sequences.
_MAX_SEQUENCES_PER_SLOT = 32
_STEPS_TO_WAIT_FOR_ARRIVALS = 32
"""An empty slot costs a little in each step, and giving it up costs a copy of all the others."""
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
    is_guess: bool = False
    """Whether its last token was guessed."""

    def as_prompt(self) -> Prompt:
        record = self.prompt.record
        return Prompt(record.with_reply([*record.reply_ids, *self.generated]), self.prompt.latent_id)


class Session:
    logits: Logits
    """[sequences, vocab_size], for each sequence's next token."""
    _cached: _CachedSequences
    _last_ids: Ints
    """[sequences, 4]: the id, type, position and role of each sequence's last token."""
    _filled: Ints
    """[slots]: how many positions are in use."""

    def __init__(self, encoder: PromptEncoder) -> None:
        self._encoder = encoder
        self._backend = encoder.backend
        self._has_arrivals = False
        self._half_empty_steps = 0
        self._histories: list[_History] = []

    def add_in_steps(self, prompts: Sequence[Encoded]) -> Steps[None]:
        """Append a sequence for each of these prompts. They take free slots, so that nothing else is copied.

        Where there are too few, the cache grows by half, as a list does.
        """
        if not self._histories:
            yield from self._start(prompts)
            return
        self._has_arrivals = True
        self.logits = concatenate([self.logits, *(batch.logits for batch in prompts)])
        self._last_ids = np.concatenate([self._last_ids, *(batch.last_ids for batch in prompts)])
        self._histories += [_History(prompt) for batch in prompts for prompt in batch.prompts]

        cache, moves = self._cached.cache, list(map(_Move.of_prompts, prompts))
        filled = np.concatenate([move.filled for move in moves])
        free_slots = np.setdiff1d(np.arange(cache.num_slots), self._cached.slots)
        if len(filled) > len(free_slots):
            yield from self._compact([_Move(self._cached), *moves], math.ceil(1.5 * cache.num_slots))
        elif filled.max() >= cache.capacity:
            yield from self._compact([_Move(self._cached), *moves], cache.num_slots)
        else:
            placed = yield from self._place(moves, cache, free_slots)
            self._cached = _joined([self._cached, placed])

    def guess_limits(self, parents: Ints) -> GuessLimits:
        """For the step that will continue these sequences."""
        config = self._encoder.config
        if rotary.depends_on_length(config):
            # A guess makes its slot's sequence longer, which must not change how the tokens before it are rotated.
            to_limit = config.rope_original_positions - self._last_ids[parents, _POSITION]
            if config.rope_type == "dynamic" or ((to_limit > 0) & (to_limit <= 1 + MOST_GUESSES)).any():
                return GuessLimits()
        cache, slots, _ = self._cached
        shape = StepShape(
            len(parents), cache.num_slots, int(np.bincount(slots[parents]).max()), int(self._filled.max())
        )
        return self._encoder.cost.guess_limits(self._encoder.step_tokens, shape)

    def advance_in_steps(self, parents: Ints, token_ids: Ints, guesses: Sequence[Sequence[int]] = ()) -> Steps[None]:
        """Each former sequence parents[i] gets a child that ends in token_ids[i]. The former ones are dropped.

        The child is followed by a sequence for each token of guesses[i], a token longer than the one before it.
        """
        had_guesses = any(history.is_guess for history in self._histories)
        self._remember_ended(parents)
        self._last_ids = self._last_ids[parents]
        self._last_ids[:, _TOKEN] = token_ids
        self._last_ids[:, _POSITION] += 1
        self._histories = [
            _History(self._histories[parent].prompt, (*self._histories[parent].generated, token_id))
            for parent, token_id in zip(parents.tolist(), token_ids.tolist(), strict=True)
        ]
        if self._crosses_longrope_limit():  # guess_limits allows no guesses here
            encoded = yield from self._encoder.encode_in_steps([history.as_prompt() for history in self._histories])
            yield encoded[-1].last_work
            yield from self._start(encoded)
            return

        self._cached = _CachedSequences(self._cached.cache, self._cached.slots[parents], self._cached.visible[parents])
        if had_guesses:
            self._free_wrong_guesses()
        num_guesses = as_ints(map(len, guesses)) if guesses else np.zeros_like(parents)
        yield from self._make_room(1 + num_guesses)
        if num_guesses.any():
            self._add_guesses(guesses)
        cache, slots, visible = self._cached
        positions = self._filled[slots] + index_within_group(slots)
        self._filled += np.bincount(slots, minlength=cache.num_slots)
        visible[np.arange(len(slots)), positions] = True
        for sequence, history in enumerate(self._histories):
            if history.is_guess:
                visible[sequence] |= visible[sequence - 1]
        yield from self._forward(positions)

    def end(self) -> None:
        """Drop all the sequences."""
        self._remember_ended(as_ints([]))

    def _add_guesses(self, guesses: Sequence[Sequence[int]]) -> None:
        """Put a sequence for each guess after the one that it continues."""
        histories = []
        for history, token_ids in zip(self._histories, guesses, strict=True):
            histories.append(history)
            for token_id in token_ids:
                histories.append(_History(history.prompt, (*histories[-1].generated, token_id), is_guess=True))
        self._histories = histories
        origins = np.repeat(np.arange(len(guesses)), [1 + len(token_ids) for token_ids in guesses])
        self._last_ids = self._last_ids[origins]
        self._last_ids[:, _TOKEN] = [history.generated[-1] for history in histories]
        self._last_ids[:, _POSITION] += index_within_group(origins)
        cache, slots, visible = self._cached
        self._cached = _CachedSequences(cache, slots[origins], visible[origins])

    def _free_wrong_guesses(self) -> None:
        """Each slot is in use only up to the last position that one of its sequences sees."""
        _, slots, visible = self._cached
        ends = visible.shape[1] - visible[:, ::-1].argmax(axis=1)
        self._filled[:] = 0
        np.maximum.at(self._filled, slots, ends)

    def _forward(self, positions: Ints) -> Steps[None]:
        """Feed each sequence's last token, which goes to this position of its slot, and set the logits."""
        (cache, slots, visible), cost = self._cached, self._encoder.cost

        def shape_of(rows: Ints) -> StepShape:
            return StepShape(len(rows), cache.num_slots, int(np.bincount(slots[rows]).max()), int(positions.max()) + 1)

        order = np.arange(len(slots))
        num_passes = cost.passes_for(self._encoder.step_tokens, shape_of(order))
        if num_passes > 1:  # attention pads the slots to the fullest, so each pass takes from them evenly
            order = np.argsort(index_within_group(slots), kind="stable")
        parts = []
        for rows in np.array_split(order, num_passes):
            layout = Layout.of_decoding_step(slots[rows], positions[rows], visible[rows], cache.num_slots)
            inputs = Pass(Sequences.of_tokens(self._last_ids[rows]), layout, np.arange(len(rows)))
            parts.append(self._backend.next_token_logits(inputs, cache))
            yield cost.of_step(shape_of(rows))
        self.logits = parts[0] if num_passes == 1 else rows_of(concatenate(parts), np.argsort(order))

    def _start(self, prompts: Sequence[Encoded]) -> Steps[None]:
        self.logits = concatenate([batch.logits for batch in prompts])
        self._last_ids = np.concatenate([batch.last_ids for batch in prompts])
        self._histories = [_History(prompt) for batch in prompts for prompt in batch.prompts]
        yield from self._compact(list(map(_Move.of_prompts, prompts)))

    def _remember_ended(self, parents: Ints) -> None:
        """Give the prefix cache each reply that has ended, unless it is one of several to the same prompt."""
        if not self._encoder.remembers_replies:
            return
        cache, slots, visible = self._cached
        is_reply = [not history.is_guess for history in self._histories]
        replies_per_slot = np.bincount(slots[is_reply], minlength=cache.num_slots)
        replies_per_slot[slots[parents]] = 0  # these go on
        for slot in np.flatnonzero(replies_per_slot == 1):
            # The reply may have ended at any of its guesses. The last of them has the keys and values of all.
            sequence = np.flatnonzero(slots == slot)[-1]
            positions = np.flatnonzero(visible[sequence])
            entries = CacheIndex(np.full_like(positions, slot), positions)
            self._encoder.remember(self._histories[sequence].as_prompt().record, cache, entries)

    def _crosses_longrope_limit(self) -> bool:
        """At this point LongRoPE switches to its long factors, which makes every cached key of the sequence wrong."""
        config = self._encoder.config
        is_longrope = config.position_type == "rotary" and config.rope_type == "longrope"
        return is_longrope and bool((self._last_ids[:, _POSITION] == config.rope_original_positions).any())

    def _make_room(self, new_tokens: Ints) -> Steps[None]:
        """Move to a new cache if this one is too large, too crowded, or too short for each sequence's new tokens."""
        cache = self._cached.cache
        sequences_per_slot = np.bincount(self._cached.slots, minlength=cache.num_slots)
        is_half_empty = 2 * np.count_nonzero(sequences_per_slot) <= cache.num_slots
        self._half_empty_steps = self._half_empty_steps + 1 if is_half_empty else 0
        is_crowded = sequences_per_slot.max() > _MAX_SEQUENCES_PER_SLOT
        tokens_per_slot = np.bincount(self._cached.slots, new_tokens, minlength=cache.num_slots)
        is_full = (self._filled + tokens_per_slot).max() > cache.capacity
        num_guesses = int((tokens_per_slot - sequences_per_slot).max())
        if self._half_empty_steps > (_STEPS_TO_WAIT_FOR_ARRIVALS if self._has_arrivals else 0):
            yield from self._compact([_Move(self._cached)], num_guesses=num_guesses)
        elif is_crowded or is_full:
            yield from self._compact([_Move(self._cached)], cache.num_slots if self._has_arrivals else 0, num_guesses)

    def _compact(self, moves: Sequence["_Move"], least_slots: int = 0, num_guesses: int = 0) -> Steps[None]:
        """Copy the entries that some sequence still sees into one new cache."""
        filled = np.concatenate([move.filled for move in moves])
        growth = max(int(np.bincount(move.new_slots).max()) for move in moves)
        cache = self._backend.cache(max(len(filled), least_slots), int(filled.max()) + num_guesses, growth)
        self._filled = np.zeros(cache.num_slots, np.int64)
        self._half_empty_steps = 0
        self._cached = yield from self._place(moves, cache, np.arange(cache.num_slots), is_new=True)

    def _place(
        self, moves: Sequence["_Move"], cache: Cache, free_slots: Ints, is_new: bool = False
    ) -> Steps[_CachedSequences]:
        """Copy sequences into the first of these slots. What a slot held before stays there, but nothing sees it."""
        placed, cost = [], self._encoder.cost
        size = cost.copy_length(self._encoder.step_tokens)
        for move in moves:
            slots, free_slots = np.split(free_slots, [len(move.filled)])
            self._filled[slots] = move.filled
            # By position, as ONNX Runtime's cache lies in memory, so that no step touches all the new pages.
            old_positions, kept_slots = np.nonzero(move.is_kept.T)
            for start in range(0, len(kept_slots), size):
                kept, old = kept_slots[start : start + size], old_positions[start : start + size]
                destination = CacheIndex(slots[kept], move.new_positions[kept, old])
                cache.copy(destination, move.source.cache, CacheIndex(move.old_slots[kept], old))
                # On a system that always uses huge pages, the first copy into a cache clears far more than it writes.
                yield cost.of_copy(min(size, cache.num_slots * cache.capacity) if is_new else len(kept))
                is_new = False

            sequences, old_positions = np.nonzero(move.source.visible)
            visible = np.zeros((len(move.new_slots), cache.capacity), np.bool_)
            visible[sequences, move.new_positions[move.new_slots[sequences], old_positions]] = True
            placed.append(_CachedSequences(cache, slots[move.new_slots], visible))
        return _joined(placed)


def _joined(parts: Sequence[_CachedSequences]) -> _CachedSequences:
    """They must be in the same cache."""
    slots, visible = np.concatenate([part.slots for part in parts]), np.concatenate([part.visible for part in parts])
    return _CachedSequences(parts[0].cache, slots, visible)


class _Move:
    """Where some sequences go in a new cache. Empty slots are dropped, and crowded ones are split."""

    def __init__(self, sequences: _CachedSequences) -> None:
        self.source = sequences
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

    @classmethod
    def of_prompts(cls, batch: Encoded) -> "_Move":
        return cls(_CachedSequences(batch.cache, batch.slots, batch.visible))
