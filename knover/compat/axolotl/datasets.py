"""The entries of Axolotl's `datasets` and `test_datasets`."""

import re
from typing import NamedTuple

from knover.common.paths import locate
from knover.compat.axolotl.templates import read_template
from knover.compat.key_rules import in_code, not_applicable, refused
from knover.compat.translation import Translation
from knover.compat.yaml_file import Node
from knover.data.files import source_text
from knover.data.hub_data import hub_address

PREFIX = "datasets[]."
"""Starts the names of an entry's keys, in either list."""

_TYPES = ("alpaca", "sharegpt", "chat_template")
_PREFERENCE_TYPE = re.compile(
    r"(?P<template>chatml|llama3)\.(default|argilla|argilla_chat|icr|intel|prompt_pairs|ultra)"
    r"|chat_template\.(default|argilla_chat)|bradley_terry\.chat_template|user_defined\.default"
)
"""These differ in their field names, which are all among the usual ones. Some also fix the chat template."""
_ROLES = ("system", "user", "assistant", "tool")
_FIELD_KEYS = {
    "messages": ("field_messages",),
    "role": ("message_property_mappings.role", "message_field_role"),
    "content": ("message_property_mappings.content", "message_field_content"),
    "weight": ("message_field_training",),
    "reasoning": ("field_thinking",),
    "tools": ("field_tools",),
    "system": ("type.field_system", "field_system"),
    "prompt": ("type.field_instruction", "type.field_prompt", "field_prompt"),
    "input": ("type.field_input",),
    "tgt": ("type.field_output", "type.field_completion"),
    "chosen": ("type.field_chosen", "field_chosen"),
    "rejected": ("type.field_rejected", "field_rejected"),
    "label": ("type.field_label",),
}
"""Our names in field_names, and the keys that give a data set's own."""
_DEFAULT_FIELDS = {
    "messages": ("messages", "conversations"),
    "role": ("role", "from"),
    "content": ("content", "value"),
    "reasoning": ("reasoning_content",),
    "prompt": ("instruction", "prompt", "question"),
    "tgt": ("output", "completion"),
}
"""What an entry without those keys uses, where that is not our name."""
_FORMAT_KEYS = (
    "type.format",
    *(f"type.{part}_format" for part in ("no_input", "system", "prompt", "chosen", "rejected", "completion")),
)

KEY_RULES = {
    "path data_files": in_code("local files, a folder of them, or a data set on the hub"),
    "name revision": in_code("the subset and the revision of a data set on the hub"),
    "split": in_code("a split, with or without a slice. In a folder, the files with that word in their names"),
    "type": in_code("alpaca, sharegpt, chat_template, the types of pairs and thumbs, or a mapping of fields"),
    " ".join(key for keys in _FIELD_KEYS.values() for key in keys): in_code("`field_names`"),
    " ".join(f"roles.{role}" for role in _ROLES): in_code("`role_names`"),
    "type.system_prompt": in_code("`system_prompt`, if all entries agree"),
    " ".join(_FORMAT_KEYS): in_code("refused if it adds words to the fields; the chat template lays out the prompt"),
    "chat_template chat_template_jinja": in_code("`chat_template`, if all entries agree"),
    "conversation": refused(
        "FastChat's templates are not implemented",
        "tokenizer_default",
        "tokenizer_default_fallback_chatml",
        remedy="Name the format in chat_template instead.",
    ),
    "message_property_mappings.* roles.* field_human field_model input_format input_transform": refused(
        "that mapping is not implemented", remedy="Remove it, and name your fields in field_names or role_names."
    ),
    "roles_to_train": refused(
        "the assistant's turns are learnt",
        "assistant",
        "gpt",
        remedy="Set it to [assistant]. To learn the other turns too, add train_on_inputs: true.",
    ),
    "train_on_eos train_on_eot": refused("the end of each learnt turn is learnt", "turn"),
    "message_field_training_detail": refused(
        "a turn is learnt whole or not at all", remedy="Mark whole turns, with message_field_training."
    ),
    "drop_system_message": refused("system turns are always kept", remedy="Take them out of the data instead."),
    "split_thinking": refused(
        "a message's text is kept as it is", remedy="Move the reasoning into a field, and name it in field_thinking."
    ),
    "template_thinking_key": refused(
        "templates get the reasoning under its usual names", "reasoning_content", "thinking", "reasoning"
    ),
    "shards weight": refused(
        "rows are not sampled", "1", remedy="To use a part of the data, write a slice, as in split: train[:10%]."
    ),
    "ds_type": not_applicable("a file's format is told from its content"),
    "trust_remote_code": not_applicable("no downloaded code is ever run"),
    "shards_idx preprocess_shards field logprobs_field temperature step_separator "
    "train_on_last_step_only": not_applicable("it tunes a feature that is off"),
}


class _Entry(NamedTuple):
    sources: list[str]
    """Lines for a data option."""
    field_names: dict[str, str]
    role_names: list[tuple[str, str]]
    system_prompt: str
    chat_template: str


def translate_datasets(file: Translation) -> None:
    training = _read_list(file, "datasets", default_split="train")
    # Every job reads test_datasets, although its entries' keys have the same names as those of datasets.
    unused_prefixes, file.unused_prefixes = file.unused_prefixes, ()
    test = _read_list(file, "test_datasets", default_split="test")
    file.unused_prefixes = unused_prefixes

    if training:
        file.set("train_file", _sources(training), "datasets")
    if test:
        for target in ("valid_file", "eval_file"):
            file.set(target, _sources(test), "test_datasets", is_implied=True)
    template = read_template(file)
    if template:
        file.set("chat_template", template, "chat_template" if "chat_template" in file.nodes else "chat_template_jinja")
    if training or test:
        _set_shared_options(file, "datasets" if training else "test_datasets", training + test, template)
    if not (file.is_set("valid_file") or file.get("val_set_size", 0.0)):
        file.default(do_eval=False)


def _sources(entries: list[_Entry]) -> str:
    return "\n".join(source for entry in entries for source in entry.sources)


def _set_shared_options(file: Translation, name: str, entries: list[_Entry], default_template: str) -> None:
    """Axolotl maps each data set by itself. Our options hold for all the files of a job."""
    fields = []
    for ours in _FIELD_KEYS:
        if any(ours in entry.field_names for entry in entries):
            # A name in field_names replaces the usual ones, so those that the other entries use are listed too.
            for entry in entries:
                if ours in entry.field_names:
                    fields.append((ours, entry.field_names[ours]))
                else:
                    fields += [(ours, theirs) for theirs in _DEFAULT_FIELDS.get(ours, (ours,))]
    _set_names(file, name, "field_names", fields)
    _set_names(file, name, "role_names", [pair for entry in entries for pair in entry.role_names])

    prompts = {entry.system_prompt for entry in entries}
    if len(prompts) > 1:
        file.problem(name, "a job has one system prompt. Give all entries the same, or put it in each row of the data.")
    elif prompt := prompts.pop():
        file.set("system_prompt", prompt, name)

    templates = {entry.chat_template or default_template for entry in entries}
    if len(templates) > 1:
        file.problem(name, "a job has one chat template. Set chat_template once, outside the entries.")
    elif templates != {default_template}:
        file.set("chat_template", templates.pop(), name)


def _set_names(file: Translation, name: str, target: str, pairs: list[tuple[str, str]]) -> None:
    """`pairs` are of our name and the data's."""
    meanings: dict[str, str] = {}
    for ours, theirs in pairs:
        if "," in theirs:
            file.problem(name, f"{target} cannot hold the name {theirs!r}, which has a comma. Rename it in the data.")
        elif meanings.setdefault(theirs, ours) != ours:
            file.problem(
                name,
                f"{theirs} is mapped to both {meanings[theirs]} and {ours}, and one mapping holds for all the data. "
                "Rename it in one data set.",
            )
    if meanings:
        file.set(target, ",".join(f"{ours}={theirs}" for theirs, ours in meanings.items()), name, is_implied=True)


def _read_list(file: Translation, name: str, default_split: str) -> list[_Entry]:
    if name not in file.nodes:
        return []
    return [_read_entry(file, name, node, default_split) for node in file.nodes[name].items]


def _read_entry(file: Translation, name: str, node: Node, default_split: str) -> _Entry:
    for key in [key for key in file.nodes if key.startswith(PREFIX)]:  # those of the entry before
        del file.nodes[key]
    file.read(PREFIX[:-1], node)
    _check_type(file)

    sources = []
    if PREFIX + "path" in file.nodes:
        for split in file.get(PREFIX + "split", default_split).split("+"):
            sources += _split_sources(file, split.strip())
    else:
        file.problem(name, "a data set needs a path. Write - path: FILE.", node)

    field_names = {}
    for ours, keys in _FIELD_KEYS.items():
        if given := file.first(*(PREFIX + key for key in keys)):
            field_names[ours] = file.get(given, "")
    role_names = [(role, theirs) for role in _ROLES for theirs in file.get_list(f"{PREFIX}roles.{role}")]
    system_prompt = file.get(PREFIX + "type.system_prompt", "")
    template = read_template(file, PREFIX)
    if preference_type := _PREFERENCE_TYPE.fullmatch(file.get(PREFIX + "type", "")):
        template = preference_type["template"] or template
    return _Entry(sources, field_names, role_names, system_prompt, template)


def _check_type(file: Translation) -> None:
    # After a colon comes the style of Axolotl's own prompt, as in alpaca:chat, which the chat template replaces.
    kind = file.get(PREFIX + "type", _TYPES[0]).partition(":")[0]
    if kind not in _TYPES and not _PREFERENCE_TYPE.fullmatch(kind):
        file.problem(
            PREFIX + "type",
            f"refused, because only dialogues are learnt. If the data has prompts and replies, choose from "
            f"{', '.join(_TYPES)}, or map its fields. Otherwise train this file in Axolotl.",
        )
    for key in _FORMAT_KEYS:
        if re.sub(
            r"\{(instruction|input|system|prompt|chosen|rejected|completion)\}", "", file.get(PREFIX + key, "")
        ).strip():
            file.problem(
                PREFIX + key,
                "refused, because the chat template lays out the prompt. "
                "Remove it, and put its words in chat_template_jinja or in default_system_message.",
            )


def _split_sources(file: Translation, split: str) -> list[str]:
    """The lines for one split of the current entry. `split` may end in a slice, as in train[:10%]."""
    parts = re.fullmatch(r"([\w.-]+)(\[[^\[\]]*\])?", split)
    if not parts:
        file.problem(PREFIX + "split", "expected a name, with or without a slice, as in train or train[:10%].")
        return []
    split_name, row_slice = parts[1], parts[2] or ""
    path, data_files = file.get(PREFIX + "path", ""), file.get_list(PREFIX + "data_files")
    folder = locate(path, file.folders)
    has_local_files = bool(data_files) and all(locate(name, file.folders).exists() for name in data_files)

    if not (folder.exists() or has_local_files) and hub_address(path):
        revision = file.get(PREFIX + "revision", "")
        if not data_files:
            return [source_text(path, file.get(PREFIX + "name", ""), split, revision, is_hub=True)]
        sources = [source_text(path, name, revision=revision, is_hub=True) for name in data_files]
    else:
        for key in ("name", "revision"):
            file.skip(PREFIX + key, "the data is local")
        if data_files:
            sources = [str(folder / name) if (folder / name).is_file() else name for name in data_files]
        elif folder.exists():
            sources = file.data_files(path, split_name)
        else:
            file.problem(PREFIX + "path", f"{path} does not exist. Name a local file, or owner/name on the hub.")
            return []
    if row_slice and len(sources) > 1:
        file.problem(PREFIX + "split", "a slice cannot span several files. Give each file an entry, with its slice.")
    return [source + row_slice for source in sources]
