"""Records that list several good or bad replies to one context."""

from typing import Any

from knover.data.conversation import Conversation
from knover.data.dialogue import RowError, split_turns
from knover.data.message import ASSISTANT, trim
from knover.data.parsing.names import Names, Several, is_blank
from knover.data.parsing.shapes import PROMPT_FIELDS
from knover.data.parsing.values import decoded_if_list, shown


def take_reply_lists(found: dict[str, Any], conversation: Conversation, names: Names) -> None:
    """Move the lists from `found` into the conversation. Without a reply of its own, it gets the first good one.

    Beside a reply, references are never learnt, since some data sets mean an answer's sources by that word.
    """
    if "negative_responses" in found:
        conversation.bad_replies = _texts(found.pop("negative_responses"), "the negative responses")
    if "references" not in found:
        return
    has_reply = not is_blank(found.get("tgt")) or "chosen" in found or not _has_open_context(found, names)
    try:
        references = _texts(found["references"], "the references")
    except RowError:
        if has_reply:  # they are not replies, and are reported as unused
            return
        raise
    del found["references"]
    if references and not has_reply:
        found["tgt"], references = references[0], references[1:]
        conversation.learns_references = True
    conversation.references = references


def _has_open_context(found: dict[str, Any], names: Names) -> bool:
    """Whether the record's turns are all context: a prompt, or messages that do not end with the assistant's."""
    turns = decoded_if_list(found.get("messages"))
    if not (isinstance(turns, list) and turns):
        return bool(found.keys() & PROMPT_FIELDS)
    role_key = names.message.keys_of(turns[-1]).get("role") if isinstance(turns[-1], dict) else None
    return role_key is None or names.role(str(turns[-1][role_key])) != ASSISTANT


def _texts(value: Any, what: str) -> tuple[str, ...]:
    """A list of texts, or one text with [SEP] between them."""
    if isinstance(value, Several):
        return tuple(text for part in value for text in _texts(part, what))
    value = decoded_if_list(value)
    if isinstance(value, str):
        value = split_turns(value)
    if not isinstance(value, list) or not all(isinstance(text, str) for text in value):
        raise RowError(f"expected {what} to be a list of texts, found {shown(value)}.")
    return tuple(trim(text) for text in value if text.strip())
