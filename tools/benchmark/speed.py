"""Speed beside CTranslate2 and transformers, on the same shapes and threads. Needs requirements-benchmark.txt.

Each contender has its own process. They take turns, round after round, so that a noisy machine slows all alike.
"""

import argparse
import json
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from knover.runtime.device import usable_cores
from tools.benchmark import ours, peers
from tools.benchmark import workloads as w

PEAK = "peak"
_DECODERS = (
    "knover",
    "knover int8",
    "ctranslate2 float32",
    "ctranslate2 float32 mkl",
    "ctranslate2 int8",
    "transformers",
)
CONTENDERS = {
    "sample": (*_DECODERS, "knover paddle"),
    "beam": _DECODERS,
    "greedy": _DECODERS,
    "rerank": ("knover", "knover onnx"),
    "plato": ("knover", "knover paddle"),
    "plato_reply": ("knover", "knover samples"),
    "train": ("knover", "transformers"),
    "lora": ("knover", "transformers"),
}
_PEAK_SIZE, _PEAK_PRODUCTS = 2048, 12
_SETTLING_SECONDS = 0.3  # a thread pool spins for a while after its work

_round: w.Round


def _start_peak(*_: object) -> w.Round:
    """NumPy's large square product is the fastest that any of these libraries reaches."""
    matrix = np.ones((_PEAK_SIZE, _PEAK_SIZE), np.float32)
    product = np.empty_like(matrix)

    def multiply(_seed: int) -> None:
        for _ in range(_PEAK_PRODUCTS):
            np.matmul(matrix, matrix, out=product)

    return multiply


def load(contender: str, work: str, files: w.Files) -> None:
    global _round
    library, _, variant = contender.partition(" ")
    starters: dict[str, Callable[[str, str, w.Files], w.Round]] = {
        "knover": ours.start,
        "ctranslate2": peers.start_ctranslate2,
        "transformers": peers.start_transformers,
        PEAK: _start_peak,
    }
    _round = starters[library](work, variant, files)
    _round(0)


def timed(seed: int) -> tuple[float, float]:
    """Seconds, and the process's peak MB."""
    time.sleep(_SETTLING_SECONDS)
    began = time.perf_counter()
    _round(seed)
    return time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


@contextmanager
def own_process() -> Iterator[ProcessPoolExecutor]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.dup2, (2, 1)) as process:
        yield process


def measure(work: str, contenders: list[str], files: w.Files, rounds: int) -> None:
    for prepare, subject in (
        (ours.prepare, work),
        (peers.prepare, work),
        (ours.prepare, "sample" * (work in ("rerank", "plato_reply"))),
    ):
        with own_process() as process:
            process.submit(prepare, subject, files).result()
    with ExitStack() as stack:
        processes = {name: stack.enter_context(own_process()) for name in (*contenders, PEAK)}
        for name, process in processes.items():
            process.submit(load, name, work, files).result()
        results = [
            {name: process.submit(timed, seed).result() for name, process in processes.items()}
            for seed in range(1, rounds + 1)
        ]
    seconds = {name: statistics.median(result[name][0] for result in results) for name in processes}
    peak = 2 * _PEAK_SIZE**3 * _PEAK_PRODUCTS / seconds.pop(PEAK)
    flop = w.needed_flop(work)
    for name, median in seconds.items():
        ours_name = "knover int8" if name.endswith("int8") else "knover"
        ratio = f"{median / seconds[ours_name]:.2f}" if name != ours_name and ours_name in seconds else ""
        rate = ""
        if flop and not name.endswith("int8"):
            rate = f"{flop / median / peak:.0%} of {peak / 1e9:.0f} GFLOP/s"
        if work in w.TRAININGS:
            tokens = sum(len(row) for batch in json.loads(files.batches(work).read_text()) for row in batch)
            rate = f"{tokens / median:,.0f} tokens/s"
        print(f"| {work} | {name} | {median:.2f} | {ratio} | {rate} | {results[-1][name][1]:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=list(CONTENDERS), help=f"some of {', '.join(CONTENDERS)}")
    parser.add_argument("--dailydialog", type=Path, help="the folder with train.tsv.gz and valid.tsv.gz")
    parser.add_argument("--folder", type=Path, help="keeps the models between runs; they take 15 GB")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--without", nargs="+", default=[], help="leaves out contenders whose names have these words")
    arguments = parser.parse_args()
    if unknown := set(arguments.works) - set(CONTENDERS):
        parser.error(f"there is no work named {', '.join(unknown)}")
    if set(arguments.works) & set(w.TRAININGS) and not arguments.dailydialog:
        parser.error("train and lora need --dailydialog")
    with tempfile.TemporaryDirectory() as scratch:
        files = w.Files(arguments.folder or Path(scratch), arguments.dailydialog)
        files.folder.mkdir(parents=True, exist_ok=True)
        os.environ["KNOVER_CACHE"] = str(files.folder / "cache")
        print(f"{usable_cores()} threads, median of {arguments.rounds} rounds.\n")
        print("| Work | Contender | Seconds | Times ours | Rate | Peak MB |\n|---|---|---|---|---|---|", flush=True)
        for work in arguments.works:
            contenders = [name for name in CONTENDERS[work] if not set(name.split()) & set(arguments.without)]
            measure(work, contenders, files, arguments.rounds)


if __name__ == "__main__":
    main()
