"""Prints the memory table of docs/distributed.md. Usage: python -m tools.memory_table"""

import json
from pathlib import Path
from typing import Any

from knover.config.degrees import Degrees
from knover.config.model_config import CAUSAL_DECODER, ModelConfig
from knover.config.stages import plan_stages
from knover.config.training_options import StepOptions
from knover.runtime import device

PACKAGE = Path(__file__).resolve().parents[1] / "package" / "dialog_en"
PLATO_XL = {"hidden_size": 3072, "num_hidden_layers": 72, "num_attention_heads": 32, "inner_hidden_size": 18432}
LLAMA_3_70B = CAUSAL_DECODER | {
    "vocab_size": 128256,
    "hidden_size": 8192,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "inner_hidden_size": 28672,
    "max_position_embeddings": 8192,
    "position_type": "rotary",
    "norm_type": "rms_norm",
    "hidden_act": "silu",
    "gated_mlp": True,
    "weight_sharing": False,
    "hidden_dropout_prob": 0,
    "attention_probs_dropout_prob": 0,
    "initializer_range": 0.02,
}
MIXTRAL = LLAMA_3_70B | {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "inner_hidden_size": 14336,
    "expert_hidden_size": 14336,
    "num_experts": 8,
    "num_experts_per_token": 2,
}
TRAINING = {
    "data parallel, or one rank": Degrees(),
    "`sharding_degree=8`": Degrees(sharding=8),
    "the same with `shard_weights`": Degrees(sharding=8, shards_weights=True),
    "`mp_degree=8`": Degrees(mp=8),
    "`pp_degree=8`": Degrees(pp=8),
    "`ep_degree=8`": Degrees(dp=8, ep=8),
    "`sharding_degree=2 mp_degree=4`": Degrees(sharding=2, mp=4),
    "`pp_degree=8 mp_degree=8`, on 64 ranks": Degrees(pp=8, mp=8),
}
ACTIVATIONS = {
    "Add: activations": (Degrees(), False),
    "or, with `cp_degree=8`": (Degrees(cp=8), False),
    "or, with `use_recompute`": (Degrees(), True),
    "or, with that and `cp_degree=8`": (Degrees(cp=8), True),
    "or, with that and `pp_degree=8 mp_degree=8`": (Degrees(pp=8, mp=8), True),
}
INFERENCE = {"one rank": Degrees(), "`mp_degree=2`": Degrees(mp=2), "`mp_degree=8`": Degrees(mp=8)}
TOKENS, MICRO_BATCHES = 8192, 8


def column(model: Any) -> dict[str, float | None]:
    """In a pipeline, each figure is that of the stage that needs the most."""
    from knover.parallel.memory import training_activations, weight_memory

    sizes: dict[str, float | None] = {}
    for name, layout in TRAINING.items():
        stages = plan_stages(model.config, layout.pp)
        most = max(sum(weight_memory(model, layout, StepOptions(), stage)) for stage in stages)
        sizes[f"Training: {name}"] = most if layout.ep == 1 or model.config.num_experts else None
    for name, (layout, recomputes) in ACTIVATIONS.items():
        options = StepOptions(use_recompute=recomputes, gradient_accumulation_steps=MICRO_BATCHES)
        first_stage = plan_stages(model.config, layout.pp)[0]
        sizes[name] = training_activations(model, layout, options, TOKENS, is_on_gpu=True, stage=first_stage)
    for name, layout in INFERENCE.items():
        sizes[f"Inference: {name}"] = weight_memory(model, layout, StepOptions()).weights
    return sizes


def table() -> str:
    import paddle

    from knover.models.unified_transformer import UnifiedTransformer

    keys = {name: json.loads((PACKAGE / f"{name}.json").read_text()) for name in ("24L", "32L")}
    keys |= {"11B": keys["24L"] | PLATO_XL, "8x7B": MIXTRAL, "70B": LLAMA_3_70B}
    with paddle.LazyGuard():
        models = [UnifiedTransformer(ModelConfig(**shape), None, None) for shape in keys.values()]
    columns = [column(model) for model in models]
    lines = [["GiB on each rank", *keys], ["---"] * (1 + len(keys))]
    for name in columns[0]:
        sizes = [each[name] for each in columns]
        lines.append([name, *("" if size is None else f"{size / 2**30:,.1f}" for size in sizes)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


if __name__ == "__main__":
    device.start()
    print(table())
