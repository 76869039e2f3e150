"""MindSpore Transformers' parallelism, recomputation and swapping."""

from knover.compat.mindformers.model_keys import MODEL
from knover.compat.translation import Translation

_DATA, _MODEL, _PIPELINE, _CONTEXT, _EXPERT, _MICRO_BATCHES = (
    f"parallel_config.{name}"
    for name in (
        "data_parallel",
        "model_parallel",
        "pipeline_stage",
        "context_parallel",
        "expert_parallel",
        "micro_batch_num",
    )
)
_SHARDED = "parallel.enable_parallel_optimizer"
_SHARD_SIZE = "parallel.parallel_optimizer_config.optimizer_weight_shard_size"
_STAGE_KEYS = (_MICRO_BATCHES, MODEL + "layers_per_stage", MODEL + "offset")


def translate_ranks(file: Translation) -> int:
    """Returns the number of ranks."""
    if not file.get("use_parallel", False):
        for name in (_DATA, _MODEL, _PIPELINE, _CONTEXT, _EXPERT, _SHARDED, _SHARD_SIZE, *_STAGE_KEYS):
            file.skip(name, "use_parallel is not set")
        return 1
    replicas = file.get(_DATA, 1)
    ranks = replicas * file.get(_MODEL, 1)
    file.copy("mp_degree", _MODEL)
    file.copy("dp_degree", _DATA)
    if file.get("run_mode", "train") not in ("train", "finetune"):
        for name in (_PIPELINE, _CONTEXT, _EXPERT, *_STAGE_KEYS):
            file.skip(name, "only training reads it")
    else:
        ranks *= file.get(_PIPELINE, 1) * file.get(_CONTEXT, 1)
        file.copy("cp_degree", _CONTEXT)
        file.copy("ep_degree", _EXPERT)
        _pipeline(file)
        if file.get(_SHARDED, False) and replicas > 1:
            shards = file.get(_SHARD_SIZE, 0)
            if shards <= 0:
                shards = replicas
            file.set("use_sharding", True, _SHARDED)
            file.set("sharding_degree", shards, _SHARDED)
            file.set("dp_degree", max(replicas // shards, 1), _SHARDED)
    file.set("nproc_per_node", ranks, "use_parallel")
    return int(ranks)


def _pipeline(file: Translation) -> None:
    num_stages = file.get(_PIPELINE, 1)
    if num_stages == 1:
        for name in _STAGE_KEYS:
            file.skip(name, "there is one pipeline stage")
        return
    file.copy("pp_degree", _PIPELINE)
    file.copy("gradient_accumulation_steps", _MICRO_BATCHES, "runner_config.gradient_accumulation_steps")
    key = file.first(MODEL + "layers_per_stage", MODEL + "offset")
    if not key:
        return
    with file.reading(key):
        items = file.nodes[key].items
        if not all(isinstance(item.value, str) and item.value.lstrip("+-").isdecimal() for item in items):
            raise ValueError("expected one whole number for each stage. Stages are not interleaved, so add up lists.")
        numbers = [int(item.text) for item in items]
        if key.endswith("layers_per_stage"):
            file.set("layers_per_stage", ",".join(map(str, numbers)), key)
        elif any(numbers):
            offsets = numbers * num_stages if len(numbers) == 1 else numbers
            file.set("layers_per_stage", ",".join(f"{offset:+d}" for offset in offsets), key)


def translate_recomputation(file: Translation) -> None:
    whole, selected = "recompute_config.recompute", "recompute_config.select_recompute"
    if whole in file.nodes and isinstance(file.nodes[whole].value, list):
        counts = file.get_list(whole)  # of layers, in each stage
        if counts and all(count.isdecimal() for count in counts):
            most = max(map(int, counts))
            file.set("use_recompute", most > 0, whole)
            file.set("recompute_layers", most, whole)
            if len(set(counts)) > 1:
                file.note(f"{whole}: every stage recomputes up to {most} layers, which changes no result.")
        elif counts:
            file.problem(whole, "expected true, false, or a number of layers for each stage.")
    else:
        file.copy("use_recompute", whole)
    if selected in file.nodes and isinstance(file.nodes[selected].value, list):
        file.problem(selected, "refused, because MindSpore's operators have no match here. Set it to true.")
    else:
        file.copy("recompute_attention", selected)


def translate_swapping(file: Translation) -> None:
    switch, lists = "swap_config.swap", ("swap_config.layer_swap", "swap_config.op_swap")
    if not file.get(switch, False):
        for name in lists:
            file.skip(name, "swap is off")
        return
    file.set("activation_offloading", True, switch)
    layers: list[str] = []
    for name in (name for name in lists if name in file.nodes):
        with file.reading(name):
            for entry in file.nodes[name].items:
                if "layers" not in entry.children:
                    raise ValueError("each entry needs its layers, as in - layers: [0, 3].")
                layers += [item.text for item in entry.children["layers"].items]
            if "true" not in map(str.lower, layers):  # true stands for all of them
                file.set("offload_layers", ",".join(dict.fromkeys(layers)), name)
