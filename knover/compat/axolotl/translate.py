"""Axolotl's keys that depend on each other, and its defaults."""

import json
import re

from knover.compat.axolotl.datasets import translate_datasets
from knover.compat.axolotl.keys import QUANTISED, SMALL_ADAMW
from knover.compat.axolotl.sharding import translate_sharding
from knover.compat.key_rules import one_of
from knover.compat.translation import Translation
from knover.compat.yaml_file import Node
from knover.config.schema import FALSE_WORDS

_TYPICAL_KEYS = {"base_model", "datasets", "micro_batch_size", "sequence_len", "adapter"}
_HARMLESS_PLUGINS = ("liger", "cut_cross_entropy", "kernels", "swanlab", "lm_eval")
"""Packages in axolotl.integrations that add speed or logging, and leave the trained weights alone."""
_LAYER_MATRICES = (
    *(f"self_attn.{name}_proj" for name in ("q", "k", "v", "o")),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
)
_LAYER_LISTS = ("model.layers", "model.language_model.layers", "language_model.model.layers", "model.text_model.layers")
"""Where transformers keeps the text layers: in a text model, and in the models that add vision to one."""
_MANY_LAYERS = 128
_PREFERENCE_TASKS = {"dpo": "DPO", "ipo": "DPO", "kto": "KTO"}
_INTERVALS = {"eval_steps": "validation_steps", "save_steps": "save_steps", "logging_steps": "log_steps"}


def matches(root: Node) -> bool:
    return not _TYPICAL_KEYS.isdisjoint(root.children)


def translate(file: Translation) -> None:
    _plugins(file)
    _task(file)
    _weights(file)
    _tokens(file)
    _adapter(file)
    _lora_targets(file)
    translate_datasets(file)
    _batches(file)
    _precision(file)
    _optimizer(file)
    _warmup(file)
    _recompute(file)
    translate_sharding(file)
    _intervals(file)
    _strategies(file)
    if file.get("use_tensorboard", False):
        file.set("tensorboard_dir", f"{file.get('output_dir', 'output')}/runs", "use_tensorboard")
    if file.get("max_steps", 0) > 0:
        file.set("num_epochs", 0, "max_steps")
        file.skip("num_epochs", "max_steps wins")
    file.default(num_epochs=1, random_seed=42, keep_checkpoint_max=4)


def _plugins(file: Translation) -> None:
    harmless = tuple(f"axolotl.integrations.{package}." for package in _HARMLESS_PLUGINS)
    for plugin in file.get_list("plugins"):
        if not plugin.startswith(harmless):
            file.problem(
                "plugins",
                f"refused, because {plugin} may change what is trained, and is not implemented. Train this file in "
                "Axolotl. A plugin of knover's own is named after the file, as plugins=NAME.",
            )
    file.skip("plugins", "they only add speed or logging")


def _task(file: Translation) -> None:
    if not file.is_training:  # a checkpoint replies without the task that trained it
        for name in ("rl", "reward_model"):
            file.skip(name, "only training reads it")
        return
    method = file.get("rl", "").lower()
    if method in _PREFERENCE_TASKS:
        file.set("task", _PREFERENCE_TASKS[method], "rl")
        if method == "ipo":
            file.set("dpo_loss_type", "ipo", "rl")
    elif method not in ("", "false"):
        file.problem("rl", f"refused, because knover does dpo, ipo and kto, not {method}. Train this file in Axolotl.")
    elif file.get("reward_model", False):
        file.set("task", "RewardModeling", "reward_model")
    file.copy("preference_beta", "trl.beta", "rl_beta", "dpo_beta")


def _weights(file: Translation) -> None:
    for part in ("tokenizer_config", "base_model_config"):
        if file.get(part, "") not in ("", file.get("base_model", "")):
            file.problem(part, "refused, because the model brings its own. Remove it; see vocab_path and config_path.")
    if "model_quantization_config" in file.nodes and not file.get("model_quantization_config_kwargs.dequantize", False):
        file.problem("model_quantization_config", f"refused, because {QUANTISED.explanation}. {QUANTISED.remedy}")
    name = file.first("resume_from_checkpoint", "lora_model_dir", "base_model")
    revision = file.first("revision_of_model", "model_revision")
    if name == "resume_from_checkpoint":
        file.copy("init_checkpoint", name)
    elif name == "base_model" and revision:
        file.set("init_params", f"{file.get(name, '')}@{file.get(revision, '')}", name)
    elif name:
        file.copy("init_params", name)


def _tokens(file: Translation) -> None:
    """As JSON lists, because a token may hold a space."""
    added = []
    for name in ("tokens", "special_tokens.additional_special_tokens"):
        if name in file.nodes:
            added += file.get_list(name)
            file.set("added_tokens", json.dumps(added, ensure_ascii=False), name)
    if "eot_tokens" in file.nodes:
        file.set("eot_tokens", json.dumps(file.get_list("eot_tokens"), ensure_ascii=False), "eot_tokens")


def _adapter(file: Translation) -> None:
    adapter = file.get("adapter", "").lower()
    if not adapter:
        file.skip("lora_r", "there is no adapter")
        return
    if adapter not in ("lora", "qlora"):
        file.problem("adapter", "refused, because that kind of adapter is not implemented. Choose lora or qlora.")
    elif "lora_r" not in file.nodes:
        file.problem("adapter", f"{adapter} needs lora_r. Add it.")
    file.copy("lora_rank", "lora_r")
    if adapter == "qlora":
        if file.get("load_in_8bit", False) or not file.get("load_in_4bit", True):
            file.problem("adapter", "qlora has a 4-bit base. Set load_in_4bit alone to true, or set adapter to lora.")
        file.set("load_in_4bit", True, "adapter")


def _lora_targets(file: Translation) -> None:
    name = "lora_target_modules"
    targets = file.get_list(name)
    # As in peft, a list holds the ends of module names, and a lone string is a regular expression.
    if targets and isinstance(file.nodes[name].value, str) and re.search(r"[\\|*+]", targets[0]):
        pattern, targets = targets[0], []
        with file.reading(name):
            targets = _matching_matrices(pattern)
    targets = [re.sub(r"^(self_attn|mlp)\.(?=\w+$)", "", target) for target in targets]
    if targets:
        file.set(name, ",".join(targets), name)
    if file.get("lora_target_linear", False):
        file.set(name, ",".join(["all", *targets]), "lora_target_linear")


def _matching_matrices(pattern: str) -> list[str]:
    """The matrices that a regular expression picks in each layer, by transformers' names for them."""
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a regular expression ({error}). List the modules, as in [q_proj, v_proj].") from None
    by_layer = []
    for layer in range(_MANY_LAYERS):
        paths = []
        for path in _LAYER_MATRICES:
            if any(regex.fullmatch(f"{layers}.{layer}.{path}") for layers in _LAYER_LISTS):
                paths.append(path)
        by_layer.append(paths)
    if any(paths != by_layer[0] for paths in by_layer):
        raise ValueError("refused, because all layers get the same adapters. List the modules, as in [q_proj, v_proj].")
    if not by_layer[0] or regex.fullmatch("lm_head") or regex.fullmatch("model.embed_tokens"):
        raise ValueError(
            "the expression must match matrices of a text model's layers, such as model.layers.0.self_attn.q_proj, "
            "and nothing else. List the modules, as in [q_proj, v_proj]."
        )
    return by_layer[0]


def _batches(file: Translation) -> None:
    if "sequence_len" in file.nodes:
        file.set_length("sequence_len")
    if file.get("curriculum_sampling", False):
        file.set("sort_pool_size", 0, "curriculum_sampling")
    if "gradient_accumulation_steps" in file.nodes:
        file.skip("batch_size", "gradient_accumulation_steps wins")
    elif "batch_size" in file.nodes:
        steps, rest = divmod(file.get("batch_size", 1), max(file.get("micro_batch_size", 1), 1))
        if rest or not steps:
            file.problem("batch_size", "it counts the rows of a whole step. Make it a multiple of micro_batch_size.")
        file.set("gradient_accumulation_steps", steps, "batch_size")
    file.default(in_tokens=False, batch_size=1, group_by_length=False)


def _precision(file: Translation) -> None:
    if file.get("float32", False):
        file.set("bf16", False, "float32")
        file.set("fp16", False, "float32")
    if not file.is_set("use_amp"):
        file.default(bf16="auto", use_amp=False)


def _optimizer(file: Translation) -> None:
    optimizer = file.get("optimizer", "").lower()
    if file.is_training and optimizer in SMALL_ADAMW:
        file.note(
            f"optimizer: {optimizer} runs as plain AdamW, whose state takes 8 bytes of device memory for each "
            "trained parameter. dry_run=true estimates the job's memory."
        )
    if "cosine_min_lr_ratio" in file.nodes:
        peak = file.get(file.first("lr", "learning_rate"), 0.0)
        file.set("min_learning_rate", file.get("cosine_min_lr_ratio", 0.0) * peak, "cosine_min_lr_ratio")
    file.default(max_grad_norm=1.0, lr_scheduler="cosine", max_decay_steps="auto")


def _warmup(file: Translation) -> None:
    if file.get("lr_scheduler", "").lower() == "constant":
        for key in ("warmup_steps", "warmup_ratio"):
            file.skip(key, "Axolotl's constant schedule has no warm-up, unlike constant_with_warmup")
        return
    name = file.first("warmup_steps", "warmup_ratio")
    if name:
        is_share = name == "warmup_ratio" or 0 < file.get(name, 0.0) < 1
        file.copy("warmup_ratio" if is_share else "warmup_steps", name)
    elif not file.is_set("warmup_steps", "warmup_ratio"):
        file.default(warmup_ratio=0.03, max_warmup_steps=100)


def _recompute(file: Translation) -> None:
    name = "gradient_checkpointing"
    if file.get(name, "").lower().startswith("offload"):
        file.set("use_recompute", True, name)
        file.set("activation_offloading", True, name)
    else:
        file.copy("use_recompute", name)
    # Besides true, Axolotl takes words for how it offloads, such as legacy and disk.
    if file.get("activation_offloading", "false").lower() not in FALSE_WORDS:
        file.set("activation_offloading", True, "activation_offloading")
    for name in ("fsdp_config.activation_checkpointing", "fsdp_config.fsdp_activation_checkpointing"):
        if file.get(name, False):
            file.set("use_recompute", True, name)


def _intervals(file: Translation) -> None:
    for name, target in _INTERVALS.items():
        if 0 < file.get(name, 0.0) < 1:
            file.copy(f"{target}_ratio", name)
        else:
            file.copy(target, name)
    if not file.is_set("log_steps_ratio"):
        file.default(log_steps=10)


def _strategies(file: Translation) -> None:
    """When to validate and to save, where no interval says so."""
    if name := file.first("eval_strategy", "evaluation_strategy"):
        strategy = _choice(file, name, "epoch", "steps", "no")
        if strategy == "epoch":
            file.set("evals_per_epoch", 1, name)
        elif strategy == "no":
            file.set("do_eval", False, name)
    strategy = _choice(file, "save_strategy", "epoch", "steps", "best", "no")
    if strategy in ("epoch", "best", "no"):
        file.set("saves_per_epoch", int(strategy == "epoch"), "save_strategy")
        file.set("save_steps", 0, "save_strategy", is_implied=True)
        file.set("save_steps_ratio", 0, "save_strategy", is_implied=True)
        file.skip("save_steps", "save_strategy wins")
    elif not file.is_set("save_steps", "save_steps_ratio", "saves_per_epoch", "save_checkpoint_seconds"):
        if strategy == "steps":
            file.default(save_steps=500)
        else:
            file.default(saves_per_epoch=1)


def _choice(file: Translation, name: str, *choices: str) -> str | None:
    if name in file.nodes:
        with file.reading(name):
            return one_of({choice: choice for choice in choices})(file.nodes[name])
    return None
