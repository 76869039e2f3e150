"""Scoring candidates with an NSPModel, which has its own tokenizer and budgets."""

import dataclasses
import sys
from collections.abc import Sequence

from knover.backends.base import Backend
from knover.backends.scoring import pair_scores
from knover.common.errors import UserError
from knover.common.steps import Steps, run_to_end
from knover.config.data_options import BatchOptions
from knover.data.batching import batches
from knover.data.builders.base import RecordBuilder
from knover.data.builders.choice import make_builder
from knover.data.dataset import check_ids
from knover.data.dialogue import Dialogue, RowError
from knover.data.message import Message
from knover.data.record import Record
from knover.data.tokenizers.base import LONG_TEXT, Tokenizer, without_chinese_spaces
from knover.decoding.pass_cost import PassCost
from knover.decoding.tokenizing import characters_in, tokenizing
from knover.models.outlines import RerankerOutline


class Reranker:
    def __init__(
        self,
        model: RerankerOutline,
        backend: Backend,
        builder: RecordBuilder,
        generator_tokenizer: Tokenizer,
        is_cn: bool,
    ) -> None:
        self._model = model
        self._backend = backend
        self._cost = PassCost(model.config, backend.is_on_gpu)
        self.builder = builder
        self._generator_tokenizer = generator_tokenizer
        self._is_cn = is_cn
        self._has_same_vocabulary = builder.tokenizer.tokens == generator_tokenizer.tokens

    def scores(self, dialogue: Dialogue, replies: Sequence[Message]) -> list[float]:
        return run_to_end(self.scores_in_steps(dialogue, replies))

    def scores_in_steps(
        self, dialogue: Dialogue, replies: Sequence[Message], step_tokens: int = sys.maxsize
    ) -> Steps[list[float]]:
        """A step has up to `step_tokens`, or one pair. Identical replies are scored once, so they tie exactly."""
        replies = self._for_own_tokenizer(replies)
        distinct = list(dict.fromkeys(replies))
        characters = characters_in(dialogue)
        builder = self.builder
        if characters >= LONG_TEXT:  # then another thread may use it
            builder = make_builder(builder.tokenizer, builder.options)
        try:
            records = yield from tokenizing(characters, lambda: self._records(builder, dialogue, distinct))
        except RowError as error:
            raise UserError(f"nsp_init_params: the reranker {error} Use one that was trained on such data.") from None
        if builder is not self.builder:
            self.builder.add_counts(builder.counts)
        scores: list[float] = []
        batching = BatchOptions(in_tokens=True, batch_size=min(step_tokens, self._backend.tokens_per_pass))
        for batch in batches(records, batching, len):
            scores += pair_scores(self._model, self._backend, batch)
            yield self._cost.of_prefill(sum(map(len, batch)), max(map(len, batch)))
        by_reply = dict(zip(distinct, scores, strict=True))
        return [by_reply[reply] for reply in replies]

    def _records(self, builder: RecordBuilder, dialogue: Dialogue, replies: Sequence[Message]) -> list[Record]:
        context, background = self._for_own_tokenizer(dialogue.context), self._for_own_tokenizer(dialogue.background())
        pinned = dialogue.pinned
        if dialogue.system and not builder.options.max_knowledge_len:  # as when it reads such a file itself
            context, background, pinned = background + context, (), len(background)
        records = [_record(builder, Dialogue(context, reply, background or None, pinned=pinned)) for reply in replies]
        for record in records:
            builder.count(record)
            check_ids(record, self._model.config, builder.tokenizer)
        return records

    def _for_own_tokenizer(self, turns: Sequence[Message]) -> tuple[Message, ...]:
        """Turns that are in the pieces of another tokenizer, the generator's, are decoded to text."""
        if self._has_same_vocabulary:
            return tuple(turns)
        return tuple(Message(turn.role, self._text(turn), turn.role_id) for turn in turns)

    def _text(self, turn: Message) -> str:
        text = self._generator_tokenizer.text_of(turn)
        return without_chinese_spaces(text) if self._is_cn else text


def _record(builder: RecordBuilder, dialogue: Dialogue) -> Record:
    try:
        return builder.build(dialogue)
    except RowError:  # its budget may be too small for the generator's persona
        if not dialogue.pinned:
            raise
        builder.tally["had no room for the persona (max_src_len)"] += 1
        return builder.build(dataclasses.replace(dialogue, context=dialogue.context[dialogue.pinned :], pinned=0))
