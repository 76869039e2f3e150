"""A chat model's records: whatever its template makes of the turns."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, cast

from knover.config.data_options import RecordOptions
from knover.data.builders.base import (
    KNOWLEDGE_CUT,
    LAST_TURN_CUT,
    OLD_TURNS_LOST,
    REMEMBERED_TURNS,
    REPLY_CUT,
    RecordBuilder,
)
from knover.data.chat_template import EncodedChat, TemplateRefusal
from knover.data.dialogue import Dialogue, NoRoomError
from knover.data.message import ASSISTANT, SYSTEM, USER, Message
from knover.data.record import CONTEXT_TYPE, Record
from knover.data.tokenizers.base import Tokenizer

if TYPE_CHECKING:
    from knover.data.tokenizers.hugging_face import HuggingFaceTokenizer


class ChatBuilder(RecordBuilder):
    """The last context turn is the user's, and the speakers alternate. Only text is ever cut, never a marker."""

    def __init__(self, tokenizer: Tokenizer, options: RecordOptions) -> None:
        super().__init__(tokenizer, options)
        self._chat = cast("HuggingFaceTokenizer", tokenizer)
        self._length = lru_cache(REMEMBERED_TURNS)(lambda text: len(tokenizer.encode(text)))

    def build(self, dialogue: Dialogue) -> Record:
        options = self.options
        knowledge = self._knowledge(dialogue.knowledge or ())
        system_text = "\n\n".join(filter(None, (dialogue.system or options.system_prompt.strip(), knowledge)))
        system = [Message(SYSTEM, system_text)] if system_text else []
        context = _without_empty_turns(dialogue.context)
        if 0 < len(context) < len(dialogue.context):
            self.tally["had an empty turn left out"] += 1
        if context and not context[-1].content:
            self.tally["ended with an empty turn, taken as the user's"] += 1
        texts = [turn.content for turn in context] or [""]
        turns = [Message(USER if (len(texts) - index) % 2 else ASSISTANT, text) for index, text in enumerate(texts)]
        turns, prompt = self._fit(system, turns, options.max_src_len + options.max_knowledge_len)

        spans = prompt.spans[len(system) :]
        kept = list(zip(turns, context[-len(turns) :], spans, strict=False))
        if len(turns) < len(context):
            del kept[0]  # if it is a reply, its question is gone
        earlier_replies = (
            self._with_end(prompt, span) for turn, given, span in kept if turn.role == ASSISTANT and given.is_learnt
        )
        size = len(prompt.ids)
        record = Record(
            prompt.ids, [CONTEXT_TYPE] * size, list(range(size)), None, size - 1, tuple(spans), tuple(earlier_replies)
        )
        return record.with_reply(self._reply(system + turns, dialogue.reply)) if dialogue.reply else record

    def teachable_replies(self, dialogue: Dialogue) -> set[int]:
        indices = cast(range, super().teachable_replies(dialogue))
        return {index for index in indices if dialogue.context[index].role == ASSISTANT}

    def forget(self) -> None:
        self._length.cache_clear()

    def placed(self, dialogue: Dialogue, stays: bool) -> Dialogue:
        dialogue = self.with_system_text_first(dialogue, stays)
        if self.options.max_knowledge_len or not dialogue.knowledge:
            return dialogue
        lines = (dialogue.system or self.options.system_prompt, *(item.content for item in dialogue.knowledge))
        return Dialogue(dialogue.context, dialogue.reply, system="\n".join(filter(None, lines)))

    def _knowledge(self, items: Sequence[Message]) -> str:
        budget = self.options.max_knowledge_len
        ordered = reversed(items) if self.options.knowledge_style == "reversed" else items
        text = "\n".join(item.content for item in ordered if item.content and budget)
        if self._length(text) > budget:
            self.tally[KNOWLEDGE_CUT] += 1
            return self._chat.shorten(text, budget, keep_end=self.options.knowledge_truncate == "left")
        return text

    def _fit(self, system: list[Message], turns: list[Message], budget: int) -> tuple[list[Message], EncodedChat]:
        """The most recent turns that fit, and their prompt."""
        most, room = 0, budget
        for turn in reversed(turns):  # no more than these can fit, even without their markers
            room -= max(self._length(turn.content), 1)
            if room < 0:
                break
            most += 1
        fitting, low, high, count = None, 1, most, most
        while low <= high:
            found = self._prompt(system, turns[-count:])
            if len(found[1].ids) <= budget:
                fitting, low = found, count + 1
            else:
                high = count - 1
            count = (low + high) // 2
        if fitting is None:
            return self._fit_the_last_turn(system, turns[-1].content, budget)
        if len(fitting[0]) < len(turns):
            self.tally[OLD_TURNS_LOST] += 1
        return fitting

    def _fit_the_last_turn(self, system: list[Message], text: str, budget: int) -> tuple[list[Message], EncodedChat]:
        markers = len(self._prompt(system, [Message(USER, "")])[1].ids)
        for room in range(budget - markers, 0, -1):  # text can merge with a marker, so the first try may not fit
            found = self._prompt(system, [Message(USER, self._chat.shorten(text, room, keep_end=True))])
            if len(found[1].ids) <= budget:
                self.tally[LAST_TURN_CUT] += 1
                return found
        raise NoRoomError(
            f"the system turn and the template's markers take {markers} tokens, which leaves none of the {budget} for "
            "the dialogue. Raise max_src_len, or shorten the system turn or system_prompt."
        )

    def _prompt(self, system: list[Message], turns: list[Message]) -> tuple[list[Message], EncodedChat]:
        try:
            return turns, self._chat.encode_chat(system + turns, for_reply=True)
        except TemplateRefusal:
            if turns[0].role != ASSISTANT:
                raise
            return self._prompt(system, turns[1:])  # some templates insist that the user speaks first

    def _reply(self, context: list[Message], reply: Message) -> list[int]:
        whole = self._chat.encode_chat([*context, Message(ASSISTANT, reply.content)], for_reply=False)
        span = self._with_end(whole, whole.spans[-1])
        ids = whole.ids[span.start : span.stop]
        if ids[-1:] != [self.tokenizer.eos_id]:  # a template may leave the last turn open
            ids.append(self.tokenizer.eos_id)
        if len(ids) > self.options.max_tgt_len:
            self.tally[REPLY_CUT] += 1
        return ids[: self.options.max_tgt_len]

    def _with_end(self, chat: EncodedChat, span: range) -> range:
        """A turn's tokens, up to and including the end-of-turn token that comes before the next turn."""
        limit = min((other.start for other in chat.spans if other.start > span.stop), default=len(chat.ids))
        gap = chat.ids[span.stop : limit]
        eos_id = self.tokenizer.eos_id
        return range(span.start, span.stop + gap.index(eos_id) + 1) if eos_id in gap else span


def _without_empty_turns(turns: Sequence[Message]) -> list[Message]:
    """The turns on both sides of an empty one are one speaker's, and are joined, so that nobody changes sides."""
    kept: list[Message] = []
    last_place = 0
    for place, turn in enumerate(turns):
        if not turn.content:
            continue
        if kept and (place - last_place) % 2 == 0:
            before = kept.pop()
            turn = turn._replace(content=f"{before.content}\n{turn.content}", weight=min(before.weight, turn.weight))
        kept.append(turn)
        last_place = place
    if kept and (len(turns) - last_place) % 2 == 0:  # the user's answer to the last of them is empty
        kept.append(turns[-1])
    return kept
