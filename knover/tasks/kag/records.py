"""The inputs of PlatoKAG's generator and selector. Both are made of a topic, a context, knowledge and a reply."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from knover.config.data_options import RecordOptions
from knover.data.builders.base import KNOWLEDGE_CUT, REMEMBERED_TURNS
from knover.data.builders.knover_style import KnoverBuilder, Segments
from knover.data.dialogue import ROLE_MARK, Dialogue, RowError, split_role, split_turns
from knover.data.message import SYSTEM, Message
from knover.data.record import CONTEXT_TYPE, KNOWLEDGE_TYPE, REPLY_TYPE, Record
from knover.data.tokenizers.base import Tokenizer
from knover.data.tokenizers.sentence_piece import WORD_START
from knover.tasks.kag.options import TopicOptions

TOPIC_TYPE = 3


class Part(NamedTuple):
    """A run of tokens that has no positions yet."""

    token_ids: list[int]
    type_ids: list[int]
    role_ids: list[int] | None

    @classmethod
    def of(cls, segments: Segments, type_id: int) -> "Part":
        token_ids = [token for ids, _ in segments for token in ids]
        return cls(token_ids, [type_id] * len(token_ids), [role for ids, role in segments for _ in ids])

    @classmethod
    def joined(cls, *parts: "Part | Record") -> "Part":
        return cls(
            [token for part in parts for token in part.token_ids],
            [type_id for part in parts for type_id in part.type_ids],
            [role for part in parts for role in part.role_ids or ()],
        )


def generator_record(knowledge: Part | Record, query: Part | Record, reply: Part, options: RecordOptions) -> Record:
    before_reply = (knowledge, query) if options.knowledge_position == "pre_src" else (query, knowledge)
    whole = Part.joined(*before_reply, reply)
    reply_start = len(whole.token_ids) - len(reply.token_ids)
    if options.position_style == "relative":
        positions = [*reversed(range(options.max_tgt_len, options.max_tgt_len + reply_start))]
        positions += range(len(reply.token_ids))
    else:
        positions = list(range(len(whole.token_ids)))
    return Record(whole.token_ids, whole.type_ids, positions, whole.role_ids if options.use_role else None, reply_start)


_NOTHING = Part([], [], [])


class KagBuilder(KnoverBuilder):
    """The generator's records, from rows that hold the chosen knowledge. It can also make the selector's."""

    def __init__(self, tokenizer: Tokenizer, options: RecordOptions, topic: TopicOptions) -> None:
        super().__init__(tokenizer, options)
        self._topic_options = topic
        self.last_position = options.total_budget + topic.max_topic_len - 1
        """Planning has checked that the position table goes this far."""

    def build(self, dialogue: Dialogue) -> Record:
        knowledge = Part.of(self._knowledge(dialogue.knowledge), KNOWLEDGE_TYPE)
        return generator_record(knowledge, self._query(dialogue), self._reply_part(dialogue), self.options)

    def query_record(self, dialogue: Dialogue) -> Record:
        """For the selector: the topic and the context, at the positions that they have just before a reply."""
        query = self._query(dialogue)
        if not query.token_ids:
            raise RowError("there is no context and no topic to select knowledge for. Fill in src.")
        return dataclasses.replace(generator_record(_NOTHING, query, _NOTHING, self.options), reply_start=0)

    def knowledge_record(self, items: Sequence[Message]) -> Record:
        """For the selector. As in Knover, each item counts from 1, and tokens keep their positions after a cut."""
        options, part = self.options, Part.of(self._knowledge(items), KNOWLEDGE_TYPE)
        ordered = reversed(items) if options.knowledge_style == "reversed" else items
        counts = (range(1, len(self._ids(item)) + 1) for item in ordered)
        positions = [0, *(min(position, self.last_position) for count in counts for position in count)]
        del positions[self._knowledge_cut(len(positions))]
        return Record(part.token_ids, part.type_ids, positions, part.role_ids if options.use_role else None, 0)

    def _query(self, dialogue: Dialogue) -> Part:
        # Unlike a plain generator's context, this one does not get the room that the knowledge leaves unused.
        budget, turns = self.options.max_src_len, dialogue.context
        if dialogue.pinned:
            context = self._after_pinned(dialogue, budget)
        elif len(turns) == 1 and not turns[0].content:  # an empty cell: the bot opens the conversation
            context = []
        else:
            context = self._context(turns, budget)
        return Part.joined(Part.of(self._topic(dialogue), TOPIC_TYPE), Part.of(context, CONTEXT_TYPE))

    def _topic(self, dialogue: Dialogue) -> Segments:
        budget, text = self._topic_options.max_topic_len, dialogue.fields.get("topic")
        if text is None and self._topic_options.chat_topic:
            text = self._topic_options.chat_topic
        if text is None:
            return []
        if not budget:
            self.tally["had their topic left out (max_topic_len)"] += 1
            return []
        # Knover's pre_tokenize leaves this column as text, so a tokenized file may have either.
        topic = Message(SYSTEM, text.strip(), is_tokenized=text.lstrip().startswith(WORD_START))
        ids = [self.tokenizer.bos_id, *self._ids(topic)]
        if len(ids) > budget:
            self.tally["had their topic cut (max_topic_len)"] += 1
        return [(ids[:budget], 0)]

    def _reply_part(self, dialogue: Dialogue) -> Part:
        return Part.of([self._reply(dialogue.reply)], REPLY_TYPE)


@dataclass(frozen=True, slots=True, kw_only=True)
class JointRecord(Record):
    """A row of joint training. As a record it is the generator's without knowledge, which a batch adds."""

    query: Record
    candidates: tuple[Record, ...]
    reply: Part
    first_candidate: int | None
    """Where the row's first item is among `candidates`, unless it was dropped."""


class JointBuilder(KagBuilder):
    def __init__(self, tokenizer: Tokenizer, options: RecordOptions, topic: TopicOptions, most_candidates: int) -> None:
        super().__init__(tokenizer, options, topic)
        self._most_candidates = most_candidates
        # The rows of a dialogue have mostly the same candidates, and share their records.
        self._candidate = lru_cache(REMEMBERED_TURNS)(self._build_candidate)

    def build(self, dialogue: Dialogue) -> JointRecord:
        if not dialogue.knowledge:
            raise RowError("there are no candidates to select from. Fill in knowledge.")
        is_reversed = self.options.knowledge_style == "reversed"
        items = (dialogue.knowledge[::-1] if is_reversed else dialogue.knowledge)[: self._most_candidates]
        first_candidate: int | None = len(items) - 1 if is_reversed else 0
        if len(items) < len(dialogue.knowledge):
            self.tally["lost some of their candidates (max_knowledge_num)"] += 1
            if is_reversed:
                first_candidate = None
        rows_cut = self.tally[KNOWLEDGE_CUT]
        candidates, are_cut = zip(*(self._candidate(item._replace(role_id=None)) for item in items), strict=True)
        if any(are_cut):  # the tally counts rows, not candidates
            self.tally[KNOWLEDGE_CUT] = rows_cut + 1

        query, reply = self.query_record(dialogue), self._reply_part(dialogue)
        plain = generator_record(_NOTHING, query, reply, self.options)
        return JointRecord(
            plain.token_ids,
            plain.type_ids,
            plain.pos_ids,
            plain.role_ids,
            plain.reply_start,
            query=query,
            candidates=candidates,
            reply=reply,
            first_candidate=first_candidate,
        )

    def _build_candidate(self, item: Message) -> tuple[Record, bool]:
        """Also whether it was cut."""
        record = self.knowledge_record([item])
        return record, len(record) <= len(self._ids(item))


class QueryBuilder(KagBuilder):
    """For DenseEmbedding with embedding_type=src."""

    def build(self, dialogue: Dialogue) -> Record:
        return self.query_record(dialogue)


class KnowledgeBuilder(KagBuilder):
    """For DenseEmbedding with embedding_type=knowledge. Knover's files have the knowledge in their tgt column."""

    def build(self, dialogue: Dialogue) -> Record:
        cell = dialogue.reply
        if cell is None:
            raise RowError("there is no knowledge to embed. Fill in tgt.")
        *earlier, last = split_turns(cell.content)
        items = []
        for text in earlier:  # the reader has taken only the last item's role
            content, role = split_role(text) if self.options.use_role and ROLE_MARK in text else (text, None)
            items.append(cell._replace(content=content, role_id=role))
        return self.knowledge_record([*items, cell._replace(content=last)])
