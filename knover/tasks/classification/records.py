"""The input of a classifier in Knover's format: the context, then the knowledge, and no reply."""

import dataclasses

from knover.config.data_options import RecordOptions
from knover.data.builders.knover_style import KnoverBuilder
from knover.data.dialogue import Dialogue, RowError
from knover.data.record import Record
from knover.data.tokenizers.base import Tokenizer


class ClassifierBuilder(KnoverBuilder):
    def __init__(self, tokenizer: Tokenizer, options: RecordOptions) -> None:
        super().__init__(tokenizer, dataclasses.replace(options, knowledge_position="post_src"))

    def build(self, dialogue: Dialogue) -> Record:
        if not dialogue.context:
            raise RowError("there is no text to classify. Fill in src.")
        # Unlike a generator's context, this one does not get the room that the knowledge leaves unused.
        budget = self.options.max_src_len
        context = self._after_pinned(dialogue, budget) if dialogue.pinned else self._context(dialogue.context, budget)
        segments = context + self._knowledge(dialogue.knowledge)
        tokens = [token for ids, _ in segments for token in ids]
        roles = [role for ids, role in segments for _ in ids] if self.options.use_role else None
        context_length = sum(len(ids) for ids, _ in context)
        types, positions = self._types_and_positions(context_length, len(tokens) - context_length, 0)
        return Record(tokens, types, positions, roles, reply_start=len(tokens) - 1)
