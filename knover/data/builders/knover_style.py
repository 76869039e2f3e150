"""Knover's records: context, knowledge and reply, each with a BOS and a type of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from knover.config.data_options import RecordOptions
from knover.data.builders.base import (
    KNOWLEDGE_CUT,
    LAST_TURN_CUT,
    OLD_TURNS_LOST,
    REMEMBERED_TURNS,
    REPLY_CUT,
    RecordBuilder,
)
from knover.data.dialogue import Dialogue, RowError, Turn
from knover.data.record import CONTEXT_TYPE, KNOWLEDGE_TYPE, REPLY_TYPE, Record
from knover.data.tokenizers.base import Tokenizer


@dataclass(slots=True)
class _Part:
    type_id: int
    tokens: list[int]
    roles: list[int]

    def add(self, tokens: list[int], role: int) -> None:
        self.tokens += tokens
        self.roles += [role] * len(tokens)


class KnoverBuilder(RecordBuilder):
    def __init__(self, tokenizer: Tokenizer, options: RecordOptions) -> None:
        super().__init__(tokenizer, options)
        self._ids = lru_cache(REMEMBERED_TURNS)(lambda turn: [*tokenizer.ids_of_turn(turn), tokenizer.eos_id])

    def build(self, dialogue: Dialogue) -> Record:
        options = self.options
        knowledge = self._knowledge(dialogue.knowledge)
        context = self._context(
            dialogue.context, options.max_src_len + options.max_knowledge_len - len(knowledge.tokens)
        )
        reply = self._reply(dialogue.reply)
        first, second = (knowledge, context) if options.knowledge_position == "pre_src" else (context, knowledge)

        tokens = first.tokens + second.tokens + reply.tokens
        reply_start = len(tokens) - len(reply.tokens)
        if options.position_style == "relative":
            last = options.max_tgt_len
            positions = [*range(last + reply_start - 1, last - 1, -1), *range(len(reply.tokens))]
        else:
            positions = list(range(len(tokens)))
        types: list[int] = []
        for part in (first, second, reply):
            types += [part.type_id] * len(part.tokens)
        roles = first.roles + second.roles + reply.roles if options.use_role else None
        return Record(tokens, types, positions, roles, reply_start)

    def _context(self, turns: Sequence[Turn], budget: int) -> _Part:
        if not turns:
            return _Part(CONTEXT_TYPE, [], [])
        if self.options.use_role and len({turn.role is None for turn in turns}) > 1:
            raise RowError("some context turns have a role and some have none. Give every turn a role, or none.")
        room = budget - 1
        kept = []
        for index in reversed(range(len(turns))):
            ids = self._ids(turns[index])
            overflows = len(ids) > room
            if overflows:
                ids = self._shortened(ids, room, is_first=index == 0, is_last=index == len(turns) - 1)
            role = turns[index].role
            kept.append((ids, (len(turns) - index) % 2 if role is None else role))
            room -= len(ids)
            if overflows:
                break
        part = _Part(CONTEXT_TYPE, [self.tokenizer.bos_id], [0])
        for ids, role in reversed(kept):
            part.add(ids, role)
        return part

    def _shortened(self, ids: list[int], room: int, is_first: bool, is_last: bool) -> list[int]:
        """What is left of the turn that does not fit."""
        if is_first and self.options.truncate_first_turn and room > 1:
            self.tally["had the first turn shortened (max_src_len)"] += 1
            return ids[: room - 1] + ids[-1:]
        if is_last:
            self.tally[LAST_TURN_CUT] += 1
            return ids[-room:]
        self.tally[OLD_TURNS_LOST] += 1
        return []

    def _knowledge(self, items: Sequence[Turn] | None) -> _Part:
        budget = self.options.max_knowledge_len
        if items is None or not budget:
            return _Part(KNOWLEDGE_TYPE, [], [])
        part = _Part(KNOWLEDGE_TYPE, [self.tokenizer.bos_id], [0])
        for item in reversed(items) if self.options.knowledge_style == "reversed" else items:
            part.add(self._ids(item), item.role or 0)
        if (excess := len(part.tokens) - budget) > 0:
            self.tally[KNOWLEDGE_CUT] += 1
            cut = slice(1, 1 + excess) if self.options.knowledge_truncate == "left" else slice(-1 - excess, -1)
            del part.tokens[cut], part.roles[cut]
        return part

    def _reply(self, turn: Turn | None) -> _Part:
        tokens = [self.tokenizer.bos_id, *(self._ids(turn) if turn else ())]
        if len(tokens) > self.options.max_tgt_len:
            self.tally[REPLY_CUT] += 1
            del tokens[self.options.max_tgt_len :]
        return _Part(REPLY_TYPE, tokens, [(turn and turn.role) or 0] * len(tokens))
