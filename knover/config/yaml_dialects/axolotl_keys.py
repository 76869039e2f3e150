"""The fates of Axolotl's keys: those of an ordinary fine-tuning file."""

from knover.config.yaml_dialects.document import Node
from knover.config.yaml_dialects.fates import (
    REFUSED,
    SPEED,
    Fate,
    by_rule,
    joined,
    not_applicable,
    one_of,
    option,
    refused,
    same_names,
    table,
)

_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit", "adamw")
_SCHEDULES = {name: name for name in ("cosine", "linear", "constant", "noam")}
_SCHEDULES |= {"constant_with_warmup": "constant", "inverse_sqrt": "noam"}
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
        "lora_modules_to_save peft_use_dora peft_use_rslora loraplus_lr_ratio relora_steps": refused(
            "only plain LoRA is implemented"
        ),
        "peft_layers_to_transform": Fate(REFUSED, "every layer is adapted"),
        "micro_batch_size": option("batch_size"),
        "batch_size": refused("its meaning differs between releases; micro_batch_size says it"),
        "optimizer": option(
            "optimizer",
            convert=one_of(dict.fromkeys(_OPTIMIZERS, "AdamW") | {"muon": "Muon"}),
            note="AdamW with 32-bit state, or our Muon",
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
