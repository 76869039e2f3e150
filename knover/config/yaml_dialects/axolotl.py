"""Axolotl's keys: those of an ordinary fine-tuning file."""

from knover.common.paths import locate
from knover.config.yaml_dialects.document import Node
from knover.config.yaml_dialects.fates import (
    SPEED,
    by_rule,
    joined,
    not_applicable,
    one_of,
    option,
    refused,
    same_names,
    table,
)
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
_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit", "adamw")
_SCHEDULES = {name: name for name in ("cosine", "linear", "constant")}
_SCHEDULES |= {"constant_with_warmup": "constant", "inverse_sqrt": "noam"}
_TYPES = ("alpaca", "sharegpt", "chat_template")
_OWN_TEMPLATE = refused(
    "a model is always fed its own chat template", "tokenizer_default", "tokenizer_default_fallback_chatml"
)
_SAME_NAME = """train_on_inputs group_by_length bf16 fp16 tf32 val_set_size sample_packing lora_alpha lora_dropout
    gradient_accumulation_steps num_epochs learning_rate warmup_steps warmup_ratio weight_decay adam_epsilon
    max_grad_norm evals_per_epoch saves_per_epoch early_stopping_patience"""


def _steps(node: Node) -> str:
    if node.text.startswith(("0.", ".")):
        raise ValueError("a share of the run is not implemented. Give steps, or evals_per_epoch or saves_per_epoch.")
    return node.text


_DATASET = {
    "path data_files": by_rule("local files, or a folder of them"),
    "type": by_rule("alpaca, sharegpt or chat_template. Each is fed through the model's chat template"),
    "ds_type": not_applicable("a file's format is told from its content"),
    "split": by_rule("in a folder, the files with that word in their names. A slice is refused"),
    "message_field_training message_field_training_detail field_system drop_system_message "
    "chat_template_jinja": refused("it is not implemented; a turn's weight of 0 keeps it from being learnt"),
    "chat_template conversation": _OWN_TEMPLATE,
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
FATES = table(
    same_names(_SAME_NAME),
    {
        "base_model revision_of_model": by_rule("`init_params`"),
        "lora_model_dir": by_rule("`init_params`: a LoRA checkpoint of ours"),
        "resume_from_checkpoint": by_rule("`init_checkpoint`"),
        "auto_resume_from_checkpoints": option("resume_training"),
        "model_type tokenizer_type is_llama_derived_model is_mistral_derived_model": not_applicable(
            "the model's files say so"
        ),
        "trust_remote_code": not_applicable("no downloaded code is ever run"),
        "tokenizer_config base_model_config": by_rule("refused unless it is `base_model`, which brings its own"),
        "load_in_8bit load_in_4bit gptq": refused("training on quantized weights is not implemented"),
        "datasets": by_rule("`train_file`"),
        "test_datasets": by_rule("`valid_file`, and `eval_file`"),
        "pretraining_dataset": refused("only dialogues are learnt"),
        "rl": refused("preference training is not implemented"),
        "chat_template": _OWN_TEMPLATE,
        "default_system_message": option("system_prompt"),
        "special_tokens.pad_token": not_applicable("padding is never seen"),
        "special_tokens.bos_token special_tokens.eos_token special_tokens.unk_token tokens": refused(
            "the tokenizer is used as it is; expand_embedding adds tokens"
        ),
        "sequence_len": by_rule("half each to `max_src_len` and `max_tgt_len`. A longer row is cut, not dropped"),
        "adapter": by_rule("lora, or unset for all the weights. qlora is refused"),
        "lora_r": by_rule("`lora_rank`"),
        "lora_target_modules": option("lora_target_modules", convert=joined(",")),
        "lora_target_linear": by_rule("`lora_target_modules=all`"),
        "lora_fan_in_fan_out": not_applicable("the model's files say so"),
        "lora_modules_to_save peft_use_dora peft_use_rslora "
        "loraplus_lr_ratio relora_steps peft_layers_to_transform": refused("only plain LoRA is implemented"),
        "micro_batch_size": option("batch_size"),
        "batch_size": refused("its meaning differs between releases; micro_batch_size says it"),
        "optimizer": option(
            "optimizer", convert=one_of(dict.fromkeys(_OPTIMIZERS, "AdamW")), note="AdamW with 32-bit state"
        ),
        "adam_beta1": option("beta1"),
        "adam_beta2": option("beta2"),
        "lr_scheduler": option("lr_scheduler", convert=one_of(_SCHEDULES), note=", ".join(_SCHEDULES)),
        "cosine_min_lr_ratio": by_rule("`min_learning_rate`"),
        "neftune_noise_alpha unfrozen_parameters chat_template_jinja lora_target_parameters overrides_of_model_config "
        "rope_scaling reward_model process_reward_model": refused("it is not implemented"),
        "gradient_checkpointing": option("use_recompute"),
        "bfloat16": option("bf16"),
        "float16": option("fp16"),
        "seed": option("random_seed"),
        "output_dir": option("save_path"),
        "logging_steps": option("log_steps"),
        "use_tensorboard": by_rule("`tensorboard_dir`, in `output_dir`/runs"),
        "eval_steps": option("validation_steps", convert=_steps),
        "save_steps": option("save_steps", convert=_steps),
        "max_steps": option("max_steps", convert=lambda node: "0" if node.text == "-1" else node.text),
        "tensor_parallel_size": option("mp_degree"),
        "context_parallel_size sequence_parallel_degree": refused("that kind of parallelism is not implemented", "1"),
        "eval_strategy evaluation_strategy save_strategy": by_rule("epoch, steps or no"),
        "save_total_limit": option("keep_checkpoint_max"),
        "save_only_model": option("save_network_params"),
        "save_safetensors load_best_model_at_end save_first_step": not_applicable(
            "checkpoints have one format, and best is kept"
        ),
        "deepspeed fsdp fsdp_config": refused("Paddle divides the model here; see use_sharding"),
        "hub_model_id": refused("nothing is uploaded"),
        "wandb_project wandb_entity wandb_watch wandb_name wandb_run_id wandb_log_model wandb_mode mlflow_tracking_uri "
        "mlflow_experiment_name": not_applicable("figures go to metrics.jsonl and TensorBoard"),
        "loss_watchdog_threshold loss_watchdog_patience": not_applicable("a run stops by max_nonfinite_steps"),
        "strict debug local_rank eval_table_size eval_max_new_tokens eval_table_max_new_tokens": not_applicable(
            "it steers Axolotl itself"
        ),
        "dataset_prepared_path dataset_processes dataloader_num_workers dataloader_pin_memory "
        "dataloader_prefetch_factor "
        "pad_to_sequence_len eval_sample_packing eval_batch_size flash_attention xformers_attention sdp_attention "
        "s2_attention torch_compile gradient_checkpointing_kwargs "
        "lora_mlp_kernel lora_qkv_kernel lora_o_kernel": SPEED,
    },
    table(_DATASET, prefix="datasets[]."),
)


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
            paths = [path for item in file.nodes[name].items for path in _files(file, name, item)]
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
