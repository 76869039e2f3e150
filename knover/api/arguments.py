"""From the arguments of a Chatbot's methods to a dialogue and a request."""

import dataclasses
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from knover.common.errors import UserError, did_you_mean
from knover.config.decoding_options import DecodingOptions
from knover.config.options import SPECS, Options
from knover.data.dialogue import Dialogue, RowError
from knover.data.live import persona_items, request_dialogue
from knover.data.message import messages_of_texts
from knover.decoding.controls import stop_texts
from knover.decoding.draft import Request
from knover.decoding.overrides import OPENAI_NAMES, overrides

Turns = str | Sequence[str] | Sequence[Mapping[str, Any]]
"""One turn; alternating turns, the last of them the user's; or OpenAI's messages."""
MessageReader = Callable[[Sequence[Mapping[str, Any]]], Dialogue]

_DECODING = [name for name, spec in SPECS.items() if spec.owner is DecodingOptions and name != "mem_efficient"]
_ALL_NAMES = [*_DECODING, *OPENAI_NAMES, "n", "chat_template_kwargs"]


def dialogue_of(turns: Turns, persona: str, read_messages: MessageReader) -> Dialogue:
    given: list[object] = list(turns) if isinstance(turns, Sequence) and not isinstance(turns, str) else [turns]
    texts = [turn for turn in given if isinstance(turn, str)]
    messages = [turn for turn in given if isinstance(turn, Mapping)]
    if not given or len(given) not in (len(texts), len(messages)):
        raise UserError("turns must be a string, a list of strings, or a list of messages, and not empty.")
    if not isinstance(persona or "", str):
        raise UserError("persona must be one string. Join its items with [SEP].")
    try:
        dialogue = read_messages(messages) if messages else Dialogue(messages_of_texts(texts))
    except RowError as error:
        raise UserError(f"turns: {error}") from None
    return dataclasses.replace(
        dialogue, knowledge=(*(persona_items(persona or "") or ()), *(dialogue.knowledge or ())) or None
    )


def request_of(
    turns: Turns, persona: str, seed: int | None, stop: str | Sequence[str], given: Mapping[str, Any], options: Options
) -> Request:
    """`given` has the call's other keyword arguments, and `options` those of the loaded model."""
    if stop and not (isinstance(stop, Collection) and all(isinstance(text, str) for text in stop)):
        raise UserError("stop must be a string or a list of strings.")
    for name in given:
        if name not in _ALL_NAMES:
            raise UserError(f"{name} is not a decoding option.{did_you_mean(name, _ALL_NAMES)}")
    changes = {"num_samples" if name == "n" else name: value for name, value in given.items()}
    if seed is not None:
        changes["generate_seed"] = seed
    variables = _template_variables(changes.pop("chat_template_kwargs", None))
    dialogue = dialogue_of(turns, persona, request_dialogue)
    return Request(dialogue, _decoding(changes, options), stop_texts(stop), template_variables=variables)


def _decoding(changes: Mapping[str, Any], options: Options) -> DecodingOptions:
    stated, implied = overrides(changes, options.decoding)
    for name, value in (implied | stated).items():
        try:
            options = options.replace(**{name: SPECS[name].parse(value)})
        except ValueError as error:
            raise UserError(f"{name}: {error}") from None
    for name in stated:
        if reason := options.why_unused(name):
            raise UserError(f"{name} is {reason}. Change that too, or leave it out.")
    return options.decoding


def _template_variables(given: Any) -> str:
    if not given:
        return ""
    try:
        return json.dumps(dict(json.loads(given) if isinstance(given, str) else given))
    except (TypeError, ValueError):
        raise UserError("chat_template_kwargs must be a dict whose values JSON can hold.") from None
