"""Dialogues that come from a person or a program, not from a file."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from knover.config.model_config import ModelConfig
from knover.data.builders.base import RecordBuilder
from knover.data.conversation import Conversation, first_unusable
from knover.data.dataset import Example, check_ids
from knover.data.dialogue import (
    TURN_SEPARATOR,
    Dialogue,
    NoRoomError,
    RowError,
    UnusableError,
    knowledge_items,
    split_turns,
)
from knover.data.message import ASSISTANT, SYSTEM, USER, Message, ToolCall, messages_of_texts, trim
from knover.data.parsing.messages import MessageParser
from knover.data.parsing.names import names_for
from knover.data.parsing.values import tools_of
from knover.data.record import CONTEXT_TYPE, Record
from knover.data.remarks import Remarks
from knover.data.templates.tool_calls import check_results_follow_calls
from knover.data.tokenizers.base import Tokenizer

if TYPE_CHECKING:
    from knover.data.tokenizers.hugging_face import HuggingFaceTokenizer


def persona_items(persona: str) -> tuple[Message, ...] | None:
    return knowledge_items(filter(None, split_turns(persona))) or None


def chat_dialogue(turns: Iterable[str], persona: str) -> Dialogue:
    return Dialogue(messages_of_texts(turns), knowledge=persona_items(persona))


def dialogue_of_messages(
    messages: Sequence[Mapping[str, Any]], tools: Any = None, allows_prefill: bool = False
) -> Dialogue:
    """A request's messages, read as a file's are. Raises RowError.

    With `allows_prefill`, a last message from the assistant becomes the reply, which the model is to continue.
    """
    remarks, conversation = Remarks(), Conversation(tools=tools_of(tools))
    parsed, has_roles = MessageParser(names_for(), remarks).parse(messages)
    if not has_roles:
        raise RowError('expected a "role" of system, user, assistant or tool in every message.')
    for message in parsed:
        conversation.add(message, remarks)
    context, reply = conversation.messages, None
    if allows_prefill and context and context[-1].role == ASSISTANT:
        context, reply = context[:-1], context[-1]
    speakers = [message.role for message in context if message.role != SYSTEM]
    if not speakers or speakers[-1] == ASSISTANT:
        raise RowError("the last message must be the user's or a tool's, and not empty.")
    return conversation.row(tuple(context), reply)


def request_dialogue(messages: Sequence[Mapping[str, Any]]) -> Dialogue:
    """For a request to write a reply. A last message from the assistant keeps the white space at its end."""
    dialogue = dialogue_of_messages(messages, allows_prefill=True)
    check_results_follow_calls(dialogue.context)
    if dialogue.reply is None:
        return dialogue
    if dialogue.reply.tool_calls:
        raise RowError("the last message has tool_calls. Add a message with the role tool for each call's result.")
    given = messages[-1].get("content")
    if not isinstance(given, str) or not given.strip():
        return dialogue
    start = dialogue.reply._replace(content=dialogue.reply.content + given[len(given.rstrip()) :])
    return dataclasses.replace(dialogue, reply=start)


def separator_as_text(tokenizer: Tokenizer) -> str:
    """How a text must spell [SEP], so that it does not end a turn."""
    return "[ SEP ]" if tokenizer.eos_id in tokenizer.encode(TURN_SEPARATOR) else TURN_SEPARATOR


def _as_plain_text(dialogue: Dialogue, tokenizer: Tokenizer) -> Dialogue:
    """Without half characters, which JSON and terminals let through, and with no [SEP] that would end a turn."""
    separator = separator_as_text(tokenizer)

    def whole(text: str) -> str:
        return text.encode(errors="replace").decode()

    def plain(text: str) -> str:
        return trim(whole(text).replace(TURN_SEPARATOR, separator))

    def cleaned(message: Message) -> Message:
        calls = tuple(ToolCall(*map(whole, call)) for call in message.tool_calls)
        return message._replace(
            content=plain(message.content),
            reasoning=whole(message.reasoning),
            tool_calls=calls,
            tool_call_id=whole(message.tool_call_id),
            name=whole(message.name),
        )

    return dataclasses.replace(
        dialogue,
        context=tuple(map(cleaned, dialogue.context)),
        reply=dialogue.reply and cleaned(dialogue.reply),
        knowledge=dialogue.knowledge and tuple(map(cleaned, dialogue.knowledge)),
        system=plain(dialogue.system),
        tools=whole(dialogue.tools),
    )


def live_example(
    builder: RecordBuilder, config: ModelConfig, dialogue: Dialogue, data_id: int = 0
) -> tuple[Example, list[str]]:
    """Also what it lost to the budgets. Without knowledge of its own, it gets the persona. Raises RowError."""
    if unusable := first_unusable(builder.abilities, dialogue.tools, dialogue.context):
        raise UnusableError(
            f"it has {unusable[1]}. Send only text, and tools only where the model is to write a reply."
        )
    knowledge = dialogue.knowledge or persona_items(builder.options.persona)
    dialogue = _as_plain_text(dataclasses.replace(dialogue, knowledge=knowledge), builder.tokenizer)
    dialogue, cuts_before = builder.placed(dialogue, stays=True), builder.tally.copy()
    try:
        record = builder.build(dialogue)
    finally:
        builder.forget()
    check_ids(record, config, builder.tokenizer)
    builder.count(record)
    return Example(data_id, record, dialogue), list(builder.tally - cuts_before)


def raw_example(
    builder: RecordBuilder, config: ModelConfig, prompt: str | tuple[int, ...], data_id: int = 0
) -> tuple[Example, list[str]]:
    """A text or token ids to continue, with no template. Raises RowError.

    Knover's own models only write replies. To them the text is a context, with [SEP] between its turns.
    """
    if builder.tokenizer.record_style != "chat":
        if not isinstance(prompt, str):
            raise RowError("this model replies to turns, and cannot continue token ids. Send the prompt as text.")
        return live_example(builder, config, chat_dialogue(split_turns(prompt), ""), data_id)

    tokenizer = cast("HuggingFaceTokenizer", builder.tokenizer)
    ids = tokenizer.encode_raw(prompt.encode(errors="replace").decode()) if isinstance(prompt, str) else list(prompt)
    if not ids:  # the start of a document
        bos_id = tokenizer.special_token_id("bos_token")
        ids = [tokenizer.eos_id if bos_id is None else bos_id]
    limit = min(config.max_position_embeddings, builder.options.total_budget)
    if len(ids) > limit:
        raise NoRoomError(f"the prompt has {len(ids):,} tokens, and the model's context has {limit:,}. Shorten it.")
    size = len(ids)
    record = Record(ids, [CONTEXT_TYPE] * size, list(range(size)), None, size - 1, (range(size),))
    check_ids(record, config, tokenizer)
    return Example(data_id, record, Dialogue((Message(USER, tokenizer.decode(ids)),))), []
