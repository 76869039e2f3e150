"""Scoring candidates with an NSPModel, which has its own tokenizer and budgets."""

import dataclasses
from collections.abc import Sequence

from knover.backends.base import Backend
from knover.backends.scoring import pair_scores
from knover.common.errors import UserError
from knover.data.builders.base import RecordBuilder
from knover.data.dataset import check_ids
from knover.data.dialogue import Dialogue, RowError
from knover.data.message import Message
from knover.data.record import Record
from knover.data.tokenizers.base import Tokenizer, without_chinese_spaces
from knover.models.nsp_model import NSPModel


class Reranker:
    def __init__(
        self, model: NSPModel, backend: Backend, builder: RecordBuilder, generator_tokenizer: Tokenizer, is_cn: bool
    ) -> None:
        self._model = model
        self._backend = backend
        self.builder = builder
        self._generator_tokenizer = generator_tokenizer
        self._is_cn = is_cn
        self._has_same_vocabulary = builder.tokenizer.tokens == generator_tokenizer.tokens

    def scores(self, dialogue: Dialogue, replies: Sequence[Message]) -> list[float]:
        """Identical replies are scored once, so they tie exactly."""
        context, background = self._for_own_tokenizer(dialogue.context), self._for_own_tokenizer(dialogue.background())
        pinned = dialogue.pinned
        if dialogue.system and not self.builder.options.max_knowledge_len:  # as when it reads such a file itself
            context, background, pinned = background + context, (), len(background)
        dialogue = Dialogue(context, None, background or None, pinned=pinned)
        replies = self._for_own_tokenizer(tuple(replies))
        distinct = list(dict.fromkeys(replies))
        try:
            records = [self._record(dataclasses.replace(dialogue, reply=reply)) for reply in distinct]
            for record in records:
                self.builder.count(record)
                check_ids(record, self._model.config, self.builder.tokenizer)
        except RowError as error:
            raise UserError(f"nsp_init_params: the reranker {error} Use one that was trained on such data.") from None
        by_reply = dict(zip(distinct, pair_scores(self._model, self._backend, records), strict=True))
        return [by_reply[reply] for reply in replies]

    def _record(self, dialogue: Dialogue) -> Record:
        try:
            return self.builder.build(dialogue)
        except RowError:  # its budget may be too small for the generator's persona
            if not dialogue.pinned:
                raise
            self.builder.tally["had no room for the persona (max_src_len)"] += 1
            return self.builder.build(
                dataclasses.replace(dialogue, context=dialogue.context[dialogue.pinned :], pinned=0)
            )

    def _for_own_tokenizer(self, turns: Sequence[Message]) -> tuple[Message, ...]:
        """Turns that are in the pieces of another tokenizer, the generator's, are decoded to text."""
        if self._has_same_vocabulary:
            return tuple(turns)
        return tuple(Message(turn.role, self._text(turn), turn.role_id) for turn in turns)

    def _text(self, turn: Message) -> str:
        text = self._generator_tokenizer.text_of(turn)
        return without_chinese_spaces(text) if self._is_cn else text
