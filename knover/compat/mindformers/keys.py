"""The rules for MindSpore Transformers' keys, other than the model's."""

from knover.compat.key_rules import (
    SPEED,
    in_code,
    joined,
    not_applicable,
    one_of,
    option,
    refused,
    same_names,
    table,
)
from knover.compat.mindformers import model_keys
from knover.compat.mindformers.model_keys import ASCEND, SCHEDULE

_SCHEDULES = {"CosineWithWarmUpLR": "cosine", "LinearWithWarmUpLR": "linear", "ConstantWarmUpLR": "constant"}
_OPTIMIZERS = ("AdamW", "AdamWeightDecay", "FP32StateAdamWeightDecay", "FusedAdamWeightDecay", "PmaAdamW")
_CLASS = not_applicable("it names a MindSpore class, and one trainer serves here")
_FORMAT = not_applicable("a checkpoint has one format, and is whole on any number of ranks")
_RECORDED = not_applicable("that record is not kept; metrics.jsonl and the trace have the rest")
_SHOWN = not_applicable("the log works it out")
_COLUMNS = not_applicable("records are made from the text")


_BASIC = {
    **same_names("run_mode use_skip_data_by_global_norm use_checkpoint_health_monitor layer_scale layer_decay"),
    "seed": option("random_seed"),
    "output_dir": option("save_path"),
    "load_checkpoint pretrained_model_dir resume_training": in_code(
        "`init_params`; when resuming, `init_checkpoint` or `resume_training`. MindSpore's .ckpt is refused"
    ),
    "auto_trans_ckpt load_ckpt_format remove_redundancy src_strategy_path_or_dir only_save_strategy": _FORMAT,
    "train_precision_sync infer_precision_sync": option("deterministic"),
    "use_legacy": not_applicable("the model's keys say so"),
    "remote_save_url": ASCEND,
}
_CONTEXT = {
    "mode device_target device_id enable_graph_kernel max_call_depth max_device_memory mempool_block_size save_graphs "
    "save_graphs_path affinity_cpu_list graph_kernel_flags jit_config ascend_config memory_optimize_level "
    "runtime_num_threads": ASCEND
}
_TRAINING = {
    "trainer.type trainer.model_name runner_wrapper.type": _CLASS,
    "runner_config.epochs": in_code("`num_epochs`, times the data set's `repeat`"),
    "runner_config.batch_size": in_code("`batch_size`, in examples"),
    "runner_config.gradient_accumulation_steps": option("gradient_accumulation_steps"),
    "runner_config.sink_mode runner_config.sink_size": ASCEND,
    "runner_wrapper.local_norm": in_code("`monitor_on`, with `local_norm_format=log`"),
    "runner_wrapper.scale_sense": in_code("a number is a fixed `amp_loss_scaling`"),
    "runner_wrapper.scale_sense.type": option(
        "use_dynamic_loss_scaling",
        convert=one_of({"DynamicLossScaleUpdateCell": "true", "FixedLossScaleUpdateCell": "false"}),
    ),
    "runner_wrapper.scale_sense.loss_scale_value": option("amp_loss_scaling"),
    "runner_wrapper.scale_sense.scale_window": option("incr_every_n_steps"),
    "runner_wrapper.scale_sense.scale_factor": refused("the loss scale doubles and halves", "2"),
    "runner_wrapper.use_clip_grad runner_wrapper.max_grad_norm": in_code(
        "`max_grad_norm`: the number, or 1, with clipping; 0 without"
    ),
    "lr_schedule.type": option("lr_scheduler", convert=one_of(_SCHEDULES), note=", ".join(_SCHEDULES)),
    "lr_schedule.learning_rate optimizer.learning_rate": in_code("`learning_rate`; the schedule's wins"),
    "lr_schedule.warmup_steps lr_schedule.warmup_ratio": in_code("the same options; the ratio wins"),
    "lr_schedule.total_steps": option("max_decay_steps"),
    "lr_schedule.lr_end": option("min_learning_rate"),
    "lr_schedule.warmup_lr_init": option("warmup_lr_init"),
    "lr_scale lr_scale_factor": in_code("the rate times the batch size and the ranks, over the factor (256 if unset)"),
    "optimizer.type": option(
        "optimizer",
        convert=one_of(dict.fromkeys(_OPTIMIZERS, "AdamW") | {"Muon": "Muon"}),
        note="the kinds of AdamW, or our Muon",
    ),
    "optimizer.betas": in_code("`beta1` and `beta2`"),
    "optimizer.beta1": option("beta1"),
    "optimizer.beta2": option("beta2"),
    "optimizer.eps": option("adam_epsilon"),
    "optimizer.weight_decay": option("weight_decay"),
    "optimizer.ema_alpha": option("ema_alpha"),
    "optimizer.fused_algo": refused("only an exponential average is kept", "ema"),
    "optimizer.fused_num": refused("the average never replaces the weights that are trained", "0"),
    "optimizer.interleave_step": refused("the average takes in every step", "1"),
    "auto_tune filepath_prefix autotune_per_step": SPEED,
    "train_dataset_task.type eval_dataset_task.type": _CLASS,
    "train_dataset_task.dataset_config eval_dataset_task.dataset_config": in_code(
        "as the data set, where that is not given"
    ),
}
_DATASET = {
    "batch_size": in_code("`batch_size`, unless the runner has one"),
    "data_loader.type": in_code("any loader of dialogue text; MindDataset and Megatron's are refused"),
    "data_loader.dataset_dir data_loader.data_files": in_code("the data: a file, or a folder of them"),
    "data_loader.shuffle": in_code("in training, a shuffled pool or the files' order"),
    "drop_remainder": in_code("`drop_remainder`, in training"),
    "repeat": in_code("multiplies `num_epochs`"),
    "transforms": refused("data is not augmented"),
    "input_columns output_columns construct_args_key column_order": _COLUMNS,
    "num_parallel_workers python_multiprocessing numa_enable prefetch_size": SPEED,
}
_PARALLEL = {
    "use_parallel parallel_config.data_parallel parallel_config.model_parallel": in_code(
        "`dp_degree` and `mp_degree`; `nproc_per_node` is the product of all the degrees"
    ),
    "parallel.enable_parallel_optimizer parallel.parallel_optimizer_config.optimizer_weight_shard_size": in_code(
        "`use_sharding` and `sharding_degree`"
    ),
    "parallel_config.pipeline_stage parallel_config.context_parallel parallel_config.expert_parallel": in_code(
        "in training, `pp_degree`, `cp_degree` and `ep_degree`"
    ),
    "parallel_config.micro_batch_num": in_code("with several stages, `gradient_accumulation_steps`"),
    "parallel_config.seq_split_num parallel.pipeline_config.pipeline_interleave "
    "parallel.pipeline_config.pipeline_scheduler": SCHEDULE,
    "parallel_config.context_parallel_algo parallel_config.ulysses_degree_in_cp": not_applicable(
        "the ranks always exchange attention heads, as in Ulysses, with the same result"
    ),
    "parallel_config.gradient_aggregation_group parallel_config.use_seq_parallel parallel_config.vocab_emb_dp "
    "micro_batch_interleave_num parallel.parallel_optimizer_config.gradient_accumulation_shard "
    "parallel.parallel_optimizer_config.parallel_optimizer_threshold": SPEED,
    "parallel.parallel_mode parallel.gradients_mean parallel.enable_alltoall parallel.full_batch "
    "parallel.dataset_strategy parallel.search_mode parallel.strategy_ckpt_save_file "
    "parallel.strategy_ckpt_config.only_trainable_params parallel.strategy_ckpt_config.save_file": ASCEND,
    "recompute_config.recompute": in_code("`use_recompute`; the largest number in a list is `recompute_layers`"),
    "recompute_config.select_recompute": in_code("`recompute_attention`; a list of operators is refused"),
    "recompute_config.parallel_optimizer_comm_recompute recompute_config.mp_comm_recompute "
    "recompute_config.recompute_slice_activation recompute_config.select_recompute_exclude "
    "recompute_config.select_comm_recompute_exclude recompute_config.select_comm_recompute": SPEED,
    "swap_config.swap": in_code("`activation_offloading`"),
    "swap_config.layer_swap swap_config.op_swap": in_code("`offload_layers`: the whole of each layer that is named"),
    "swap_config.default_prefetch": SPEED,
}
_CALLBACKS = {
    "MFLossMonitor CheckpointMonitor": in_code("the log and checkpoints"),
    "SummaryMonitor": in_code("`tensorboard_dir`, in `output_dir`/summary"),
    "ObsMonitor SummaryMonitor.keep_default_action": ASCEND,
    **table(
        {
            "per_print_times": option("log_steps"),
            "initial_step": option("start_step"),
            "check_for_nan_in_loss_and_grad": option("check_for_nan_in_loss_and_grad"),
            "learning_rate micro_batch_num micro_batch_interleave_num origin_epochs dataset_size initial_epoch "
            "global_batch_size gradient_accumulation_steps": _SHOWN,
        },
        prefix="MFLossMonitor.",
    ),
    **table(
        same_names(
            "save_checkpoint_seconds keep_checkpoint_max keep_checkpoint_per_n_minutes save_network_params async_save "
            "embedding_local_norm_threshold"
        ),
        {
            "save_checkpoint_steps": option("save_steps"),
            "directory": option("save_path"),
            "prefix integrated_save save_trainable_params remove_redundancy checkpoint_format": _FORMAT,
        },
        prefix="CheckpointMonitor.",
    ),
}
_CALLBACKS_AND_MONITORING = {
    "callbacks": in_code("each by its `type`, as below"),
    "processor.type processor.return_tensors processor.tokenizer.type": _CLASS,
    "processor.tokenizer.bos_token processor.tokenizer.eos_token processor.tokenizer.unk_token "
    "processor.tokenizer.pad_token": not_applicable("the tokenizer says so"),
    "processor.image_processor.type": refused("the models read text only"),
    "processor.tokenizer.vocab_file": in_code(
        "the tokenizer.json, or the vocab.txt and spm.model, in that file's folder"
    ),
    "metric.type": in_code(
        "PerplexityMetric or Accuracy is `eval_metric`; ADGENMetric or EmF1Metric is `generation_metrics`"
    ),
    "do_eval": option("do_eval"),
    "eval_step_interval": option(
        "validation_steps", convert=lambda node: "0" if node.text.startswith("-") else node.text
    ),
    **same_names("eval_epoch_interval profile profile_start_step profile_stop_step profile_output"),
    "profile_communication profile_memory profile_rank_ids profile_pipeline profiler_level with_stack "
    "data_simplification init_start_profile mstx": _RECORDED,
    "eval_callbacks": _CLASS,
    **table(
        same_names(
            "monitor_on print_struct check_for_global_norm global_norm_spike_threshold "
            "global_norm_spike_count_threshold"
        ),
        {
            name: option(name, convert=joined(","))
            for name in ("local_norm_format", "optimizer_state_format", "weight_state_format")
        },
        {
            "target": option("monitor_target", convert=joined("|"), note="matched with our names for the weights"),
            "invert": option("monitor_invert"),
            "step_interval": option("monitor_step_interval"),
            "dump_path local_loss_format device_local_loss_format device_local_norm_format "
            "throughput_baseline": _RECORDED,
        },
        prefix="monitor_config.",
    ),
    **table(
        same_names(
            "tensorboard_dir tensorboard_queue_size log_loss_scale_to_tensorboard log_timers_to_tensorboard "
            "log_expert_load_to_tensorboard"
        ),
        prefix="tensorboard.",
    ),
}
KEY_RULES = table(
    _BASIC,
    table(_CONTEXT, prefix="context."),
    model_keys.KEY_RULES,
    _TRAINING,
    table(_DATASET, prefix="train_dataset."),
    table(_DATASET, prefix="eval_dataset."),
    _PARALLEL,
    _CALLBACKS_AND_MONITORING,
    table(_CALLBACKS, prefix="callbacks[]."),
)
