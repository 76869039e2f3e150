"""A dialogue as ids, cut to its budgets."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from knover.config.data_options import RecordOptions
from knover.data.dialogue import Dialogue, RowError, Turn
from knover.data.tokenizers.base import Tokenizer

CONTEXT_TYPE, REPLY_TYPE, KNOWLEDGE_TYPE = 0, 1, 2
LAST_TURN_CUT = "had the last turn cut from the left (max_src_len)"

# Neighbouring rows of a corpus repeat each other's turns.
_REMEMBERED_TURNS = 4096


@dataclass(frozen=True, slots=True)
class Record:
    token_ids: list[int]
    type_ids: list[int]
    pos_ids: list[int]
    role_ids: list[int] | None
    reply_start: int
    """The index of the reply's BOS."""

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def reply_ids(self) -> list[int]:
        """The tokens after the reply's BOS."""
        return self.token_ids[self.reply_start + 1 :]

    def with_reply(self, reply_ids: list[int]) -> "Record":
        """The same context and speaker, with other tokens after the reply's BOS."""
        kept, added = self.reply_start + 1, len(reply_ids)
        next_position = self.pos_ids[self.reply_start] + 1
        return Record(
            self.token_ids[:kept] + reply_ids,
            self.type_ids[:kept] + [self.type_ids[self.reply_start]] * added,
            self.pos_ids[:kept] + list(range(next_position, next_position + added)),
            self.role_ids and self.role_ids[:kept] + [self.role_ids[self.reply_start]] * added,
            self.reply_start,
        )

    def turns_of_type(self, type_id: int, eos_id: int) -> list[list[int]]:
        """The context turns or knowledge items that the model sees, without BOS and EOS."""
        return [ids for ids, _ in self.turns_with_roles(type_id, eos_id)]

    def turns_with_roles(self, type_id: int, eos_id: int) -> list[tuple[list[int], int | None]]:
        turns = []
        ids: list[int] = []
        places = [place for place in range(self.reply_start) if self.type_ids[place] == type_id]
        for place in places[1:]:
            if self.token_ids[place] != eos_id:
                ids.append(self.token_ids[place])
            if self.token_ids[place] == eos_id or place == places[-1]:
                turns.append((ids, self.role_ids[place] if self.role_ids else None))
                ids = []
        return turns


@dataclass(slots=True)
class _Part:
    type_id: int
    tokens: list[int]
    roles: list[int]

    def add(self, tokens: list[int], role: int) -> None:
        self.tokens += tokens
        self.roles += [role] * len(tokens)


class RecordBuilder:
    """Makes records, and counts in `tally` whatever it had to cut."""

    def __init__(self, tokenizer: Tokenizer, options: RecordOptions) -> None:
        self.tokenizer = tokenizer
        self.options = options
        self.tally: Counter[str] = Counter()
        self._turn_ids = lru_cache(_REMEMBERED_TURNS)(self._encode)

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

    def describe_cuts(self) -> str:
        return "; ".join(f"{count:,} {what}" for what, count in self.tally.most_common()) or "none were cut"

    def _encode(self, text: str, is_tokenized: bool) -> list[int]:
        ids = self.tokenizer.ids_of(text.split()) if is_tokenized else self.tokenizer.encode(text)
        return [*ids, self.tokenizer.eos_id]

    def _ids(self, turn: Turn) -> list[int]:
        return self._turn_ids(turn.text, turn.is_tokenized)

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
        self.tally["lost their oldest turns (max_src_len)"] += 1
        return []

    def _knowledge(self, items: Sequence[Turn] | None) -> _Part:
        budget = self.options.max_knowledge_len
        if items is None or not budget:
            return _Part(KNOWLEDGE_TYPE, [], [])
        part = _Part(KNOWLEDGE_TYPE, [self.tokenizer.bos_id], [0])
        for item in reversed(items) if self.options.knowledge_style == "reversed" else items:
            part.add(self._ids(item), item.role or 0)
        if (excess := len(part.tokens) - budget) > 0:
            self.tally["had their knowledge cut (max_knowledge_len)"] += 1
            cut = slice(1, 1 + excess) if self.options.knowledge_truncate == "left" else slice(-1 - excess, -1)
            del part.tokens[cut], part.roles[cut]
        return part

    def _reply(self, turn: Turn | None) -> _Part:
        tokens = [self.tokenizer.bos_id, *(self._ids(turn) if turn else ())]
        if len(tokens) > self.options.max_tgt_len:
            self.tally["had their reply cut (max_tgt_len)"] += 1
            del tokens[self.options.max_tgt_len :]
        return _Part(REPLY_TYPE, tokens, [(turn and turn.role) or 0] * len(tokens))
