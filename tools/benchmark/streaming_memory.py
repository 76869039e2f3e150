"""Peak memory of one epoch through job.sh, on 100,000 and on 1,000,000 distinct rows.

Usage: python tools/benchmark/streaming_memory.py
The model is tiny, so that the data stream's share of the memory is as large as it can be.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SIZES = (100_000, 1_000_000)
MOST_GROWTH = 0.10


def write_rows(path: Path, count: int) -> None:
    """Every turn is new, so that no cache can make the data look smaller than it is."""
    rng = random.Random(0)
    words = sorted(set((ROOT / "data" / "example" / "dialogues.txt").read_text().split()))

    def turn() -> str:
        return " ".join(rng.choices(words, k=rng.randint(2, 5)))

    with path.open("w") as file:
        file.write("src\ttgt\n")
        file.writelines(f"{row} {turn()} [SEP] {turn()}\t{turn()}\n" for row in range(count))


def peak_megabytes(folder: Path, rows: int) -> float:
    write_rows(folder / "rows.tsv", rows)
    tiny = {"hidden_size": 8, "inner_hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    (folder / "tiny.json").write_text(json.dumps(json.loads((ROOT / "package/demo/small.json").read_text()) | tiny))
    overrides = {
        "demo_dir": folder,
        "config_path": folder / "tiny.json",
        "train_file": folder / "rows.tsv",
        "batch_size": 8192,
        "max_src_len": 128,
        "num_epochs": 1,
        "max_steps": 0,
        "lr_scheduler": "constant",
    }
    command = [ROOT / "scripts/local/job.sh", ROOT / "package/demo/train.conf"]
    job = subprocess.Popen(
        [*command, *(f"{name}={value}" for name, value in overrides.items())], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(job.pid, 0)
    if status or f"read {rows:,} rows" not in (folder / "generator/log/workerlog.0").read_text():
        sys.exit("The job did not read all its rows.")
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    peaks = []
    for rows in SIZES:
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            peaks.append(peak_megabytes(Path(folder), rows))
        print(f"{rows:>9,} rows: peak {peaks[-1]:.0f} MB, {time.monotonic() - began:.0f} s", flush=True)
    growth = peaks[1] / peaks[0] - 1
    print(f"Growth: {growth:+.1%} (target: under {MOST_GROWTH:.0%})")
    sys.exit(growth >= MOST_GROWTH)


if __name__ == "__main__":
    main()
