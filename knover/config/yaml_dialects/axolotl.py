"""Axolotl's files: how to tell one, and the keys that take a rule."""

from knover.common.paths import locate
from knover.config.yaml_dialects.document import Node
from knover.config.yaml_dialects.fates import one_of
from knover.config.yaml_dialects.translation import Translation

_SIGNS = {"base_model", "datasets", "micro_batch_size", "sequence_len", "adapter"}
TRAINING_KEYS = (
    "datasets",
    "optimizer",
    "lr_scheduler",
    "deepspeed",
    "fsdp",
    "eval_steps",
    "save_steps",
    "hub_model_id",
)
_TYPES = ("alpaca", "sharegpt", "chat_template")


def is_it(root: Node) -> bool:
    return not _SIGNS.isdisjoint(root.children)


def apply_rules(file: Translation) -> None:
    _weights(file)
    _adapter(file)
    _data(file)
    _intervals(file)
    if "sequence_len" in file.nodes:
        file.set_length("sequence_len")
    if "cosine_min_lr_ratio" in file.nodes:
        least = file.get("cosine_min_lr_ratio", 0.0) * file.get(file.first("lr", "learning_rate"), 0.0)
        file.set("min_learning_rate", least, "cosine_min_lr_ratio")
    if file.get("use_tensorboard", False):
        file.set("tensorboard_dir", f"{file.get('output_dir', 'output')}/runs", "use_tensorboard")
    if file.get("max_steps", 0) > 0:
        file.set("num_epochs", 0, "max_steps")
        file.skip("num_epochs", "max_steps wins")
    file.default(in_tokens=False, batch_size=1, num_epochs=1, random_seed=42, max_grad_norm=1.0, use_amp=False)
    file.default(lr_scheduler="cosine", max_decay_steps="auto")


def _weights(file: Translation) -> None:
    for part in ("tokenizer_config", "base_model_config"):
        if file.get(part, "") not in ("", file.get("base_model", "")):
            file.problem(part, "refused, because the model brings its own. Remove it; see vocab_path and config_path.")
    name = file.first("resume_from_checkpoint", "lora_model_dir", "base_model")
    if name == "base_model" and "revision_of_model" in file.nodes:
        file.set("init_params", f"{file.get(name, '')}@{file.get('revision_of_model', '')}", name)
    elif name:
        file.copy("init_checkpoint" if name == "resume_from_checkpoint" else "init_params", name)


def _adapter(file: Translation) -> None:
    adapter = file.get("adapter", "").lower()
    if adapter not in ("", "lora"):
        file.problem("adapter", "refused, because only plain LoRA on float32 weights is implemented. Set it to lora.")
    elif adapter and "lora_r" not in file.nodes:
        file.problem("adapter", "lora needs lora_r. Add it.")
    elif adapter:
        file.copy("lora_rank", "lora_r")
    else:
        file.skip("lora_r", "there is no adapter")
    if file.get("lora_target_linear", False):
        file.set("lora_target_modules", "all", "lora_target_linear")


def _data(file: Translation) -> None:
    for name, targets in (("datasets", ["train_file"]), ("test_datasets", ["valid_file", "eval_file"])):
        if name in file.nodes:
            idle_keys = file.idle_keys
            file.idle_keys = idle_keys if name == "datasets" else ()  # both lists have the same keys below them
            paths = [path for item in file.nodes[name].items for path in _files(file, name, item)]
            file.idle_keys = idle_keys
            for target in targets:
                file.set(target, "\n".join(paths), name, is_implied=name == "test_datasets")
    if not ({"test_datasets", "valid_file"} & set(file.nodes) or file.get("val_set_size", 0.0)):
        file.default(do_eval=False)


def _files(file: Translation, name: str, dataset: Node) -> list[str]:
    keys = {key: f"datasets[].{key}" for key in ("path", "data_files", "type", "split")}
    for key in keys.values():
        file.nodes.pop(key, None)
    file.read("datasets[]", dataset)
    if keys["path"] not in file.nodes:
        file.problem(name, "a data set needs a path. Write - path: FILE.", dataset)
        return []
    if file.get(keys["type"], _TYPES[0]) not in _TYPES:
        file.problem(keys["type"], f"refused, because only dialogues are read. Choose from {', '.join(_TYPES)}.")
    path, split = file.get(keys["path"], ""), file.get(keys["split"], "train" if name == "datasets" else "test")
    if not split.isidentifier():
        file.problem(keys["split"], "refused, because whole files are read. Name a split, without a slice.")
    if keys["data_files"] in file.nodes:
        folder = locate(path, file.folders)
        with file.reading(keys["data_files"]):
            names = [item.text for item in file.nodes[keys["data_files"]].items]
            return [str(folder / name) if (folder / name).is_file() else name for name in names]
    if not locate(path, file.folders).exists():
        file.problem(keys["path"], f"{path} is not here, and data sets are not downloaded. Name a local file.")
    return file.files(path, split)


def _intervals(file: Translation) -> None:
    for name in filter(None, (file.first("eval_strategy", "evaluation_strategy"), file.first("save_strategy"))):
        with file.reading(name):
            strategy = one_of({word: word for word in ("epoch", "steps", "no")})(file.nodes[name])
            if name == "save_strategy" and strategy != "steps":
                file.set("saves_per_epoch", int(strategy == "epoch"), name)
                file.set("save_steps", 0, name, is_implied=True)
                file.skip("save_steps", "save_strategy wins")
            elif strategy == "epoch":
                file.set("evals_per_epoch", 1, name)
            elif strategy == "no":
                file.set("do_eval", False, name)
