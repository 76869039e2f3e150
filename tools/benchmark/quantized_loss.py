"""What an 8-bit and a 4-bit base cost in reply loss, on every n-th row of a TSV file.

Usage: python -m tools.benchmark.quantized_loss FILE [N [INIT_PARAMS]]
"""

import json
import sys
import tempfile
from pathlib import Path

from knover.common.reading import read_entries
from knover.launch.main import main as run_job

MOST_INCREASE = {"load_in_8bit": 0.01, "load_in_4bit": 0.06}


def reply_loss(model: str, rows: Path, *flags: str) -> float:
    options = {"init_params": model, "eval_file": rows, "save_path": rows.parent, "in_tokens": True, "batch_size": 1024}
    if run_job("evaluate", [*(f"--{name}={value}" for name, value in options.items()), *flags]):
        sys.exit("The evaluation failed.")
    loss: float = json.loads((rows.parent / "evaluation.json").read_text())["lm_loss"]
    return loss


def main(file: str, every: str = "1", model: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    header, *rows = (line for _, line in read_entries(Path(file)))
    rows = rows[:: int(every)]
    with tempfile.TemporaryDirectory() as folder:
        sample = Path(folder, "rows.tsv")
        sample.write_text("\n".join([header, *rows]), encoding="utf-8")
        exact = reply_loss(model, sample)
        losses = {option: reply_loss(model, sample, f"--{option}=true") for option in MOST_INCREASE}
    print(f"{len(rows)} rows. float32: {exact:.4f}")
    for option, loss in losses.items():
        print(f"{option}: {loss:.4f}, {loss / exact - 1:+.2%}")
    sys.exit(any(loss / exact - 1 > MOST_INCREASE[option] for option, loss in losses.items()))


if __name__ == "__main__":
    main(*sys.argv[1:])
