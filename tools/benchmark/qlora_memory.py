"""Peak memory of a training job that takes one LoRA step on a 4-bit model of Qwen2.5-7B's shape, loading included.

The model has random weights. It is written to a temporary folder, which needs 16 GB.

Usage: python -m tools.benchmark.qlora_memory [FLAGS FOR THE JOB]
"""

import json
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from knover.checkpoint.hugging_face.hub import find_on_hub
from tools.benchmark.workloads import CHAT_MODEL, LORA_RANK

MOST_GB = 9
TOKENS = 256
LAYERS, HIDDEN, INNER, KEYS, VOCABULARY = 28, 3584, 18944, 512, 152064
CONFIG = {
    "model_type": "qwen2",
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": False,
}
LAYER_SHAPES = {
    "input_layernorm.weight": (HIDDEN,),
    "post_attention_layernorm.weight": (HIDDEN,),
    "self_attn.q_proj.weight": (HIDDEN, HIDDEN),
    "self_attn.q_proj.bias": (HIDDEN,),
    "self_attn.k_proj.weight": (KEYS, HIDDEN),
    "self_attn.k_proj.bias": (KEYS,),
    "self_attn.v_proj.weight": (KEYS, HIDDEN),
    "self_attn.v_proj.bias": (KEYS,),
    "self_attn.o_proj.weight": (HIDDEN, HIDDEN),
    "mlp.gate_proj.weight": (INNER, HIDDEN),
    "mlp.up_proj.weight": (INNER, HIDDEN),
    "mlp.down_proj.weight": (HIDDEN, INNER),
}


def random_weight(shape: tuple[int, ...]) -> NDArray[Any]:
    """A repeated run of normal draws: memory does not depend on the values, and this is quick."""
    draws = np.random.default_rng(shape).normal(0, 0.02, 1_000_003).astype(ml_dtypes.bfloat16)
    return np.resize(draws, shape)


def write_model(folder: Path) -> None:
    """In bfloat16 shards, as on the hub. Any chat tokenizer will do."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(find_on_hub(CHAT_MODEL).folder / name, folder / name)
    shards: list[dict[str, tuple[int, ...]]] = [
        {"model.embed_tokens.weight": (VOCABULARY, HIDDEN), "model.norm.weight": (HIDDEN,)},
        {"lm_head.weight": (VOCABULARY, HIDDEN)},
    ]
    for layer in range(LAYERS):
        shards.append({f"model.layers.{layer}.{name}": shape for name, shape in LAYER_SHAPES.items()})
    weight_map: dict[str, str] = {}
    for number, shapes in enumerate(shards):
        file = f"model-{number:05}.safetensors"
        safetensors.numpy.save_file({name: random_weight(shape) for name, shape in shapes.items()}, folder / file)
        weight_map |= dict.fromkeys(shapes, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def main(*more_flags: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(folder / "model")
        # The reply is cut to its budget, so the labels alone fill TOKENS, and the prompt comes on top.
        (folder / "row.tsv").write_text("src\ttgt\nHi!\t" + " ".join(["word"] * 2 * TOKENS) + "\n")
        options = {
            "init_params": folder / "model",
            "train_file": folder / "row.tsv",
            "save_path": folder / "output",
            "load_in_4bit": True,
            "lora_rank": LORA_RANK,
            "use_recompute": True,
            "max_src_len": 48,
            "max_knowledge_len": 0,
            "max_tgt_len": TOKENS,
            "in_tokens": False,
            "batch_size": 1,
            "max_steps": 1,
            "log_steps": 1,
            "do_eval": False,
        }
        command = [
            sys.executable,
            "-m",
            "knover.scripts.train",
            *(f"--{key}={value}" for key, value in options.items()),
        ]
        command += more_flags
        dry_run = subprocess.run([*command, "--dry_run=true"], check=True, capture_output=True, text=True)
        print(dry_run.stdout[dry_run.stdout.rindex("The model, ") :], flush=True)
        subprocess.run(command, check=True)
    peak_gb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    print(f"Peak memory of the job: {peak_gb:.2f} GB")
    sys.exit(peak_gb > MOST_GB)


if __name__ == "__main__":
    main(*sys.argv[1:])
