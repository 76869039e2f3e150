"""What each layout saves: the peak memory of the heavier of two ranks, beside that of two data-parallel ranks.

Usage: python -m tools.benchmark.layout_memory [LAYOUT ...]
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from tools.benchmark.workloads import LARGE, ROOT

WIDE = LARGE | {"num_hidden_layers": 6}
MIXTURE = LARGE | {"num_hidden_layers": 2, "num_experts": 8, "expert_hidden_size": 2048}
NARROW = LARGE | {"hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 8, "max_position_embeddings": 4200}
CASES: dict[str, tuple[dict[str, Any], int, list[str]]] = {
    "pipeline": (WIDE, 20, ["--pp_degree=2"]),
    "tensor": (WIDE, 20, ["--mp_degree=2"]),
    "sharding": (WIDE, 20, ["--use_sharding=true", "--shard_weights=true"]),
    "experts": (MIXTURE, 20, ["--ep_degree=2"]),
    "context": (NARROW, 4000, ["--cp_degree=2"]),
}
"""Each layout's model, the words in a row, and its flags. The memory that the layout cuts is most of the model's."""


def peak_mb(folder: Path, shape: dict[str, Any], words: int, layout: list[str]) -> tuple[int, int]:
    """Measured over two steps and a save, and as the dry run estimates it."""
    (folder / "model.json").write_text(json.dumps(shape | {"attention_probs_dropout_prob": 0}))
    (folder / "rows.tsv").write_text("src\ttgt\n" + f"{' '.join(['word'] * words)}\tHello.\n" * 4)
    options = {
        "model": "UnifiedTransformer",
        "config_path": folder / "model.json",
        "vocab_path": ROOT / "package" / "dialog_en" / "vocab.txt",
        "spm_model_file": ROOT / "package" / "dialog_en" / "spm.model",
        "train_file": folder / "rows.tsv",
        "do_eval": False,
        "max_src_len": words + 8,
        "batch_size": 1,
        "max_steps": 2,
        "nproc_per_node": 2,
        "save_path": tempfile.mkdtemp(dir=folder),
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    command = [sys.executable, "-m", "knover.scripts.train", *flags, *layout]
    dry_run = subprocess.run([*command, "--dry_run=true"], check=True, capture_output=True, text=True).stdout
    estimated = int(re.findall(r"memory on each rank +about ([\d,]+) MB", dry_run)[0].replace(",", ""))
    launcher = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(launcher.pid, 0)  # its peak is the largest of its children's
    if status:
        sys.exit(f"This failed: {' '.join(command)}")
    return usage.ru_maxrss // 1024, estimated


def main(*chosen: str) -> None:
    print("| Layout | Data parallel, MB | With it, MB | Ratio | Estimated, MB |\n|---|---|---|---|---|")
    for name in chosen or CASES:
        shape, words, flags = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            plain, _ = peak_mb(Path(folder), shape, words, [])
            divided, estimated = peak_mb(Path(folder), shape, words, flags)
        print(f"| {name} | {plain:,} | {divided:,} | {divided / plain:.2f} | {estimated:,} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
