"""Dialogues that come from a person or a program, not from a file."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from knover.common.errors import excerpt
from knover.config.model_config import ModelConfig
from knover.data.builders.base import RecordBuilder
from knover.data.dataset import Example, check_ids
from knover.data.dialogue import TURN_SEPARATOR, Dialogue, RowError, Turn, split_turns
from knover.data.tokenizers.base import Tokenizer

_SYSTEM_ROLES = ("system", "developer")


def persona_items(persona: str) -> tuple[Turn, ...] | None:
    return tuple(Turn(item) for item in split_turns(persona) if item) or None


def chat_dialogue(turns: Iterable[str], persona: str) -> Dialogue:
    return Dialogue(tuple(map(Turn, turns)), knowledge=persona_items(persona))


def dialogue_of_messages(messages: Sequence[Mapping[str, Any]]) -> Dialogue:
    """OpenAI's. As in a file, one speaker's messages in a row are one turn. Raises RowError."""
    system: list[str] = []
    turns: list[str] = []
    speaker = None
    for number, message in enumerate(messages):
        role = message.get("role")
        if role not in (*_SYSTEM_ROLES, "user", "assistant") or message.get("tool_calls"):
            raise RowError(f"message {number}: expected text from system, user or assistant. Tools are not supported.")
        text = _text_of(message.get("content"), number)
        if text and role in _SYSTEM_ROLES:
            system.append(text)
        elif text and role == speaker:
            turns[-1] += f"\n{text}"
        elif text:
            turns.append(text)
            speaker = role
    if speaker != "user":
        raise RowError("the last message must be the user's, and not empty.")
    return Dialogue(tuple(map(Turn, turns)), system="\n".join(system))


def _text_of(content: object, number: int) -> str:
    parts = content if isinstance(content, list) else [{"text": content}]
    texts = [part.get("text") if isinstance(part, Mapping) else None for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise RowError(f"message {number}: expected text as its content, found {excerpt(str(content))}.")
    return "\n".join(map(str, texts)).strip()


def _as_plain_text(dialogue: Dialogue, tokenizer: Tokenizer) -> Dialogue:
    """Without half characters, which JSON and terminals let through, and with no [SEP] that would end a turn."""
    separator = "[ SEP ]" if tokenizer.eos_id in tokenizer.encode(TURN_SEPARATOR) else TURN_SEPARATOR

    def plain(text: str) -> str:
        return text.encode(errors="replace").decode().replace(TURN_SEPARATOR, separator).strip()

    def turns(given: Iterable[Turn]) -> tuple[Turn, ...]:
        return tuple(turn._replace(text=plain(turn.text)) for turn in given)

    knowledge = dialogue.knowledge and turns(dialogue.knowledge)
    reply = dialogue.reply and turns([dialogue.reply])[0]
    return dataclasses.replace(
        dialogue, context=turns(dialogue.context), reply=reply, knowledge=knowledge, system=plain(dialogue.system)
    )


def live_example(
    builder: RecordBuilder, config: ModelConfig, dialogue: Dialogue, data_id: int = 0
) -> tuple[Example, list[str]]:
    """Also what it lost to the budgets. Without knowledge of its own, it gets the persona. Raises RowError."""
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
