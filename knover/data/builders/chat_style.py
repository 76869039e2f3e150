"""A chat model's records: the text that its template writes for the conversation."""

import dataclasses
import json
import os
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, cast

from knover.config.data_options import RecordOptions
from knover.data.builders.base import (
    KNOWLEDGE_CUT,
    LAST_TURN_CUT,
    OLD_TURNS_LOST,
    REMEMBERED_TURNS,
    REPLY_CUT,
    SYSTEM_TEXT_MOVED,
    RecordBuilder,
)
from knover.data.builders.chat_replies import ReplyFinder
from knover.data.conversation import joined
from knover.data.dialogue import Dialogue, NoRoomError
from knover.data.message import ASSISTANT, SYSTEM, TOOL, USER, Message
from knover.data.record import CONTEXT_TYPE, Record
from knover.data.templates.sandbox import TemplateRefusal
from knover.data.tokenizers.base import Tokenizer

if TYPE_CHECKING:
    from knover.data.tokenizers.hugging_face import EncodedChat, HuggingFaceTokenizer


class _Turn(NamedTuple):
    message: Message
    indices: tuple[int, ...] = ()
    """The messages of the dialogue's context that it is made of."""


class _Prompt(NamedTuple):
    turns: list[_Turn]
    """With the system turn, if there is one."""
    chat: "EncodedChat"


class ChatBuilder(RecordBuilder):
    """Only text is ever cut, never one of the template's markers."""

    def __init__(self, tokenizer: Tokenizer, options: RecordOptions) -> None:
        super().__init__(tokenizer, options)
        self._chat = cast("HuggingFaceTokenizer", tokenizer)
        self._template = self._chat.template
        self._finder = ReplyFinder(self._chat)
        self._length = lru_cache(REMEMBERED_TURNS)(lambda text: len(tokenizer.encode(text)))

    @property
    def abilities(self) -> frozenset[str]:
        return self._template.abilities

    def build(self, dialogue: Dialogue) -> Record:
        return self._build(dialogue)[0]

    def teachable_replies(self, dialogue: Dialogue) -> list[int]:
        return self._build(self.placed(dialogue, stays=False))[1]

    def forget(self) -> None:
        self._length.cache_clear()
        self._chat.forget_chats()

    def placed(self, dialogue: Dialogue, stays: bool) -> Dialogue:
        if self.options.max_knowledge_len or not dialogue.knowledge:
            return dialogue
        lines = (dialogue.system or self.options.system_prompt, *(item.content for item in dialogue.knowledge))
        return dataclasses.replace(dialogue, knowledge=None, system="\n".join(filter(None, lines)))

    def excluding_unlearnt(self, record: Record, dialogue: Dialogue) -> Record:
        return record  # `build` has done it

    def _start_of_tools(self, prompt: "EncodedChat", messages: list[Message], tools: str) -> int:
        """Where the prompt first differs from one without tool definitions. They start there or later.

        Some templates put the definitions after an earlier tool call, so the first mention of a tool may not be them.
        """
        if not tools or not any(message.tool_calls for message in messages):
            return 0
        without_tools = self._template.render(messages, for_reply=True).text
        return len(os.path.commonprefix([prompt.text, without_tools]))  # noqa: RUF071, these are no paths

    def _build(self, dialogue: Dialogue) -> tuple[Record, list[int]]:
        """The record, and the indices of the context's replies that it could teach."""
        budget = self.options.max_src_len + self.options.max_knowledge_len
        turns, prompt = self._fit(dialogue, budget)
        messages = [turn.message for turn in turns]

        chat, size = prompt, len(prompt.ids)
        reply_ids: list[int] = []
        tools_start = self._start_of_tools(prompt, messages, dialogue.tools)
        if dialogue.reply:
            reply = dialogue.reply._replace(role=ASSISTANT)
            whole = self._chat.encode_chat([*messages, reply], for_reply=False, tools=dialogue.tools)
            reply_start, reply_ids = self._finder.last_reply(prompt, whole, reply)
            # The finished conversation is what is learnt, unless the template leaves the system text out of it.
            is_complete = all(after or not before for before, after in zip(prompt.spans, whole.spans, strict=False))
            if (
                is_complete
                and 0 < reply_start <= budget
                and _end_of_tools(whole, dialogue.tools, tools_start) < whole.ends[reply_start - 1]
            ):
                chat, size = whole, reply_start
            if len(reply_ids) > self.options.max_tgt_len:
                self.tally[REPLY_CUT] += 1
            if reply.content and reply.tool_calls and not whole.spans[-1]:
                self.tally["lost the text beside a tool call, which the chat template does not write"] += 1

        teachable: list[int] = []
        learnt = []
        opening = next((index for index, message in enumerate(dialogue.context) if not _is_empty(message)), 0)
        is_whole = any(opening in turn.indices for turn in turns)
        tools_end = _end_of_tools(chat, dialogue.tools, tools_start)
        replies = self._finder.earlier_replies(chat, messages, tools_end, is_whole)
        for position, tokens in replies.items():
            teachable += turns[position].indices
            if _is_taught(turns[position], dialogue):
                learnt.append(tokens)
        unlearnt = tuple(
            replies.get(position, chat.spans[position])
            for position, turn in enumerate(turns)
            if not turn.message.is_learnt and not _is_taught(turn, dialogue)
        )
        record = dataclasses.replace(
            _context_record(chat, size, messages), earlier_replies=tuple(learnt), unlearnt=unlearnt
        )
        if record.token_ids != prompt.ids:
            record = dataclasses.replace(record, served_prompt=_context_record(prompt, len(prompt.ids), messages))
        if dialogue.reply:
            record = record.with_reply(reply_ids[: self.options.max_tgt_len])
        return record, teachable

    def _system_text(self, dialogue: Dialogue) -> str:
        """The conversation's own or else system_prompt, and then the knowledge within its budget."""
        options, items = self.options, dialogue.knowledge or ()
        if options.knowledge_style == "reversed":
            items = items[::-1]
        knowledge = "\n".join(item.content for item in items if item.content and options.max_knowledge_len)
        if self._length(knowledge) > options.max_knowledge_len:
            self.tally[KNOWLEDGE_CUT] += 1
            keep_end = options.knowledge_truncate == "left"
            knowledge = self._chat.shorten(knowledge, options.max_knowledge_len, keep_end)
        return "\n\n".join(filter(None, (dialogue.system or options.system_prompt.strip(), knowledge)))

    def _fit(self, dialogue: Dialogue, budget: int) -> _Prompt:
        """The prompt with the most recent turns that fit."""
        system = self._system_text(dialogue)
        turns = self._recent_turns(dialogue.context, budget)
        moves_later_system = (
            any(turn.message.role == SYSTEM for turn in turns) and not self._template.takes_later_system
        )
        if moves_later_system:
            turns = _with_speakers_joined(
                [_as_the_users(turn) if turn.message.role == SYSTEM else turn for turn in turns]
            )
        if moves_later_system or (system and not self._template.takes_system):
            self.tally[SYSTEM_TEXT_MOVED] += 1
        # The last user's turn stays, with the tool calls and results that follow it.
        last_question = max((index for index, turn in enumerate(turns) if turn.message.role == USER), default=0)
        fitting, low, high = None, len(turns) - last_question, len(turns)
        count = high
        while low <= high:
            prompt = self._prompt(system, turns[-count:], dialogue.tools)
            if len(prompt.chat.ids) <= budget:
                fitting, low = prompt, count + 1
            else:
                high = count - 1
            count = (low + high) // 2
        if fitting is None:
            return self._with_text_cut(system, turns[last_question:], dialogue.tools, budget)
        first_kept = next((turn.indices[0] for turn in fitting.turns if turn.indices), 0)
        if first_kept and any(message.content for message in dialogue.context[max(first_kept - 2, 0) : first_kept]):
            self.tally[OLD_TURNS_LOST] += 1
        return fitting

    def _recent_turns(self, context: Sequence[Message], budget: int) -> list[_Turn]:
        """As many of the last messages as could fit even without their markers. Empty ones are left out."""
        recent, room, has_question = [], budget, False
        for index in reversed(range(len(context))):
            message = context[index]
            room -= max(self._length(message.content), 1)
            if room < 0 and has_question:
                break
            has_question = has_question or (message.role == USER and bool(message.content))
            recent.append(_Turn(message, (index,)))
        recent.reverse()

        turns = [turn for turn in recent if not _is_empty(turn.message)]
        if 0 < len(turns) < len(recent):
            self.tally["had an empty turn left out"] += 1
        turns = _with_speakers_joined(turns)
        if not turns or turns[-1].message.role == ASSISTANT:
            if turns:
                self.tally["ended with an empty turn, taken as the user's"] += 1
            turns.append(_Turn(Message(USER, "")))
        return turns

    def _with_text_cut(self, system: str, turns: list[_Turn], tools: str, budget: int) -> _Prompt:
        """The prompt without the start of the longest text among the turns that cannot be dropped."""
        longest = max(range(len(turns)), key=lambda index: self._length(turns[index].message.content))
        message, indices = turns[longest]

        def prompt_with(text: str) -> _Prompt:
            changed = _Turn(message._replace(content=text), indices)
            return self._prompt(system, [*turns[:longest], changed, *turns[longest + 1 :]], tools)

        taken = len(prompt_with("").chat.ids)
        for room in range(budget - taken, 0, -1):  # text can merge with a marker, so the first try may not fit
            prompt = prompt_with(self._chat.shorten(message.content, room, keep_end=True))
            if len(prompt.chat.ids) <= budget:
                self.tally[LAST_TURN_CUT] += 1
                return prompt
        what = "the system turn, the tools and their use" if tools or len(turns) > 1 else "the system turn"
        raise NoRoomError(
            f"{what} and the template's markers take {taken} tokens, which leaves none of the {budget} for "
            "the dialogue. Raise max_src_len, or shorten the system turn or system_prompt."
        )

    def _prompt(self, system: str, turns: list[_Turn], tools: str) -> _Prompt:
        # A tool's result means nothing without its call, nor a call without the question.
        while (
            len(turns) > 1
            and turns[0].indices > (0,)
            and (turns[0].message.role == TOOL or turns[0].message.tool_calls)
        ):
            turns = turns[1:]
        if not system:
            given = turns
        elif self._template.takes_system:
            given = [_Turn(Message(SYSTEM, system)), *turns]
        elif turns[0].message.role == USER:
            message, indices = turns[0]
            given = [_Turn(message._replace(content=f"{system}\n\n{message.content}"), indices), *turns[1:]]
        elif turns[0].indices[0] > 0:  # a reply whose question is gone would seem to answer the system text
            return self._prompt(system, turns[1:], tools)
        else:
            given = [_Turn(Message(USER, system)), *turns]
        try:
            return _Prompt(given, self._chat.encode_chat([turn.message for turn in given], True, tools))
        except TemplateRefusal:
            if turns[0].message.role != ASSISTANT or len(turns) == 1:
                raise
            return self._prompt(system, turns[1:], tools)  # some templates insist that the user speaks first


def _context_record(chat: "EncodedChat", size: int, messages: Sequence[Message]) -> Record:
    spans = tuple(span for span, message in zip(chat.spans, messages, strict=False) if message.role != SYSTEM)
    return Record(chat.ids[:size], [CONTEXT_TYPE] * size, list(range(size)), None, size - 1, spans)


def _end_of_tools(chat: "EncodedChat", tools: str, start: int) -> int:
    """Where the last tool's name first stands after `start`: 0 without tools, and the text's end if it is missing."""
    if not tools:
        return 0
    found = chat.text.find(json.loads(tools)[-1]["function"]["name"], start)
    return found if found >= 0 else len(chat.text)


def _is_taught(turn: _Turn, dialogue: Dialogue) -> bool:
    if dialogue.taught is None:
        return turn.message.is_learnt
    return dialogue.taught.issuperset(turn.indices)


def _is_empty(message: Message) -> bool:
    return not (message.content or message.tool_calls or message.reasoning or message.role == TOOL)


def _as_the_users(turn: _Turn) -> _Turn:
    return turn._replace(message=turn.message._replace(role=USER))


def _with_speakers_joined(turns: list[_Turn]) -> list[_Turn]:
    """One speaker's turns in a row, as on both sides of an empty turn, become one."""
    result: list[_Turn] = []
    for turn in turns:
        if result and result[-1].message.role == turn.message.role != TOOL:
            before = result.pop()
            turn = _Turn(joined(before.message, turn.message), before.indices + turn.indices)
        result.append(turn)
    return result
