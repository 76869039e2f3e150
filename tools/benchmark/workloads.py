"""The work that every contender of the speed benchmark does, and the files that it needs."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
LARGE = json.loads((ROOT / "package" / "dialog_en" / "24L.json").read_text())
SMALL = LARGE | {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_MODELS = {"greedy": CHAT_MODEL, "greedy_360m": "HuggingFaceTB/SmolLM2-360M-Instruct"}

CONTEXT_TOKENS, CANDIDATES, REPLY_TOKENS, TOP_K, BEAMS, GREEDY_TOKENS = 128, 20, 24, 5, 10, 64
LORA_RANK = 16

Round = Callable[[int], None]
"""Does a row's work once. The argument seeds its input, so no cache can serve a later round."""


@dataclass(frozen=True)
class Training:
    batch_tokens: int
    steps: int
    """In a round."""


TRAININGS = {"train": Training(4096, 8), "lora": Training(1024, 2)}


@dataclass(frozen=True)
class Files:
    folder: Path
    dailydialog: Path | None

    def batches(self, work: str) -> Path:
        """The token ids and labels of our batches, for the peer."""
        return self.folder / f"{work}_batches.json"


def random_ids(seed: int, count: int) -> list[int]:
    ids: list[int] = np.random.default_rng(seed).integers(10, 1000, count).tolist()
    return ids


def needed_flop(work: str) -> float | None:
    """Products that cannot be avoided. The last layer owes most rows only their keys and values."""
    width, layers, vocabulary = LARGE["hidden_size"], LARGE["num_hidden_layers"], LARGE["vocab_size"]

    def encode(tokens: int) -> float:
        all_but_last = (layers - 1) * tokens * (24 * width**2 + 4 * tokens * width)
        return float(all_but_last + tokens * 4 * width**2 + 20 * width**2)

    def decode(rows: int) -> float:
        body = layers * (24 * width**2 + 4 * (CONTEXT_TOKENS + REPLY_TOKENS / 2) * width)
        return float(rows * ((REPLY_TOKENS - 1) * body + REPLY_TOKENS * 2 * width * (width + vocabulary)))

    return {
        "sample": encode(CONTEXT_TOKENS) + decode(CANDIDATES),
        "beam": encode(CONTEXT_TOKENS) + decode(BEAMS),
        "rerank": CANDIDATES * encode(CONTEXT_TOKENS + REPLY_TOKENS),
        "plato": CANDIDATES * encode(CONTEXT_TOKENS + 1) + decode(CANDIDATES),
    }.get(work)


def process_mb(pid: int, field: str = "VmHWM") -> float:
    """A process's peak resident memory, or with VmRSS its present one."""
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kilobytes) / 1024
