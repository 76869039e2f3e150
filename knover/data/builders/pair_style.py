"""BERT's records: [CLS] knowledge and context turns, each with a [SEP]; then the reply as the second segment."""

import dataclasses

from knover.config.data_options import RecordOptions
from knover.data.builders.knover_style import KnoverBuilder
from knover.data.dialogue import Dialogue
from knover.data.message import USER, Message
from knover.data.record import CONTEXT_TYPE, REPLY_TYPE, Record
from knover.data.tokenizers.base import Tokenizer


class PairBuilder(KnoverBuilder):
    """Cuts as Knover's records are cut, then keeps only the first BOS."""

    def __init__(self, tokenizer: Tokenizer, options: RecordOptions) -> None:
        super().__init__(
            tokenizer, dataclasses.replace(options, knowledge_position="pre_src", truncate_first_turn=False)
        )

    def build(self, dialogue: Dialogue) -> Record:
        has_knowledge = any(item.content for item in dialogue.knowledge or ())
        whole = super().build(
            Dialogue(
                dialogue.context or (Message(USER, ""),),
                dialogue.reply,
                dialogue.knowledge if has_knowledge else None,
                pinned=dialogue.pinned,
            )
        )
        bos_id = self.tokenizer.bos_id
        first = [bos_id, *(token for token in whole.token_ids[: whole.reply_start] if token != bos_id)]
        tokens = first + whole.reply_ids
        types = [CONTEXT_TYPE] * len(first) + [REPLY_TYPE] * len(whole.reply_ids)
        return Record(tokens, types, list(range(len(tokens))), None, len(first) - 1)
