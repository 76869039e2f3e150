"""MindSpore Transformers' keys that depend on each other, and its defaults."""

from knover.common.paths import locate
from knover.compat.key_rules import one_of
from knover.compat.mindformers.keys import KEY_RULES
from knover.compat.mindformers.model import translate_model
from knover.compat.mindformers.model_keys import MODEL
from knover.compat.mindformers.parallel import translate_ranks, translate_recomputation, translate_swapping
from knover.compat.translation import Translation
from knover.compat.yaml_file import Node

_TYPICAL_SECTIONS = {
    "runner_config",
    "trainer",
    "context",
    "train_dataset",
    "lr_schedule",
    "load_checkpoint",
    "parallel_config",
}
TRAINING_KEYS = ("train_dataset", "optimizer", "lr_schedule", "runner_wrapper", "callbacks", "recompute", "swap_config")
_METRICS = {"PerplexityMetric": "-ppl", "Accuracy": "acc", "ADGENMetric": "", "EmF1Metric": ""}


def matches(root: Node) -> bool:
    sections = {name.partition(".")[0] for name in root.children}
    return bool(sections & _TYPICAL_SECTIONS or root.children.get("model", Node("", 0)).children)


def translate(file: Translation) -> None:
    _callbacks(file)
    has_weights = _weights(file)
    translate_model(file, has_weights)
    batch_size = _data(file)
    _optimizer(file, examples_at_once=batch_size * translate_ranks(file))
    translate_recomputation(file)
    translate_swapping(file)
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
    # These are the defaults in mindformers/tools/register/template.py.
    file.default(random_seed=1, num_epochs=1, in_tokens=False, group_by_length=False, use_amp=False, log_steps=1)
    file.default(learning_rate=5e-5, lr_scheduler="cosine", max_decay_steps="auto")
    file.default(do_eval="valid_file" in file.nodes, validation_steps=100)


def _callbacks(file: Translation) -> None:
    if "callbacks" not in file.nodes:
        return
    for callback in file.nodes["callbacks"].items:
        keys = dict(callback.children)
        kind = keys.pop("type", None)
        if not kind or not isinstance(kind.value, str):
            file.problem("callbacks", "a callback needs a type. Write - type: MFLossMonitor.", callback)
            continue
        name = f"callbacks[].{kind.text}"
        file.read(name, kind)
        if name in KEY_RULES:
            for key, node in keys.items():
                file.read(f"{name}.{key}", node)
    if "callbacks[].CheckpointMonitor" in file.nodes:
        file.default(keep_checkpoint_max=5)
    if "callbacks[].SummaryMonitor" in file.nodes:
        file.default(tensorboard_dir=f"{file.get('output_dir', 'output')}/summary")


def _weights(file: Translation) -> bool:
    """Returns whether the file names weights, which then bring their architecture."""
    names = ["load_checkpoint", "pretrained_model_dir", MODEL + "checkpoint_name_or_path"]
    resumes = file.get("resume_training", False)
    output = locate(file.get("output_dir", "output"), file.folders).resolve()
    if resumes:  # a run that resumes from its own output_dir may have saved nothing yet
        names = [name for name in names if locate(file.get(name, ""), file.folders).resolve() != output]
    name = file.first(*names)
    path = file.get(name, "")
    if name and path.endswith(".ckpt"):
        file.problem(name, "refused, because MindSpore's weights are not read. Name the model's Hugging Face folder.")
    elif name == "load_checkpoint" and resumes and (locate(path, file.folders) / "training.json").exists():
        file.set("init_checkpoint", path, name)
    else:
        file.copy("resume_training", "resume_training")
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
                paths = [path for item in file.nodes[name].items for path in file.data_files(item.text, *splits)]
                for target in targets:
                    file.set(target, "\n".join(paths), name, is_implied=True)
    for name in ("data_loader.shuffle", "drop_remainder", "repeat"):
        file.skip(f"eval_dataset.{name}", "every row is evaluated once")
    if not file.get("train_dataset.data_loader.shuffle", True):
        file.set("sort_pool_size", 0, "train_dataset.data_loader.shuffle")
    file.copy("drop_remainder", "train_dataset.drop_remainder")
    epochs = file.get("runner_config.epochs", 1) * file.get("train_dataset.repeat", 1)
    for name in ("train_dataset.repeat", "runner_config.epochs"):
        if name in file.nodes:
            file.set("num_epochs", epochs, name)
    size = file.first(
        "runner_config.batch_size", "train_dataset.batch_size", "eval_dataset.batch_size", MODEL + "batch_size"
    )
    file.copy("batch_size", size or "")
    file.default(batch_size=1)
    return int(file.get(size, 1))


def _optimizer(file: Translation, examples_at_once: int) -> None:
    if rate := file.first("lr_schedule.learning_rate", "optimizer.learning_rate"):
        file.copy("learning_rate", rate)
        if file.get("lr_scale", False):
            factor = file.get("lr_scale_factor", 0.0) or 256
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
    elif any(name.startswith("runner_wrapper.") for name in file.nodes):
        # A file's own runner_wrapper replaces the whole default one, which clips.
        file.skip("runner_wrapper.max_grad_norm", "use_clip_grad is not set")
        file.default(max_grad_norm=0)
    else:
        file.default(max_grad_norm=1.0, amp_loss_scaling=65536)
    if (name := "runner_wrapper.scale_sense") in file.nodes:
        file.copy("amp_loss_scaling", name)
        file.set("use_dynamic_loss_scaling", False, name)
    if not file.get("layer_scale", False):
        file.default(layer_scale=False)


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
