"""What int8 and int4 cost in reply loss, on every n-th row of a TSV file.

Usage: python -m tools.benchmark.int8_loss FILE [N [INIT_PARAMS [GGUF_FILE]]]

A GGUF file of the same model, such as llama.cpp's Q4_0, is scored too. transformers turns its weights into float32,
so its figure leaves out the rounding of activations, which ours include.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from knover.checkpoint.hugging_face.hub import find_on_hub
from knover.common.reading import read_entries
from knover.launch.main import main as run_job
from tools.benchmark.workloads import CHAT_MODEL

MOST_INCREASE = 0.02


def dequantized(gguf: Path, model: str, folder: Path) -> Path:
    """A model folder with the GGUF file's weights, and the original's config and tokenizer."""
    import transformers
    from safetensors.torch import save_file

    network: Any = transformers.AutoModelForCausalLM.from_pretrained(gguf.parent, gguf_file=gguf.name, dtype="float32")
    folder.mkdir()
    weights = {name: weight.detach() for name, weight in network.named_parameters()}
    save_file(weights, folder / "model.safetensors")  # save_pretrained refuses a model that came from a GGUF file
    for file in (Path(model) if Path(model).is_dir() else find_on_hub(model).folder).glob("*.json"):
        shutil.copyfile(file, folder / file.name)
    return folder


def main(file: str, every: str = "1", model: str = CHAT_MODEL, gguf: str = "") -> None:
    header, *rows = (line for _, line in read_entries(Path(file)))
    losses = {}
    with tempfile.TemporaryDirectory() as folder:
        sample = Path(folder, "rows.tsv")
        sample.write_text("\n".join([header, *rows[:: int(every)]]), encoding="utf-8")
        cases = {"float32": (model, "none"), "int8": (model, "int8"), "int4": (model, "int4")}
        if gguf:
            cases[Path(gguf).name] = (str(dequantized(Path(gguf), model, Path(folder, "peer"))), "none")
        for name, (weights, quantization) in cases.items():
            options = {"init_params": weights, "eval_file": sample, "quantization": quantization, "save_path": folder}
            flags = [f"--{name}={value}" for name, value in options.items()]
            assert run_job("evaluate", [*flags, "--in_tokens=true", "--batch_size=512"]) == 0
            losses[name] = json.loads(Path(folder, "evaluation.json").read_text())["lm_loss"]
    for name, loss in losses.items():
        print(f"{len(rows[:: int(every)])} rows, {name}: {loss:.4f}, {loss / losses['float32'] - 1:+.2%}")
    sys.exit(losses["int8"] / losses["float32"] - 1 > MOST_INCREASE)


if __name__ == "__main__":
    main(*sys.argv[1:])
