"""Which tokens of a rendered conversation the assistant wrote: each reply's thought, text, calls and end of turn."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from typing import TYPE_CHECKING

from knover.data.chat_template import thought_of
from knover.data.conversation import REASONING, THOUGHT_IN_TEXT
from knover.data.message import ASSISTANT, SYSTEM, Message
from knover.data.templates.sandbox import TemplateRefusal

if TYPE_CHECKING:
    from knover.data.tokenizers.hugging_face import EncodedChat, HuggingFaceTokenizer

_UNFINISHED_MARKER = re.compile(r"[<\[][^\s<>\[\]]*$")


def _common_start(first: str, second: str) -> str:
    for index, (mine, theirs) in enumerate(zip(first, second, strict=False)):
        if mine != theirs:
            return first[:index]
    return min(first, second, key=len)


class ReplyFinder:
    def __init__(self, tokenizer: "HuggingFaceTokenizer") -> None:
        self._tokenizer = tokenizer
        self._template = tokenizer.template

    def last_reply(self, prompt: "EncodedChat", whole: "EncodedChat", reply: Message) -> tuple[int, list[int]]:
        """The index of the reply's first token in `whole`, which is `prompt`'s messages and the reply; and its ids."""
        text, own = whole.text, whole.text_spans[-1]
        if text.startswith(prompt.text):
            start = len(prompt.text)
        else:
            # The prompt may open a thought that the finished turn lacks. The reply starts where the two part.
            last = max(range(len(prompt.text_spans)), key=lambda index: prompt.text_spans[index].stop)
            opening, start = prompt.text[prompt.text_spans[last].stop :], whole.text_spans[last].stop
            shared = _common_start(opening, text[start:])
            start += len(shared if shared == opening else _UNFINISHED_MARKER.sub("", shared))
        if own:
            start = min(start, own.start)
        stop = self._end_of_text(whole, reply, own, start, len(text))
        if stop is None:
            raise TemplateRefusal("the chat template leaves out a tool call of this reply.")
        first = bisect_right(whole.ends, start)
        end = self._end_of_turn(whole, stop, len(whole.ids))
        if end is not None:
            return first, whole.ids[first:end]
        # The template leaves the last turn open.
        end = bisect_right(whole.ends, len(text.rstrip()) - 1) + 1
        return first, [*whole.ids[first:end], self._tokenizer.eos_id]

    def earlier_replies(
        self, chat: "EncodedChat", messages: Sequence[Message], tools_end: int, is_whole: bool
    ) -> dict[int, range]:
        """The tokens of each reply that stands whole in the text, and after everything that it rests on.

        `tools_end` is where the tool definitions are in the text. Some templates put them in the last user's turn.
        Unless the conversation `is_whole`, its first replies have lost their question.
        """
        spans, replies = chat.text_spans, {}
        context_end, has_question = tools_end, is_whole
        for index, message in enumerate(messages):
            if message.role == ASSISTANT and has_question:
                following = next((later for later in range(index + 1, len(spans)) if spans[later]), None)
                tokens = self._earlier_reply(chat, messages, index, following) if following else None
                if tokens and chat.ends[tokens.start] > context_end:
                    replies[index] = tokens
            has_question = has_question or message.role not in (SYSTEM, ASSISTANT)
            context_end = max(context_end, spans[index].stop)
        return replies

    def _earlier_reply(
        self, chat: "EncodedChat", messages: Sequence[Message], index: int, following: int
    ) -> range | None:
        reply, own = messages[index], chat.text_spans[index]
        thought = self._written_thought(reply)
        if not thought and not reply.tool_calls:
            tokens = chat.spans[index]
            end = self._end_of_turn(chat, own.stop, chat.spans[following].start)
            return range(tokens.start, tokens.stop if end is None else end) if own else None

        if index == 0:
            return None
        before = chat.text_spans[index - 1]
        opening = self._template.reply_opening(messages[index - 1].role)
        if not before or opening is None or not chat.text.startswith(opening, before.stop):
            return None
        start, limit = before.stop + len(opening), chat.text_spans[following].start
        if thought and chat.text.find(thought, start, limit) < 0:  # many templates keep only the latest thoughts
            return None
        stop = self._end_of_text(chat, reply, own, start, limit)
        end = None if stop is None else self._end_of_turn(chat, stop, chat.spans[following].start)
        return None if end is None else range(bisect_right(chat.ends, start), end)

    def _written_thought(self, reply: Message) -> str:
        """The reply's thought, if the template writes it when the reply comes last."""
        thought = thought_of(reply)
        if thought and (REASONING if reply.reasoning else THOUGHT_IN_TEXT) in self._template.abilities:
            return thought
        return ""

    def _end_of_text(self, chat: "EncodedChat", reply: Message, own: range, start: int, limit: int) -> int | None:
        """A place in the last of the reply's thought, text and calls. None if a call is missing."""
        thought = thought_of(reply)
        position = start
        if thought and (found := chat.text.find(thought, start, limit)) >= 0:
            position = found + len(thought)
        for call in reply.tool_calls:
            found = chat.text.find(call.name, position, limit)
            if found in own:  # the text mentions the tool
                found = chat.text.find(call.name, own.stop, limit)
            if found < 0:
                return None
            position = found + len(call.name)
        return max(position, own.stop)

    def _end_of_turn(self, chat: "EncodedChat", position: int, limit: int) -> int | None:
        """The index after the first token that ends a turn, between a place in the text and the token `limit`."""
        for index in range(bisect_right(chat.ends, position), limit):
            if chat.ids[index] in self._tokenizer.stop_ids:
                return index + 1
        return None
