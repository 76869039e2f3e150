"""Prints the memory table of docs/distributed.md. Usage: python -m tools.memory_table"""

import json
from pathlib import Path

from knover.config.degrees import Degrees
from knover.config.model_config import ModelConfig
from knover.config.training_options import StepOptions
from knover.runtime import device

PACKAGE = Path(__file__).resolve().parents[1] / "package" / "dialog_en"
PLATO_XL = {"hidden_size": 3072, "num_hidden_layers": 72, "num_attention_heads": 32, "inner_hidden_size": 18432}
TRAINING = {
    "data parallel, or one rank": Degrees(),
    "`sharding_degree=8`": Degrees(sharding=8),
    "the same with `shard_weights`": Degrees(sharding=8, shards_weights=True),
    "`mp_degree=8`": Degrees(mp=8),
    "`sharding_degree=2 mp_degree=4`": Degrees(sharding=2, mp=4),
}
INFERENCE = {"one rank": Degrees(), "`mp_degree=2`": Degrees(mp=2), "`mp_degree=8`": Degrees(mp=8)}
TOKENS = 8192


def table() -> str:
    import paddle

    from knover.models.unified_transformer import UnifiedTransformer
    from knover.parallel.memory import training_activations, weight_memory

    keys = {name: json.loads((PACKAGE / f"{name}.json").read_text()) for name in ("24L", "32L")}
    keys["11B"] = keys["24L"] | PLATO_XL
    with paddle.LazyGuard():
        models = [UnifiedTransformer(ModelConfig(**shape), None, None) for shape in keys.values()]
    rows = {
        f"Training: {name}": [sum(weight_memory(model, layout, StepOptions())) for model in models]
        for name, layout in TRAINING.items()
    }
    for name, recomputes in (("Add: activations", False), ("or, with `use_recompute`", True)):
        options = StepOptions(use_recompute=recomputes)
        rows[name] = [training_activations(model, Degrees(), options, TOKENS) for model in models]
    for name, layout in INFERENCE.items():
        rows[f"Inference: {name}"] = [weight_memory(model, layout, StepOptions()).weights for model in models]
    lines = [["GiB on each rank", *keys], ["---"] * 4]
    lines += [[name, *(f"{size / 2**30:.1f}" for size in sizes)] for name, sizes in rows.items()]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


if __name__ == "__main__":
    device.start()
    print(table())
