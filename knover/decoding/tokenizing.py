"""Tokenizing as steps. A request may hold far more text than the model will see, and a tokenizer cannot pause."""

from collections.abc import Callable
from typing import TypeVar

from knover.common.steps import Steps, in_background
from knover.data.dialogue import Dialogue
from knover.data.tokenizers.base import LONG_TEXT

T = TypeVar("T")

_CHARACTERS_PER_TOKEN_OF_WORK = 256
"""About so many are tokenized in the time that a model takes for one token."""


def characters_in(dialogue: Dialogue) -> int:
    count = len(dialogue.system) + len(dialogue.tools)
    for message in filter(None, (*dialogue.context, *(dialogue.knowledge or ()), dialogue.reply)):
        count += len(message.content) + len(message.reasoning) + sum(len(call.arguments) for call in message.tool_calls)
    return count


def tokenizing(characters: int, function: Callable[[], T]) -> Steps[T]:
    """Call a function that tokenizes so many characters: in the background, if they are many."""
    if characters >= LONG_TEXT:
        return (yield from in_background(function))
    result = function()
    yield characters / _CHARACTERS_PER_TOKEN_OF_WORK
    return result
