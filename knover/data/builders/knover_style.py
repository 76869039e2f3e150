"""Knover's records: context, knowledge and reply, each with a BOS and a type of its own."""

from collections.abc import Sequence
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
from knover.data.dialogue import Dialogue, NoRoomError, RowError
from knover.data.message import USER, Message
from knover.data.record import CONTEXT_TYPE, KNOWLEDGE_TYPE, REPLY_TYPE, Record
from knover.data.tokenizers.base import Tokenizer

_REMEMBERED_LAYOUTS = 4096

Segments = list[tuple[list[int], int]]
"""Runs of tokens, each with its role."""


class KnoverBuilder(RecordBuilder):
    def __init__(self, tokenizer: Tokenizer, options: RecordOptions) -> None:
        super().__init__(tokenizer, options)
        self._encode = lru_cache(REMEMBERED_TURNS)(self._encode_with_eos)
        # Records of the same lengths share these lists, which nothing changes.
        self._types_and_positions = lru_cache(_REMEMBERED_LAYOUTS)(self._lay_out)
        self._bos = ([tokenizer.bos_id], 0)

    def build(self, dialogue: Dialogue) -> Record:
        options = self.options
        knowledge = self._knowledge(dialogue.knowledge)
        budget = options.max_src_len + options.max_knowledge_len - len(knowledge)
        context = self._after_pinned(dialogue, budget) if dialogue.pinned else self._context(dialogue.context, budget)
        reply = self._reply(dialogue.reply)
        segments = knowledge + context if options.knowledge_position == "pre_src" else context + knowledge
        segments.append(reply)
        tokens: list[int] = []
        for ids, _ in segments:
            tokens += ids
        roles = [role for ids, role in segments for _ in ids] if options.use_role else None
        reply_start = len(tokens) - len(reply[0])
        types, positions = self._types_and_positions(reply_start - len(knowledge), len(knowledge), len(reply[0]))
        return Record(tokens, types, positions, roles, reply_start)

    def forget(self) -> None:
        self._encode.cache_clear()

    def _ids(self, turn: Message) -> list[int]:
        return self._encode(turn.content, turn.is_tokenized)

    def _encode_with_eos(self, text: str, is_tokenized: bool) -> list[int]:
        return [*self.tokenizer.ids_of_turn(Message(USER, text, is_tokenized=is_tokenized)), self.tokenizer.eos_id]

    def _after_pinned(self, dialogue: Dialogue, budget: int) -> Segments:
        turns = dialogue.context
        pinned = [(self._ids(turn), (len(turns) - index) % 2) for index, turn in enumerate(turns[: dialogue.pinned])]
        taken = sum(len(ids) for ids, _ in pinned)
        if budget - taken < max(budget // 4, 3):
            raise NoRoomError(
                f"the persona or system turn takes {taken} of the {budget} tokens of max_src_len, and leaves too few "
                "for the dialogue. Shorten it."
            )
        return [self._bos, *pinned, *self._context(turns[dialogue.pinned :], budget - taken)[1:]]

    def _lay_out(self, context: int, knowledge: int, reply: int) -> tuple[list[int], list[int]]:
        parts = [[CONTEXT_TYPE] * context, [KNOWLEDGE_TYPE] * knowledge]
        first, second = reversed(parts) if self.options.knowledge_position == "pre_src" else parts
        types = first + second + [REPLY_TYPE] * reply
        if self.options.position_style == "relative":
            last = self.options.max_tgt_len
            return types, [*range(last + context + knowledge - 1, last - 1, -1), *range(reply)]
        return types, list(range(len(types)))

    def _context(self, turns: Sequence[Message], budget: int) -> Segments:
        if not turns:
            return []
        if self.options.use_role and len({turn.role_id is None for turn in turns[-budget:]}) > 1:
            raise RowError("some context turns have a role and some have none. Give every turn a role, or none.")
        room = budget - 1
        kept = []
        for age, turn in enumerate(reversed(turns), 1):
            ids = self._encode(turn.content, turn.is_tokenized)
            role = age % 2 if turn.role_id is None else turn.role_id
            if len(ids) > room:
                kept.append((self._shortened(ids, room, is_first=age == len(turns), is_last=age == 1), role))
                break
            kept.append((ids, role))
            room -= len(ids)
        return [self._bos, *reversed(kept)]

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

    def _knowledge(self, items: Sequence[Message] | None) -> Segments:
        """A segment for each token, since a cut can fall anywhere."""
        budget = self.options.max_knowledge_len
        if items is None or not budget:
            return []
        ordered = reversed(items) if self.options.knowledge_style == "reversed" else items
        tokens = [self._bos, *(([token], item.role_id or 0) for item in ordered for token in self._ids(item))]
        if len(tokens) > budget:
            self.tally[KNOWLEDGE_CUT] += 1
            del tokens[self._knowledge_cut(len(tokens))]
        return tokens

    def _knowledge_cut(self, length: int) -> slice:
        """What a knowledge part of this length loses. Its first and last tokens stay."""
        excess = max(length - self.options.max_knowledge_len, 0)
        return slice(1, 1 + excess) if self.options.knowledge_truncate == "left" else slice(-1 - excess, -1)

    def _reply(self, turn: Message | None) -> tuple[list[int], int]:
        tokens = [self.tokenizer.bos_id, *(self._ids(turn) if turn else ())]
        if len(tokens) > self.options.max_tgt_len:
            self.tally[REPLY_CUT] += 1
            del tokens[self.options.max_tgt_len :]
        return tokens, (turn and turn.role_id) or 0
