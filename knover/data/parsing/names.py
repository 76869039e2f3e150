"""The names that published data uses for each field and role, and the options that add a user's own."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from knover.common.errors import UserError, did_you_mean, excerpt, nearest
from knover.data.message import ASSISTANT, SYSTEM, TOOL, USER
from knover.data.remarks import Remarks

# Our name for a field, and its other spellings. Where a record has several, the first one is read.
_SHARED_FIELDS = {
    "role": "from speaker author sender agent participant speaker_id speaker_idx",
    "content": "value text message utterance parts body sentence",
    "reasoning": "reasoning_content thinking thought thoughts think chain_of_thought complex_cot cot",
    "knowledge": "persona personas personality documents passages facts evidence checked_sentence attrs",
    "label": "kto_tag thumbs thumbs_up thumb desirable is_desirable good is_good liked feedback review_result "
    "correct is_correct helpful is_helpful approved vote is_chosen is_preferred",
    "weight": "loss_weight loss train training trainable learn loss_mask train_on compute_loss calculate_loss "
    "should_train is_trainable train_on_turn with_loss has_loss use_loss sample_weight",
    "masked": "ignore skip deleted bad is_bad thumbs_down do_not_train no_loss ignore_loss exclude "
    "mask is_masked mask_loss ignored excluded is_rejected disliked",
    "media": "images image image_url image_urls image_path videos video audios audio attachments",
    "rejected": "rejected_messages rejected_response response_rejected rejected_conversations dispreferred "
    "non_preferred_output rejected_answer rejected_output rejected_completion",
    "id": "message_id uid uuid idx index",
    "parent_id": "parent parent_message_id reply_to in_reply_to",
    "conversation_id": "dialogue_id dialog_id conv_id session_id chat_id thread_id episode_id message_tree_id",
    "turn": "turn_id turn_index turn_idx turn_number utterance_idx utterance_id",
    "rank": "",
    "sources": "",
    "replies": "children",
    "tool_calls": "function_call function_calls tool_call",
    "tool_call_id": "call_id tool_use_id",
}
RECORD_FIELDS = {
    "messages": "conversations conversation dialog dialogue turns utterances chat log data",
    "src": "",
    "prompt": "instruction question query problem human user user_message user_input inputs",
    "input": "",
    "context": "",
    "tgt": "completion response output solution answer reply target targets outputs assistant bot gpt "
    "assistant_message assistant_response bot_response model_response",
    "history": "chat_history",
    "system": "system_prompt system_message system_instruction",
    "tools": "functions",
    "chosen": "chosen_messages chosen_response response_chosen chosen_conversations preferred accepted "
    "preferred_output chosen_answer chosen_output chosen_completion",
    "references": "reference_responses positive_responses good_responses",
    "negative_responses": "bad_responses adversarial_negative_responses random_negative_responses",
} | _SHARED_FIELDS
MESSAGE_FIELDS = _SHARED_FIELDS | {"name": "tool_name", "label": _SHARED_FIELDS["label"] + " chosen preferred"}

TOOL_CALL = "tool_call"
"""Not a role of ours: a message from the assistant whose content is a call, as in ShareGPT."""
_ROLES = {
    SYSTEM: "developer",
    USER: "human prompter customer client usr seeker",
    ASSISTANT: "gpt chatgpt bot chatbot model ai bard bing agent supporter",
    TOOL: "function observation ipython tool_response tool_result function_response",
    TOOL_CALL: "function_call",
}

# Bookkeeping, which nobody expects a model to learn.
_QUIET_FIELDS = frozenset({"id", "parent_id", "conversation_id", "turn", "name", "tool_call_id", "sources"})
# Any one of several marks can exclude a reply, and each kind of bad reply may have its own list.
_CUMULATIVE_FIELDS = frozenset({"weight", "label", "masked", "negative_responses"})
_TELLING_WORDS = re.compile("weight|loss|mask|label|thumb|reject|chosen|knowledge|system|tool|image|reason|persona")
_REMEMBERED_KEYS = 1024


def normal_form(name: object) -> str:
    """Names match in any letter case, and with a space, a hyphen or nothing in place of an underscore."""
    return re.sub(r"[\s_-]", "", str(name).strip('" ').lower())


def is_blank(value: object) -> bool:
    """Whether a value stands for nothing: null, NaN, or an empty text, list or object."""
    return value is None or value != value or (not value and isinstance(value, (str, list, dict)))


class Fields:
    """Finds our fields among the keys of a record or of a message."""

    def __init__(self, table: Mapping[str, str], own: Mapping[str, list[str]], reserved: Iterable[str] = ()) -> None:
        """`own` has the user's spellings, which replace the usual ones. `reserved` keys are a task's."""
        spellings = [(theirs, ours) for ours in table for theirs in own.get(ours, ()) if theirs]
        for ours, others in table.items():
            if ours not in own:
                spellings += [(theirs, ours) for theirs in (ours, *others.split())]
        self._reserved = set(map(normal_form, reserved))
        self._meanings: dict[str, tuple[int, str]] = {}
        for priority, (theirs, ours) in enumerate(spellings):
            self._meanings.setdefault(normal_form(theirs), (priority, ours))
        self._switched_off = {
            normal_form(theirs) for ours in table if own.get(ours) == [""] for theirs in (ours, *table[ours].split())
        }
        self._names = [theirs for theirs, ours in spellings if ours not in _QUIET_FIELDS]
        self.spellings = spellings
        """Each name that data may use, with ours for it."""
        self.match = lru_cache(_REMEMBERED_KEYS)(self._match)
        self.resembled = lru_cache(_REMEMBERED_KEYS)(self._resembled)

    def meaning(self, key: str) -> str | None:
        return self._meanings.get(normal_form(key), (0, None))[1]

    def is_switched_off(self, key: str) -> bool:
        """Whether field_names says that this key is not to be read."""
        return normal_form(key) in self._switched_off

    def keys_of(self, keys: Iterable[str]) -> dict[str, str]:
        """For each of our fields among `keys`, the key that is read."""
        return {ours: key for key, ours in reversed(self.match(tuple(keys))[0])}

    def _match(self, keys: tuple[str, ...]) -> tuple[list[tuple[str, str]], list[str]]:
        """Each known key with our name for it, the preferred spellings first; and the unknown keys."""
        known, unknown = [], []
        for key in keys:
            name = normal_form(key)
            if name in self._reserved:
                continue
            if name in self._meanings:
                known.append((*self._meanings[name], key))
            elif name and name not in self._switched_off and not name.startswith("unnamed:"):  # pandas' index
                unknown.append(key)
        return [(key, ours) for _, ours, key in sorted(known)], unknown

    def _resembled(self, key: str) -> str | None:
        word = _TELLING_WORDS.search(key.lower())
        return nearest(key, self._names, cutoff=0.8) or (nearest(word.group(), self._names) if word else None)

    def read(self, record: Mapping[str, Any], remarks: Remarks) -> dict[str, Any]:
        """The record's values under our names, without those that are null. Other keys are counted as unused."""
        known, unknown = self.match(tuple(record))
        found: dict[str, Any] = {}
        for key, ours in known:
            value = record[key]
            if value is None or value != value:
                continue
            if ours not in found or is_blank(found[ours]):
                found[ours] = value
            elif ours in _CUMULATIVE_FIELDS:
                found[ours] = Several((found[ours], value))
            elif ours == "prompt" and isinstance(value, str) and isinstance(found[ours], str):
                if value not in found[ours]:  # an instruction and a question: the reply rests on both
                    found[ours] += f"\n\n{value}"
            elif not is_blank(value) and value != found[ours] and ours not in _QUIET_FIELDS:
                remarks.unused_key(key)
        for key in unknown:
            if not is_blank(record[key]):
                remarks.unused_key(str(key), self.resembled(str(key)))
        return found

    def count_unused(self, record: Mapping[str, Any], left_over: Mapping[str, Any], remarks: Remarks) -> None:
        """Count the known fields that this kind of record has no use for."""
        for key, ours in self.match(tuple(record))[0] if left_over else ():
            is_left_over = ours in left_over and record[key] is left_over[ours]
            if is_left_over and ours not in _QUIET_FIELDS and not is_blank(record[key]):
                remarks.unused_key(key)


class Several(tuple[Any, ...]):
    """The values of two spellings of one field, where both count."""


class Names:
    """The usual names, with the options field_names and role_names applied. Raises UserError for a wrong option."""

    def __init__(self, field_names: str = "", role_names: str = "", task_columns: tuple[str, ...] = ()) -> None:
        known = [*RECORD_FIELDS, *MESSAGE_FIELDS, *task_columns]
        self.own_fields = own = _parse_option("field_names", field_names, known, example="src=question,tgt=answer")
        self.task_columns = {
            normal_form(theirs): ours for ours in task_columns for theirs in own.get(ours, [ours]) if theirs
        }
        """Our name for each of the task's columns, by the normal form of the file's."""
        record_fields = {ours: others for ours, others in RECORD_FIELDS.items() if ours not in task_columns}
        self.record = Fields(record_fields, own, reserved=self.task_columns)
        self.message = Fields(MESSAGE_FIELDS, own, reserved=self.task_columns)
        self._roles = {normal_form(name): role for role, others in _ROLES.items() for name in (role, *others.split())}
        for role, names in _parse_option("role_names", role_names, _ROLES, example="user=guest,assistant=host").items():
            self._roles.update(dict.fromkeys(map(normal_form, names), role))
        self.role = lru_cache(_REMEMBERED_KEYS)(self._role)

    def _role(self, speaker: str) -> str | None:
        return self._roles.get(normal_form(speaker))


@lru_cache
def names_for(field_names: str = "", role_names: str = "", task_columns: tuple[str, ...] = ()) -> Names:
    return Names(field_names, role_names, task_columns)


def _parse_option(option: str, value: str, known: Iterable[str], example: str) -> dict[str, list[str]]:
    """`a=x,a=y,b=` is {"a": ["x", "y"], "b": [""]}."""
    by_normal_form = {normal_form(name): name for name in known}
    parsed: dict[str, list[str]] = {}
    for item in filter(str.strip, value.split(",")):
        ours, equals, theirs = map(str.strip, item.partition("="))
        if not equals:
            raise UserError(f"{option}: expected pairs of our name and yours, as in {example}, found {excerpt(item)}.")
        if normal_form(ours) not in by_normal_form:
            hint = did_you_mean(ours, by_normal_form.values())
            if normal_form(theirs) in by_normal_form:
                hint = f" Ours comes first: write {theirs}={ours}."
            raise UserError(
                f"{option}: {excerpt(ours)} is not one of our names ({', '.join(by_normal_form.values())}).{hint}"
            )
        parsed.setdefault(by_normal_form[normal_form(ours)], []).append(theirs)
    return parsed
