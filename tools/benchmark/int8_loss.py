"""What int8 costs in reply loss, on every n-th row of a TSV file.

Usage: python -m tools.benchmark.int8_loss FILE [N [INIT_PARAMS]]
"""

import json
import sys
import tempfile
from pathlib import Path

from knover.common.reading import read_entries
from knover.launch.main import main as run_job
from tools.benchmark.workloads import CHAT_MODEL

MOST_INCREASE = 0.02


def main(file: str, every: str = "1", model: str = CHAT_MODEL) -> None:
    header, *rows = (line for _, line in read_entries(Path(file)))
    losses = []
    with tempfile.TemporaryDirectory() as folder:
        sample = Path(folder, "rows.tsv")
        sample.write_text("\n".join([header, *rows[:: int(every)]]), encoding="utf-8")
        for quantization in ("none", "int8"):
            options = {"init_params": model, "eval_file": sample, "quantization": quantization, "save_path": folder}
            flags = [f"--{name}={value}" for name, value in options.items()]
            assert run_job("evaluate", [*flags, "--in_tokens=true", "--batch_size=512"]) == 0
            losses.append(json.loads(Path(folder, "evaluation.json").read_text())["lm_loss"])
    increase = losses[1] / losses[0] - 1
    print(f"{len(rows[:: int(every)])} rows: float32 {losses[0]:.4f}, int8 {losses[1]:.4f}, {increase:+.2%}")
    sys.exit(increase > MOST_INCREASE)


if __name__ == "__main__":
    main(*sys.argv[1:])
