"""The dry run's estimate of peak memory, beside the peak of the real job's process.

Usage: python -m tools.benchmark.memory_estimate TSV_FILE [CASE ...]
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from knover.common.reading import read_entries
from tools.benchmark.workloads import CHAT_MODEL, LARGE, LORA_RANK, ROOT, SMALL

MOST_ERROR = 0.2
ROWS = 200


def cases(folder: Path, data: Path) -> dict[str, tuple[str, dict[str, Any]]]:
    """Each case's job and options. Two steps, so that the second meets what the first has left behind."""
    header, *rows = (line for _, line in read_entries(data))
    short_rows, few_rows, long_row = folder / "short.tsv", folder / "few.tsv", folder / "long.tsv"
    short_rows.write_text("\n".join([header, *rows[:ROWS]]), encoding="utf-8")
    few_rows.write_text("\n".join([header, *rows[:8]]), encoding="utf-8")
    long_row.write_text("src\ttgt\nHi!\t" + " ".join(["word"] * 2000) + "\n")
    (folder / "small.json").write_text(json.dumps(SMALL))
    (folder / "medium.json").write_text(json.dumps(LARGE | {"num_hidden_layers": 6}))

    train = {"train_file": short_rows, "do_eval": False, "max_steps": 2, "in_tokens": True}
    new_model = train | {
        "model": "UnifiedTransformer",
        "vocab_path": ROOT / "package" / "dialog_en" / "vocab.txt",
        "spm_model_file": ROOT / "package" / "dialog_en" / "spm.model",
        "config_path": folder / "small.json",
        "batch_size": 8192,
        "lr": 1e-4,
    }
    chat = {"init_params": CHAT_MODEL}
    lora = train | chat | {"lora_rank": LORA_RANK, "batch_size": 1024}
    long_lora = lora | {"train_file": long_row, "max_tgt_len": 2048, "max_steps": 1, "batch_size": 4096}
    infer = chat | {"infer_file": few_rows, "batch_size": 8, "max_dec_len": 16}
    return {
        "4L": ("train", new_model),
        "4L-whole-file": ("train", new_model | {"train_file": data, "batch_size": 1024}),
        "4L-plato": ("train", new_model | {"model": "Plato"}),
        "6L-wide": ("train", new_model | {"config_path": folder / "medium.json", "batch_size": 1024}),
        "full": ("train", lora | {"lora_rank": 0, "batch_size": 512}),
        "lora": ("train", lora),
        "lora-dropout": ("train", lora | {"lora_dropout": 0.05, "weight_dtype": "bfloat16"}),
        "lora-long": ("train", long_lora | {"use_recompute": True}),
        "qlora": ("train", lora | {"load_in_4bit": True, "use_recompute": True}),
        "evaluate": ("evaluate", chat | {"eval_file": few_rows, "load_in_8bit": True}),
        "infer-paddle": ("infer", infer | {"backend": "paddle"}),
        "infer-onnx": ("infer", infer),
        "infer-int8": ("infer", infer | {"quantization": "int8"}),
    }


def estimated_mb(command: list[str]) -> int:
    output = subprocess.run([*command, "--dry_run=true"], check=True, capture_output=True, text=True).stdout
    return int(re.findall(r"memory on each rank +about ([\d,]+) MB", output)[0].replace(",", ""))


def measured_mb(command: list[str]) -> int:
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {' '.join(command)}")
    return usage.ru_maxrss // 1024


def main(data: str, *chosen: str) -> None:
    errors = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for case, (job, options) in cases(folder, Path(data)).items():
            if chosen and case not in chosen:
                continue
            flags = [f"--{key}={value}" for key, value in (options | {"save_path": folder / case}).items()]
            command = [sys.executable, "-m", f"knover.scripts.{job}", *flags]
            estimated, measured = estimated_mb(command), measured_mb(command)
            errors.append(estimated / measured - 1)
            print(f"{case:14} estimated {estimated:6,} MB, measured {measured:6,} MB: {errors[-1]:+.0%}", flush=True)
    sys.exit(max(map(abs, errors)) > MOST_ERROR)


if __name__ == "__main__":
    main(*sys.argv[1:])
