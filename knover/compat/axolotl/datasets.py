"""The entries of Axolotl's `datasets` and `test_datasets`."""

from knover.common.paths import locate
from knover.compat.key_rules import in_code, not_applicable, refused
from knover.compat.translation import Translation
from knover.compat.yaml_file import Node

PREFIX = "datasets[]."
"""Of the keys of one entry, in either list."""
_TYPES = ("alpaca", "sharegpt", "chat_template")

KEY_RULES = {
    "path data_files": in_code("local files, or a folder of them"),
    "type": in_code("alpaca, sharegpt or chat_template. Each is fed through the model's chat template"),
    "ds_type": not_applicable("a file's format is told from its content"),
    "split": in_code("in a folder, the files with that word in their names. A slice is refused"),
    "message_field_training message_field_training_detail field_system drop_system_message "
    "chat_template_jinja": refused("it is not implemented; a turn's weight of 0 keeps it from being learnt"),
    "chat_template conversation": refused(
        "a model is always fed its own chat template", "tokenizer_default", "tokenizer_default_fallback_chatml"
    ),
    "field_messages": refused("only the usual field names are read", "messages", "conversations"),
    "message_field_role message_property_mappings.role": refused("only the usual field names are read", "role", "from"),
    "message_field_content message_property_mappings.content": refused(
        "only the usual field names are read", "content", "value"
    ),
    "roles.user": refused("only the usual role names are read", "user", "human"),
    "roles.assistant roles_to_train": refused("the assistant's turns are learnt; see reply_turns", "assistant", "gpt"),
    "roles.system": refused("only the usual role names are read", "system"),
    "train_on_eos": refused("the end of each learnt turn is learnt", "turn"),
    "shards": refused("all of a file is read", "1"),
}


def translate_datasets(file: Translation) -> None:
    if "datasets" in file.nodes:
        file.set("train_file", _read_list(file, "datasets", default_split="train"), "datasets")
    if "test_datasets" in file.nodes:
        # Every job reads this list, although its entries have the same keys as those of `datasets`.
        unused_prefixes, file.unused_prefixes = file.unused_prefixes, ()
        paths = _read_list(file, "test_datasets", default_split="test")
        file.unused_prefixes = unused_prefixes
        for target in ("valid_file", "eval_file"):
            file.set(target, paths, "test_datasets", is_implied=True)
    if not (file.is_set("valid_file") or file.get("val_set_size", 0.0)):
        file.default(do_eval=False)


def _read_list(file: Translation, name: str, default_split: str) -> str:
    """The entries' files, one on each line."""
    paths = []
    for entry in file.nodes[name].items:
        for key in [key for key in file.nodes if key.startswith(PREFIX)]:  # those of the entry before
            del file.nodes[key]
        file.read(PREFIX[:-1], entry)
        paths += _paths(file, name, entry, default_split)
    return "\n".join(paths)


def _paths(file: Translation, name: str, entry: Node, default_split: str) -> list[str]:
    if PREFIX + "path" not in file.nodes:
        file.problem(name, "a data set needs a path. Write - path: FILE.", entry)
        return []
    if file.get(PREFIX + "type", _TYPES[0]) not in _TYPES:
        file.problem(PREFIX + "type", f"refused, because only dialogues are read. Choose from {', '.join(_TYPES)}.")
    path, split = file.get(PREFIX + "path", ""), file.get(PREFIX + "split", default_split)
    if not split.isidentifier():
        file.problem(PREFIX + "split", "refused, because whole files are read. Name a split, without a slice.")
    folder = locate(path, file.folders)
    if names := file.get_list(PREFIX + "data_files"):
        return [str(folder / name) if (folder / name).is_file() else name for name in names]
    if not folder.exists():
        file.problem(PREFIX + "path", f"{path} is not here, and data sets are not downloaded. Name a local file.")
    return file.data_files(path, split)
