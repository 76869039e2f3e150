"""The rule for each key of Axolotl's configuration, as of its release 0.21."""

from knover.compat.axolotl import datasets, templates
from knover.compat.key_rules import (
    SPEED,
    KeyRule,
    in_code,
    joined,
    not_applicable,
    one_of,
    option,
    refused,
    same_names,
    table,
)
from knover.compat.yaml_file import Node

_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "adamw")
SMALL_ADAMW = (
    "adamw_8bit",
    "adamw_bnb_8bit",
    "adamw_torch_8bit",
    "adamw_torch_4bit",
    "ao_adamw_8bit",
    "ao_adamw_4bit",
    "ao_adamw_fp8",
    "paged_adamw_8bit",
    "paged_adamw_32bit",
)
"""AdamW whose state is quantised, or paged out of the device's memory."""
_OPTIMIZERS = dict.fromkeys(_ADAMW + SMALL_ADAMW, "AdamW") | {"muon": "Muon"}
_SCHEDULES = {
    "cosine": "cosine",
    "linear": "linear",
    "constant": "constant",
    "constant_with_warmup": "constant",
    "inverse_sqrt": "noam",
    "noam": "noam",
}


def _other_training(kind: str, *harmless_values: str) -> KeyRule:
    """Without such a key the file would run, but as another kind of training, so removing it is no remedy."""
    return refused(f"knover does not do {kind}", *harmless_values, remedy="Train this file in Axolotl.")


def _variant(name: str, otherwise: str, *harmless_values: str) -> KeyRule:
    """A variant of ordinary fine-tuning. The remedy says what the user gets in its place."""
    return refused(f"{name} is not implemented", *harmless_values, remedy=f"Remove it to {otherwise}.")


def _max_steps(node: Node) -> str:
    return "0" if node.text == "-1" else node.text


def _tf32(node: Node) -> str:
    return "true" if node.text.lower() == "auto" else node.text


_FROM_THE_MODEL = not_applicable("the model's files say so")
_NOT_OFFLOADED = not_applicable("nothing is offloaded, so the job needs more device memory; dry_run=true estimates it")
QUANTISED = refused(
    "that format of weights is not read", remedy="Name the unquantised model, and set load_in_4bit in this key's place."
)

_MODEL = {
    "base_model revision_of_model model_revision": in_code("`init_params`"),
    "lora_model_dir": in_code("`init_params`"),
    "resume_from_checkpoint": in_code("`init_checkpoint`"),
    "auto_resume_from_checkpoints": option("resume_training"),
    "tokenizer_config base_model_config": in_code("refused unless it is `base_model`, which brings its own"),
    "model_type type_of_model cls_model_config tokenizer_type tokenizer_use_fast tokenizer_legacy lora_fan_in_fan_out "
    "is_llama_derived_model is_mistral_derived_model is_falcon_derived_model is_qwen_derived_model": _FROM_THE_MODEL,
    "trust_remote_code": not_applicable("no downloaded code is ever run"),
    "processor_type processor_config processor_kwargs freeze_mm_modules image_size image_resize_algorithm "
    "role_boundaries": not_applicable("the models read text only"),
    "model_config overrides_of_model_config model_kwargs overrides_of_model_kwargs rope_scaling": refused(
        "the model is built as its config.json says", remedy="Make the change in a copy of the model's folder."
    ),
    "reinit_weights": refused(
        "base_model's weights are always loaded", remedy="For a new model, write a conf with config_path."
    ),
    "scaling_softmax*": _variant("scaled softmax", "use the model's own attention"),
}
_TOKENIZER = {
    "chat_template": in_code(
        f"`chat_template`: tokenizer_default and its fallbacks, jinja, {', '.join(templates.TEMPLATES)}; "
        "qwen_25 and qwen3 for a model of that family. Others are refused"
    ),
    "chat_template_jinja": in_code("`chat_template`: the template, or its file"),
    "chat_template_kwargs": option("chat_template_kwargs", convert=templates.template_kwargs),
    "default_system_message": option("system_prompt"),
    "special_tokens.bos_token": option("bos_token"),
    "special_tokens.eos_token": option("eos_token"),
    "special_tokens.unk_token": option("unk_token"),
    "special_tokens.pad_token": option("pad_token"),
    "tokens special_tokens.additional_special_tokens": in_code("`added_tokens`"),
    "eot_tokens": in_code("`eot_tokens`"),
    "added_tokens_overrides": refused(
        "reserved tokens are not renamed", remedy="List the new tokens under tokens, which adds them."
    ),
    "tokenizer_use_mistral_common": not_applicable("the model's tokenizer.json and chat template are read"),
    "fix_untrained_tokens": _variant("resetting untrained tokens", "keep their embeddings as they are"),
    "shrink_embeddings resize_token_embeddings_to_32x": not_applicable("rows that no token uses change nothing"),
    "mean_resizing_embeddings": not_applicable("a new token always starts from the mean of the others"),
}
_DATA = {
    **same_names("train_on_inputs group_by_length val_set_size sample_packing"),
    "datasets": in_code("`train_file`"),
    "test_datasets": in_code("`valid_file`, and `eval_file`"),
    "sequence_len": in_code("half each to `max_src_len` and `max_tgt_len`"),
    "excess_length_strategy": refused("a row that is too long is cut, with a warning", "truncate"),
    "max_packed_sequence_len eval_sequence_len": _variant("a second length", "validate with sequence_len"),
    "min_sample_len": _variant("a least length", "learn the short rows too", "0", "1", "2"),
    "dataset_exact_deduplication": _variant("dropping duplicates", "learn every row"),
    "dataset_shard_num dataset_shard_idx": _variant("reading one shard", "learn every row"),
    "balance_labels": _variant("balancing labels between batches", "batch rows at random"),
    "curriculum_sampling": in_code("`sort_pool_size=0`: rows in the files' order"),
    "shuffle_merged_datasets shuffle_before_merging_datasets": not_applicable(
        "training shuffles the rows, unless curriculum_sampling is set"
    ),
    "dataloader_drop_last": option("drop_remainder"),
    "use_pose pose_*": _variant("PoSE", "train with the tokens' own positions"),
}
_ADAPTER = {
    **same_names("lora_alpha lora_dropout load_in_8bit load_in_4bit"),
    "adapter": in_code("lora; qlora, which is lora with `load_in_4bit`; or unset for all the weights"),
    "lora_r": in_code("`lora_rank`"),
    "lora_target_modules": in_code("`lora_target_modules`, from names or from one regular expression"),
    "lora_target_linear": in_code("`lora_target_modules=all`"),
    "lora_modules_to_save": option("lora_modules_to_save", convert=joined(",")),
    "peft_use_dora peft_use_rslora loraplus_lr_ratio lora_rank_pattern lora_alpha_pattern relora relora_steps "
    "peft_layer_replication peft.loftq_config": _variant("that variant of LoRA", "train plain LoRA"),
    "peft_init_lora_weights": _variant("that start for the adapters", "start them as plain LoRA does", "true"),
    "peft_layers_to_transform peft_layers_pattern": refused(
        "every layer is adapted", "all", remedy="Remove it to adapt them all."
    ),
    "lora_target_parameters": _variant("LoRA on stacked experts", "adapt lora_target_modules alone"),
    "peft_trainable_token_indices": refused(
        "single rows of the token table are not trained", remedy="Write lora_modules_to_save: [embed_tokens, lm_head]."
    ),
    "loraplus_lr_embedding relora_prune_* relora_cpu_offload": not_applicable("it tunes a variant of LoRA that is off"),
    "peft_ensure_weight_tying": not_applicable("tied weights always stay tied"),
    "merge_lora": refused("merging is a job of its own", remedy="Remove it, and run merge_lora after training."),
    "gptq": QUANTISED,
    "model_quantization_config model_quantization_config_kwargs.dequantize": in_code(
        "refused, unless the model is to be dequantised"
    ),
    "bnb_config_kwargs.bnb_4bit_quant_type": refused("4-bit weights are NF4", "nf4"),
    "bnb_config_kwargs.* nf4_backend quantize_moe_experts": not_applicable(
        "load_in_4bit and load_in_8bit have one layout each"
    ),
}
_OPTIMIZATION = {
    **same_names("gradient_accumulation_steps num_epochs learning_rate weight_decay adam_epsilon max_grad_norm"),
    "micro_batch_size": option("batch_size"),
    "batch_size": in_code("`gradient_accumulation_steps`, where that is not given: this over `micro_batch_size`"),
    "auto_find_batch_size": refused("the batch size is never changed", remedy="Remove it, and set micro_batch_size."),
    "max_steps": option("max_steps", convert=_max_steps),
    "seed": option("random_seed"),
    "full_determinism": option("deterministic"),
    "optimizer": option(
        "optimizer", convert=one_of(_OPTIMIZERS), note="AdamW, with 32-bit state for its 8-bit and paged kinds; or Muon"
    ),
    "adam_beta1": option("beta1"),
    "adam_beta2": option("beta2"),
    "optim_args.bf16_stochastic_round": not_applicable("trained weights are float32"),
    "optim_args optim_args.* optim_target_modules": _variant("that setting of the optimiser", "use its defaults"),
    "adam_beta3 adam_epsilon2 dion_* qgalore_* torchdistx_path": not_applicable("it is for another optimiser"),
    "lr_scheduler": option("lr_scheduler", convert=one_of(_SCHEDULES), note=", ".join(_SCHEDULES)),
    "warmup_steps warmup_ratio": in_code("the same options. The steps win, and below 1 are a share of the run"),
    "cosine_min_lr_ratio": in_code("`min_learning_rate`"),
    "cosine_constant_lr_ratio lr_quadratic_warmup lr_scheduler_kwargs lr_div_factor jagged_restart_*": _variant(
        "that shape of schedule", "use lr_scheduler as it is"
    ),
    "embedding_lr embedding_lr_scale lr_groups": _variant("a rate for each part", "train all at learning_rate"),
    "unfrozen_parameters lisa_n_layers": refused(
        "training takes either all the weights or adapters",
        remedy="For few trained weights, use adapter: lora with lora_modules_to_save in its place.",
    ),
    "lisa_step_interval lisa_layers_attribute": not_applicable("it tunes LISA, which is off"),
    "neftune_noise_alpha noisy_embedding_alpha": _variant("NEFTune", "train without noise in the embeddings"),
    "use_dft use_eaft liger_use_token_scaling": _variant("that weighting of tokens", "use plain cross-entropy"),
}
_PREFERENCES = {
    **same_names("kto_desirable_weight kto_undesirable_weight center_rewards_coefficient"),
    "rl": in_code("`task`, for dpo, ipo and kto. Others are refused"),
    "reward_model": in_code("`task=RewardModeling`"),
    "trl.beta rl_beta dpo_beta": in_code("`preference_beta`"),
    "rpo_alpha": option("sft_weight"),
    "dpo_loss_type": option("dpo_loss_type", convert=joined(","), note="one of sigmoid, hinge and ipo"),
    "dpo_use_weighting dpo_label_smoothing dpo_ld_alpha dpo_loss_weights dpo_norm_loss": _variant(
        "that variant of DPO", "use the plain loss"
    ),
    "num_labels": refused("a reward model has one score", "1"),
    "max_prompt_len": not_applicable("sequence_len gives the context's budget; see max_src_len"),
    "dpo_use_liger_kernel dpo_padding_free dpo_use_logits_to_keep dpo_generate_during_eval "
    "precompute_ref_log_probs": SPEED,
}
_OTHER_TRAINING = {
    "process_reward_model": _other_training("reward modelling of single steps"),
    "pretraining_dataset": _other_training("pretraining on plain text"),
    "qat use_onebitllms nvfp4_merge_aware": _other_training("quantisation-aware training"),
    "diffusion diffusion_lm diffusion_decision": _other_training("diffusion training"),
    "kd_trainer": _other_training("distillation"),
    "trainer_cls": _other_training("training with another trainer class"),
    "trl.* vllm ebft orpo_alpha simpo_gamma cpo_alpha pretrain_multipack_* pretraining_sample_concatenation "
    "eaft_* mixlora_* fp8_* gptq_* model_quantization_config_kwargs.*": not_applicable(
        "it tunes a feature that is off"
    ),
}
_PRECISION = {
    **same_names("bf16 fp16"),
    "tf32": option("tf32", convert=_tf32),
    "bfloat16": option("bf16"),
    "float16": option("fp16"),
    "float32": in_code("`bf16=false` and `fp16=false`"),
    "fp8": _variant("8-bit floating point", "compute as bf16 says"),
    "torch_dtype fp32_norms fp32_norm_classes embeddings_skip_upcast lora_fp32_gradients "
    "peft_autocast_adapter_dtype": not_applicable("trained weights and norms are float32; see weight_dtype"),
}
_MEMORY_AND_RANKS = {
    "gradient_checkpointing": in_code("`use_recompute`; offload adds `activation_offloading`"),
    "activation_offloading": in_code("`activation_offloading`, to host memory whichever way is named"),
    "layer_offloading ple_cpu_offload lora_on_cpu gpu_memory_limit max_memory "
    "fsdp_config.offload_params fsdp_config.fsdp_offload_params": _NOT_OFFLOADED,
    "fsdp fsdp_config fsdp_config.reshard_after_forward fsdp_config.fsdp_reshard_after_forward "
    "fsdp_config.fsdp_sharding_strategy": in_code("`use_sharding` on all GPUs, and `shard_weights` for a full shard"),
    "fsdp_config.activation_checkpointing fsdp_config.fsdp_activation_checkpointing": in_code("`use_recompute`"),
    "fsdp_config.* fsdp_version fsdp_final_state_dict_type": not_applicable(
        "each layer is one unit of sharding, and a checkpoint is whole"
    ),
    "deepspeed": in_code("ZeRO 1 and 2 are `use_sharding` on all GPUs; ZeRO 3 adds `shard_weights`"),
    "dp_shard_size": in_code("`sharding_degree`"),
    "dp_replicate_size": in_code("`dp_degree`"),
    "tensor_parallel_size": in_code("`mp_degree`"),
    "context_parallel_size context_parallel.size sequence_parallel_degree": in_code("`cp_degree`"),
    "expert_parallel_*": not_applicable("every rank holds all the experts, unless you set ep_degree"),
    "context_parallel.* heads_k_stride ring_attn_func": not_applicable(
        "the ranks always exchange attention heads, as in Ulysses, with the same result"
    ),
    "ddp ddp_* device device_map world_size local_rank accelerator_config use_ray ray_* "
    "resources_per_worker": not_applicable("knover starts its own ranks; see is_distributed"),
}
_SAVING_AND_LOGGING = {
    **same_names("evals_per_epoch saves_per_epoch early_stopping_patience"),
    "output_dir": option("save_path"),
    "eval_steps save_steps logging_steps": in_code(
        "`validation_steps`, `save_steps` and `log_steps`; below 1, a share of the run"
    ),
    "eval_strategy evaluation_strategy save_strategy": in_code("epoch, steps or no; for saving, also best"),
    "save_total_limit": option("keep_checkpoint_max"),
    "save_only_model": option("save_network_params"),
    "metric_for_best_model": option("eval_metric", convert=one_of({"eval_loss": "-loss", "loss": "-loss"})),
    "greater_is_better": refused("a lower loss is better"),
    "save_safetensors load_best_model_at_end save_first_step dynamic_checkpoint tokenizer_save_jinja_files": (
        not_applicable("checkpoints have one format, and best is kept")
    ),
    "use_tensorboard": in_code("`tensorboard_dir`, in `output_dir`/runs"),
    "hub_model_id push_dataset_to_hub": refused(
        "nothing is uploaded", remedy="Remove it; export_hf writes a folder that you can upload."
    ),
    "use_wandb wandb_* use_mlflow mlflow_* hf_mlflow_log_artifacts use_comet comet_* use_trackio trackio_* "
    "use_swanlab swanlab_* use_otel_metrics otel_* include_tokens_per_second include_tkps logging_nan_inf_filter "
    "profiler_steps* sync_profiler_*": not_applicable("figures go to metrics.jsonl and TensorBoard"),
    "eval_on_start do_causal_lm_eval eval_causal_lm_metrics do_bench_eval bench_* eval_table_* eval_max_new_tokens "
    "generate_samples num_generation_samples generation_* lm_eval_*": not_applicable(
        "validation reports the loss; the evaluate job does the rest"
    ),
    "loss_watchdog_threshold loss_watchdog_patience": not_applicable("a run stops by max_nonfinite_steps"),
    "strict debug hub_strategy hub_revision hf_use_auth_token gradio_* quantization.* export merge_method "
    "is_preprocess axolotl_config_path": not_applicable("it steers Axolotl itself"),
}
_SPEED = {
    "plugins": in_code("those that only add speed or logging do not apply; others are refused"),
    "attn_implementation flash_attention xformers_attention sdp_attention flex_attention s2_attention sage_attention "
    "eager_attention flash_attn_* flash_optimum flex_attn_compile_kwargs sdpa_varlen large_head_attention "
    "fused_attn_kernel gemma4_hybrid_attn_impl fa_varlen_kwargs_in_collator": SPEED,
    "liger_* cut_cross_entropy chunked_cross_entropy* tiled_mlp* lora_mlp_kernel lora_qkv_kernel lora_o_kernel "
    "lora_embedding_kernel use_kernels use_scattermoe use_sonicmoe use_dsv4_kernels use_glm_dsa_kernels "
    "dsv4_fp4_grouped_mode experts_implementation llama4_linearized_experts moe_bnb_fast moe_dequant_chunk_size "
    "autotune_* torch_compile* deepcompile gradient_checkpointing_kwargs selective_checkpointing": SPEED,
    "dataset_prepared_path dataset_processes dataset_num_proc dataset_keep_in_memory skip_prepare_dataset "
    "num_dataset_shards_to_save preprocess_iterable streaming* dataloader_* remove_unused_columns eval_batch_size "
    "pad_to_sequence_len pad_to_multiple_of batch_flattening eval_sample_packing sample_packing_* "
    "multipack_real_batches label_balance_window_optim_steps total_num_tokens total_supervised_tokens": SPEED,
    "low_cpu_mem_usage experimental_skip_move_to_device qlora_sharded_model_loading gc_steps gc_collect_steps "
    "torch_empty_cache_steps": SPEED,
}

_TRAINING_RULES = table(_OPTIMIZATION, _PREFERENCES, _OTHER_TRAINING, _SAVING_AND_LOGGING)
TRAINING_KEYS = ("datasets", "deepspeed", "fsdp", *(name.rstrip("*") for name in _TRAINING_RULES))
KEY_RULES = table(
    _MODEL,
    _TOKENIZER,
    _DATA,
    table(datasets.KEY_RULES, prefix=datasets.PREFIX),
    _ADAPTER,
    _TRAINING_RULES,
    _PRECISION,
    _MEMORY_AND_RANKS,
    _SPEED,
)
