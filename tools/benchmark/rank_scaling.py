"""Training speed and peak memory of one and two ranks, through job.sh, with the same batches in each step.

Usage: python -m tools.benchmark.rank_scaling TRAIN_FILE
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.benchmark.workloads import LARGE, ROOT

ONE = {"gradient_accumulation_steps": 2}
TWO = {"nproc_per_node": 2}
LAYOUTS: dict[str, dict[str, object]] = {
    "one process, one core": {**ONE, "OMP_NUM_THREADS": 1},
    "one process, two cores": {**ONE},
    "2 ranks, data parallel": {**TWO},
    "2 ranks, `use_sharding`": {**TWO, "use_sharding": "true"},
    "the same with `shard_weights`": {**TWO, "use_sharding": "true", "shard_weights": "true"},
    "2 ranks, `mp_degree=2`": {**TWO, **ONE, "mp_degree": 2},
}
SHAPE = LARGE | {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 6}
STEPS, WARM_UP_STEPS, BATCH_TOKENS = 12, 4, 768


def measure(folder: Path, train_file: str, layout: dict[str, object]) -> tuple[float, float]:
    (folder / "model.json").write_text(json.dumps(SHAPE))
    (folder / "row.tsv").write_text("src\ttgt\nHi!\tHello.\n")
    options = {
        "config_path": folder / "model.json",
        "train_file": os.path.abspath(train_file),
        "valid_file": folder / "row.tsv",
        "demo_dir": folder,
        "batch_size": BATCH_TOKENS,
        "sort_pool_size": 1024,
        "max_steps": STEPS,
        "log_steps": 1,
        "save_checkpoint": "false",
        **layout,
    }
    command = [ROOT / "scripts/local/job.sh", ROOT / "package/demo/train.conf"]
    subprocess.run([*command, *(f"{name}={value}" for name, value in options.items())], check=True, stdout=sys.stderr)
    steps = [json.loads(line) for line in (folder / "generator/metrics.jsonl").read_text().splitlines()][
        WARM_UP_STEPS:STEPS
    ]
    return statistics.median(step["tokens_per_second"] for step in steps), steps[-1]["peak_memory_mb"]


def main(train_file: str) -> None:
    print("| Layout | Tokens a second | Times one core | Rank 0's peak MB |\n|---|---|---|---|")
    speeds = []
    for name, layout in LAYOUTS.items():
        with tempfile.TemporaryDirectory() as folder:
            speed, memory = measure(Path(folder), train_file, layout)
        speeds.append(speed)
        print(f"| {name} | {speed:,.0f} | {speed / speeds[0]:.2f} | {memory:,.0f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
