"""MindSpore Transformers' keys, other than the model's."""

from knover.common.paths import locate
from knover.config.yaml_dialects import mindformers_model
from knover.config.yaml_dialects.document import Node
from knover.config.yaml_dialects.fates import Fate, by_rule, joined, not_applicable, one_of, option, refused, table
from knover.config.yaml_dialects.mindformers_model import ASCEND, MODEL, PIPELINE, SPEED, apply_model_rules
from knover.config.yaml_dialects.translation import Translation

_SIGNS = {"runner_config", "trainer", "context", "train_dataset", "lr_schedule", "load_checkpoint", "parallel_config"}
TRAINING_KEYS = ("train_dataset", "optimizer", "lr_schedule", "runner_wrapper", "callbacks", "recompute", "swap_config")
_SCHEDULES = {"CosineWithWarmUpLR": "cosine", "LinearWithWarmUpLR": "linear", "ConstantWarmUpLR": "constant"}
_OPTIMIZERS = ("AdamW", "AdamWeightDecay", "FP32StateAdamWeightDecay", "FusedAdamWeightDecay", "PmaAdamW")
_METRICS = {"PerplexityMetric": "-ppl", "Accuracy": "acc", "ADGENMetric": "", "EmF1Metric": ""}
_OTHER_DEGREES = [f"parallel_config.{name}" for name in ("context_parallel", "pipeline_stage", "expert_parallel")]
_CLASS = not_applicable("it names a MindSpore class, and one trainer serves here")
_FORMAT = not_applicable("a checkpoint has one format, and is whole on any number of ranks")
_RECORDED = not_applicable("that record is not kept; metrics.jsonl and the trace have the rest")
_SHOWN = not_applicable("the log works it out")
_COLUMNS = not_applicable("records are made from the text")


def _same_names(names: str) -> dict[str, Fate]:
    return {name: option(name) for name in names.split()}


_BASIC = {
    **_same_names("run_mode use_skip_data_by_global_norm use_checkpoint_health_monitor layer_scale layer_decay"),
    "seed": option("random_seed"),
    "output_dir": option("save_path"),
    "load_checkpoint pretrained_model_dir resume_training": by_rule(
        "`init_params`; when resuming, `init_checkpoint` or `resume_training`. MindSpore's .ckpt is refused"
    ),
    "auto_trans_ckpt load_ckpt_format remove_redundancy src_strategy_path_or_dir only_save_strategy": _FORMAT,
    "train_precision_sync infer_precision_sync": not_applicable("a job on a CPU always repeats exactly"),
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
    "runner_config.epochs": by_rule("`num_epochs`, times the data set's `repeat`"),
    "runner_config.batch_size": by_rule("`batch_size`, in examples"),
    "runner_config.gradient_accumulation_steps": option("gradient_accumulation_steps"),
    "runner_config.sink_mode runner_config.sink_size": ASCEND,
    "runner_wrapper.local_norm": by_rule("`monitor_on`, with `local_norm_format=log`"),
    "runner_wrapper.scale_sense": by_rule("a number is a fixed `amp_loss_scaling`"),
    "runner_wrapper.scale_sense.type": option(
        "use_dynamic_loss_scaling",
        convert=one_of({"DynamicLossScaleUpdateCell": "true", "FixedLossScaleUpdateCell": "false"}),
    ),
    "runner_wrapper.scale_sense.loss_scale_value": option("amp_loss_scaling"),
    "runner_wrapper.scale_sense.scale_window": option("incr_every_n_steps"),
    "runner_wrapper.scale_sense.scale_factor": refused("the loss scale doubles and halves", "2"),
    "runner_wrapper.use_clip_grad runner_wrapper.max_grad_norm": by_rule("`max_grad_norm`: 1 unless it is given, or 0"),
    "lr_schedule.type": option("lr_scheduler", convert=one_of(_SCHEDULES), note=", ".join(_SCHEDULES)),
    "lr_schedule.learning_rate optimizer.learning_rate": by_rule("`learning_rate`; the schedule's wins"),
    "lr_schedule.warmup_steps lr_schedule.warmup_ratio": by_rule("the same options; the ratio wins"),
    "lr_schedule.total_steps": option("max_decay_steps"),
    "lr_schedule.lr_end": option("min_learning_rate"),
    "lr_schedule.warmup_lr_init": refused("the warm-up starts at 0", "0"),
    "lr_scale lr_scale_factor": by_rule("the rate times the batch size and the ranks, over the factor"),
    "optimizer.type": option(
        "optimizer", convert=one_of(dict.fromkeys(_OPTIMIZERS, "AdamW")), note="the kinds of AdamW"
    ),
    "optimizer.betas": by_rule("`beta1` and `beta2`"),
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
    "train_dataset_task.dataset_config eval_dataset_task.dataset_config": by_rule(
        "as the data set, where that is not given"
    ),
}
_DATASET = {
    "batch_size": by_rule("`batch_size`, unless the runner has one"),
    "data_loader.type": by_rule("any loader of dialogue text; MindDataset and Megatron's are refused"),
    "data_loader.dataset_dir data_loader.data_files": by_rule("the data: a file, or a folder of them"),
    "data_loader.shuffle": by_rule("in training, a shuffled pool or the files' order"),
    "drop_remainder": by_rule("`drop_remainder`, in training"),
    "repeat": by_rule("multiplies `num_epochs`"),
    "transforms": refused("data is not augmented"),
    "input_columns output_columns construct_args_key column_order": _COLUMNS,
    "num_parallel_workers python_multiprocessing numa_enable prefetch_size": SPEED,
}
_PARALLEL = {
    "use_parallel parallel_config.data_parallel parallel_config.model_parallel": by_rule(
        "`dp_degree`, `mp_degree`, and their product as `nproc_per_node`"
    ),
    "parallel.enable_parallel_optimizer parallel.parallel_optimizer_config.optimizer_weight_shard_size": by_rule(
        "`use_sharding` and `sharding_degree`"
    ),
    " ".join(_OTHER_DEGREES): by_rule("with `use_parallel`, refused unless 1"),
    "parallel_config.micro_batch_num parallel_config.seq_split_num parallel_config.context_parallel_algo "
    "parallel_config.ulysses_degree_in_cp parallel.pipeline_config.pipeline_interleave "
    "parallel.pipeline_config.pipeline_scheduler": PIPELINE,
    "parallel_config.gradient_aggregation_group parallel_config.use_seq_parallel parallel_config.vocab_emb_dp "
    "micro_batch_interleave_num parallel.parallel_optimizer_config.gradient_accumulation_shard "
    "parallel.parallel_optimizer_config.parallel_optimizer_threshold": SPEED,
    "parallel.parallel_mode parallel.gradients_mean parallel.enable_alltoall parallel.full_batch "
    "parallel.dataset_strategy parallel.search_mode parallel.strategy_ckpt_save_file "
    "parallel.strategy_ckpt_config.only_trainable_params parallel.strategy_ckpt_config.save_file": ASCEND,
    "recompute_config.recompute": by_rule("`use_recompute`; a list of one number is `recompute_layers`"),
    "recompute_config.select_recompute": by_rule("`recompute_attention`; a list of operators is refused"),
    "recompute_config.parallel_optimizer_comm_recompute recompute_config.mp_comm_recompute "
    "recompute_config.recompute_slice_activation recompute_config.select_recompute_exclude "
    "recompute_config.select_comm_recompute_exclude recompute_config.select_comm_recompute": SPEED,
    "swap_config.swap": refused("activations stay on the device, and need its memory; recomputation saves it"),
    "swap_config.default_prefetch swap_config.layer_swap swap_config.op_swap": not_applicable("nothing is swapped"),
}
_CALLBACKS = {
    "MFLossMonitor CheckpointMonitor": by_rule("the log and checkpoints"),
    "SummaryMonitor": by_rule("`tensorboard_dir`, in `output_dir`/summary"),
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
        _same_names(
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
_WATCHING = {
    "callbacks": by_rule("each by its `type`, as below"),
    "processor.type processor.return_tensors processor.tokenizer.type": _CLASS,
    "processor.tokenizer.bos_token processor.tokenizer.eos_token processor.tokenizer.unk_token "
    "processor.tokenizer.pad_token": not_applicable("the tokenizer says so"),
    "processor.image_processor.type": refused("the models read text only"),
    "processor.tokenizer.vocab_file": by_rule(
        "the tokenizer.json, or the vocab.txt and spm.model, in that file's folder"
    ),
    "metric.type": by_rule(
        "PerplexityMetric or Accuracy is `eval_metric`; ADGENMetric or EmF1Metric is `generation_metrics`"
    ),
    "do_eval": option("do_eval"),
    "eval_step_interval": option(
        "validation_steps", convert=lambda node: "0" if node.text.startswith("-") else node.text
    ),
    **_same_names("eval_epoch_interval profile profile_start_step profile_stop_step profile_output"),
    "profile_communication profile_memory profile_rank_ids profile_pipeline profiler_level with_stack "
    "data_simplification init_start_profile mstx": _RECORDED,
    "eval_callbacks": _CLASS,
    **table(
        _same_names(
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
        _same_names(
            "tensorboard_dir tensorboard_queue_size log_loss_scale_to_tensorboard log_timers_to_tensorboard "
            "log_expert_load_to_tensorboard"
        ),
        prefix="tensorboard.",
    ),
}
FATES = table(
    _BASIC,
    table(_CONTEXT, prefix="context."),
    mindformers_model.FATES,
    _TRAINING,
    table(_DATASET, prefix="train_dataset."),
    table(_DATASET, prefix="eval_dataset."),
    _PARALLEL,
    _WATCHING,
    table(_CALLBACKS, prefix="callbacks[]."),
)


def is_it(root: Node) -> bool:
    sections = {name.partition(".")[0] for name in root.children}
    return bool(sections & _SIGNS or root.children.get("model", Node("", 0)).children)


def apply_rules(file: Translation) -> None:
    _callbacks(file)
    has_weights = _weights(file)
    apply_model_rules(file, has_weights)
    batch_size = _data(file)
    _optimizer(file, examples_at_once=batch_size * _ranks(file))
    _recompute(file)
    if has_weights:
        file.skip("processor.tokenizer.vocab_file", "the weights bring their tokenizer")
    else:
        _tokenizer(file)
    if "metric.type" in file.nodes:
        with file.reading("metric.type"):
            if metric := one_of(_METRICS)(file.nodes["metric.type"]):
                file.set("eval_metric", metric, "metric.type", is_implied=True)
            else:
                file.set("generation_metrics", True, "metric.type")
    if file.get("runner_wrapper.local_norm", False):
        file.set("monitor_on", True, "runner_wrapper.local_norm")
        file.default(local_norm_format="log", weight_state_format="none", optimizer_state_format="none")
    file.default(
        random_seed=0, in_tokens=False, use_amp=False, do_eval="valid_file" in file.nodes, validation_steps=100
    )
    file.default(max_grad_norm=0, num_epochs=1, lr_scheduler="constant", max_decay_steps="auto", group_by_length=False)


def _callbacks(file: Translation) -> None:
    for callback in file.nodes["callbacks"].items if "callbacks" in file.nodes else ():
        keys = dict(callback.children)
        kind = keys.pop("type", None)
        if not kind or not isinstance(kind.value, str):
            file.problem("callbacks", "a callback needs a type. Write - type: MFLossMonitor.", callback)
            continue
        name = f"callbacks[].{kind.text}"
        file.read(name, kind)
        for key, node in keys.items() if name in FATES else ():
            file.read(f"{name}.{key}", node)
    if "callbacks[].MFLossMonitor" in file.nodes:
        file.default(log_steps=1)
    if "callbacks[].CheckpointMonitor" in file.nodes:
        file.default(keep_checkpoint_max=5)
    if "callbacks[].SummaryMonitor" in file.nodes:
        file.default(tensorboard_dir=f"{file.get('output_dir', 'output')}/summary")


def _weights(file: Translation) -> bool:
    """Whether they bring their architecture. A run that resumes in place may find nothing yet."""
    name = file.first("load_checkpoint", "pretrained_model_dir", MODEL + "checkpoint_name_or_path")
    path, resumes = file.get(name, ""), file.get("resume_training", False)
    if name and path.endswith(".ckpt"):
        file.problem(name, "refused, because MindSpore's weights are not read. Name the model's Hugging Face folder.")
    elif name and resumes and (locate(path, file.folders) / "training.json").exists():
        file.set("init_checkpoint", path, name)
    else:
        file.copy("resume_training", "resume_training")
        if (
            name
            and resumes
            and locate(path, file.folders).resolve() == locate(file.get("output_dir", "output"), file.folders).resolve()
        ):
            return False
        if name:
            file.set("init_params", path, name)
    return bool(name)


def _data(file: Translation) -> int:
    """Returns the batch size."""
    for section, targets in (
        ("train_dataset", ["train_file"]),
        ("eval_dataset", ["valid_file", "eval_file", "infer_file"]),
    ):
        inner = f"{section}_task.dataset_config"
        if inner in file.nodes and not any(name.startswith(f"{section}.") for name in file.nodes):
            file.read(section, file.nodes[inner])
        loader = f"{section}.data_loader."
        splits = ["train"] if section == "train_dataset" else ["validation", "valid", "dev", "eval", "test"]
        if any(word in file.get(loader + "type", "") for word in ("MindDataset", "Megatron")):
            file.problem(
                loader + "type",
                "refused, because prepared MindSpore data is not read. Name the text, and SFTDataLoader.",
            )
        if name := file.first(loader + "dataset_dir", loader + "data_files"):
            with file.reading(name):
                paths = [path for item in file.nodes[name].items for path in file.files(item.text, *splits)]
                for target in targets:
                    file.set(target, "\n".join(paths), name, is_implied=True)
    for name in ("data_loader.shuffle", "drop_remainder", "repeat"):
        file.skip(f"eval_dataset.{name}", "every row is evaluated once")
    if not file.get("train_dataset.data_loader.shuffle", True):
        file.set("sort_pool_size", 0, "train_dataset.data_loader.shuffle")
    file.copy("drop_remainder", "train_dataset.drop_remainder")
    epochs = file.get("runner_config.epochs", 1) * file.get("train_dataset.repeat", 1)
    for name in filter(file.nodes.__contains__, ("train_dataset.repeat", "runner_config.epochs")):
        file.set("num_epochs", epochs, name)
    size = file.first(
        *(f"{section}.batch_size" for section in ("runner_config", "train_dataset", "eval_dataset", MODEL[:-1]))
    )
    file.copy("batch_size", size or "")
    file.default(batch_size=1)
    return int(file.get(size, 1))


def _ranks(file: Translation) -> int:
    data, model, sharded = (
        "parallel_config.data_parallel",
        "parallel_config.model_parallel",
        "parallel.enable_parallel_optimizer",
    )
    shard_size = "parallel.parallel_optimizer_config.optimizer_weight_shard_size"
    if not file.get("use_parallel", False):
        for name in (data, model, sharded, shard_size, *_OTHER_DEGREES):
            file.skip(name, "use_parallel is not set")
        return 1
    for name in _OTHER_DEGREES:
        if file.get(name, 1) != 1:
            file.problem(name, "refused, because that kind of parallelism is not implemented. Set it to 1.")
    replicas, parts = file.get(data, 1), file.get(model, 1)
    file.set("nproc_per_node", replicas * parts, "use_parallel")
    file.copy("mp_degree", model)
    file.copy("dp_degree", data)
    if file.get(sharded, False) and replicas > 1 and file.get("run_mode", "train") in ("train", "finetune"):
        shards = size if (size := file.get(shard_size, 0)) > 0 else replicas
        file.set("use_sharding", True, sharded)
        file.set("sharding_degree", shards, sharded)
        file.set("dp_degree", max(replicas // shards, 1), sharded)
    return int(replicas * parts)


def _optimizer(file: Translation, examples_at_once: int) -> None:
    if rate := file.first("lr_schedule.learning_rate", "optimizer.learning_rate"):
        file.copy("learning_rate", rate)
        if file.get("lr_scale", False) and not file.get("lr_scale_factor", 0.0):
            file.skip("lr_scale", "lr_scale_factor is not set")
        elif file.get("lr_scale", False):
            factor = file.get("lr_scale_factor", 0.0)
            file.set("learning_rate", file.get(rate, 0.0) * examples_at_once / factor, "lr_scale")
        else:
            file.skip("lr_scale_factor", "lr_scale is not set")
    if file.get("lr_schedule.warmup_ratio", 0.0):
        file.copy("warmup_ratio", "lr_schedule.warmup_ratio", "lr_schedule.warmup_steps")
    else:
        file.copy("warmup_steps", "lr_schedule.warmup_steps")
    if (name := "optimizer.betas") in file.nodes:
        with file.reading(name):
            if len(file.nodes[name].items) != 2:
                raise ValueError("expected two numbers, as in [0.9, 0.999].")
            for target, item in zip(("beta1", "beta2"), file.nodes[name].items, strict=True):
                file.set(target, item.text, name)
    if file.get(name := "runner_wrapper.use_clip_grad", False):
        file.set("max_grad_norm", file.get("runner_wrapper.max_grad_norm", 1.0), name)
    else:
        file.skip("runner_wrapper.max_grad_norm", "use_clip_grad is not set")
    if (name := "runner_wrapper.scale_sense") in file.nodes:
        file.copy("amp_loss_scaling", name)
        file.set("use_dynamic_loss_scaling", False, name)
    if not file.get("layer_scale", False):
        file.default(layer_scale=False)


def _recompute(file: Translation) -> None:
    whole, selected = "recompute_config.recompute", "recompute_config.select_recompute"
    if whole in file.nodes and isinstance(layers := file.nodes[whole].value, list):
        with file.reading(whole):
            if len(layers) > 1:
                raise ValueError("there is one pipeline stage. List one number of layers.")
            file.set("use_recompute", layers[0].text != "0", whole)
            file.set("recompute_layers", layers[0].text, whole)
    else:
        file.copy("use_recompute", whole)
    if selected in file.nodes and isinstance(file.nodes[selected].value, list):
        file.problem(selected, "refused, because MindSpore's operators have no match here. Set it to true.")
    else:
        file.copy("recompute_attention", selected)


def _tokenizer(file: Translation) -> None:
    if (name := "processor.tokenizer.vocab_file") not in file.nodes:
        return
    path = locate(file.get(name, ""), file.folders)
    pieces = path if path.suffix == ".model" else path.parent / "spm.model"
    vocabulary = path.parent / "vocab.txt" if path == pieces else path
    if (path.parent / "tokenizer.json").is_file():
        file.set("tokenizer", "HuggingFaceTokenizer", name)
        file.set("vocab_path", path.parent / "tokenizer.json", name)
    elif pieces.is_file() and vocabulary.is_file():
        file.set("vocab_path", vocabulary, name)
        file.set("spm_model_file", pieces, name)
    else:
        file.problem(
            name, f"{path.parent} needs a tokenizer.json, or a vocab.txt and its SentencePiece model. Check the path."
        )
