"""What a value's keys say about it, before it is parsed."""

from collections.abc import Mapping
from typing import Any

from knover.data.parsing.messages import transcript_messages
from knover.data.parsing.names import Names, normal_form

PROMPT_FIELDS = frozenset({"src", "prompt", "input", "context"})
_LINK_FIELDS = frozenset({"conversation_id", "parent_id", "replies"})


def is_record(value: Any, names: Names, has_replies: bool = True) -> bool:
    """Whether a value is one dialogue or one row of a dialogue. A table's header is a record of empty texts."""
    if isinstance(value, list):
        return bool(value) and all(isinstance(item, str) or _is_message(item, names) for item in value)
    if not isinstance(value, Mapping):
        return False
    found = {ours: value[key] for ours, key in names.record.keys_of(value).items()}
    for name in ("messages", "content"):
        if isinstance(turns := found.get(name), list):
            key = normal_form(names.record.keys_of(value)[name])
            return _are_turns(turns, names, allows_pairs=key != "data")
    if isinstance(found.get("messages"), Mapping):  # a list for each of the messages' fields
        return _is_message(found["messages"], names)
    if found.keys() & {"messages", "chosen", "tgt", "src", "prompt", "input"} or {"context", "references"} <= {*found}:
        return True
    content = found.get("content")
    if not isinstance(content, str):
        return False
    return not has_replies or not content or bool(found.keys() & _LINK_FIELDS or transcript_messages(content))


def _is_message(item: Any, names: Names) -> bool:
    if not isinstance(item, Mapping):
        return False
    keys = names.message.keys_of(item)
    if keys.keys() & _LINK_FIELDS:  # a row that says which conversation it belongs to
        return False
    return "role" in keys or ("content" in keys and isinstance(item[keys["content"]], str))


def _are_turns(items: list[Any], names: Names, allows_pairs: bool) -> bool:
    """Whether a list holds the turns of one conversation, and not records. Its first item decides."""
    if not items or isinstance(items[0], str):
        return True
    first = items[0]
    if isinstance(first, list):
        return allows_pairs and all(
            isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str) for pair in items
        )
    if not isinstance(first, Mapping):
        return False
    keys = names.record.keys_of(first)
    if any(isinstance(first[keys[name]], list) for name in ("messages", "chosen") if name in keys):
        return False
    return allows_pairs or _is_message(first, names)


def suggest_field_names(record: Mapping[str, Any], names: Names, needs_reply: bool = True) -> str:
    """A sentence with the field_names that would fit a record, or "" if none would."""
    known = names.record.keys_of(record)
    has_prompt = bool(known.keys() & PROMPT_FIELDS)
    free = {
        str(key): value
        for key, value in record.items()
        if names.record.meaning(key) in (None, "content") and normal_form(key) not in names.task_columns
    }
    lists = [key for key, value in free.items() if isinstance(value, list) and len(value) > 1]
    texts = [key for key, value in free.items() if isinstance(value, str) and not value.strip().isdecimal()]
    wanted = []
    if not has_prompt:
        wanted.append("src")
    if needs_reply and "tgt" not in known:
        wanted.append("tgt")
    # Prose is more likely to be the dialogue than a one-word tag is.
    prose = [key for key in texts if " " in free[key].strip() or not free[key].isascii()]
    if len(prose) >= len(wanted):
        texts = prose
    if lists and not has_prompt and (len(prose) < len(wanted) or not isinstance(free[lists[0]][0], str)):
        pairs = [("messages", lists[0])]
    elif wanted and len(texts) >= len(wanted):
        pairs = list(zip(wanted, texts, strict=False))
    else:
        return ""
    pairs = [
        (ours, theirs) for ours, own in names.own_fields.items() if ours not in dict(pairs) for theirs in own
    ] + pairs
    mapping = ",".join(f"{ours}={theirs[:60]}" for ours, theirs in pairs)
    return f' Say which is which, for instance with field_names="{mapping}".'
