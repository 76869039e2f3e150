"""SmolLM2-360M beside llama.cpp, on the same threads. The two take turns, and each figure is a median.

Usage: python -m tools.benchmark.beside_llama_cpp FOLDER [reply] [start] [clients]
FOLDER keeps the converted models. llama_cpp.py says how to build the peer.
"""

import compileall
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from tools.benchmark import llama_cpp, server, speed
from tools.benchmark import workloads as w

WORK, ROUNDS = "greedy_360m", 3
MODEL = w.CHAT_MODELS[WORK]
PRECISIONS = {"knover": "F32", "knover int8": "Q8_0", "knover int4": "Q4_0"}
ONE_SHORT_CHAT = ("--parallel", "1", "--ctx-size", "512")


def reply(folder: Path) -> None:
    """128 tokens in and 64 greedy tokens out. Each round has other tokens, so no cache can serve it."""
    for ours, theirs in PRECISIONS.items():
        gguf = llama_cpp.gguf_file(MODEL, theirs, folder)
        with speed.own_process() as process, llama_cpp.Server(gguf, ONE_SHORT_CHAT) as peer:
            process.submit(speed.load, ours, WORK, w.Files(folder, None)).result()
            _peers_reply(peer, 0)
            rounds = [
                (process.submit(speed.timed, seed).result()[0], _peers_reply(peer, seed))
                for seed in range(1, ROUNDS + 1)
            ]
        _report(f"seconds for a reply, {ours} and {theirs}", rounds)


def start(folder: Path) -> None:
    """Until `knover chat` asks for a turn, and until llama-server is healthy. Peak memory is after one reply."""
    gguf = llama_cpp.gguf_file(MODEL, "Q8_0", folder)
    compileall.compile_dir(w.ROOT / "knover", quiet=1)  # as pip does
    _our_chat()  # converts the model
    seconds, megabytes = [], []
    for seed in range(ROUNDS):
        our_seconds, our_megabytes = _our_chat()
        with llama_cpp.Server(gguf, ONE_SHORT_CHAT) as peer:
            _peers_reply(peer, seed)
            seconds.append((our_seconds, peer.start_seconds))
            megabytes.append((our_megabytes, peer.peak_mb()))
    _report("seconds to start, 8 bits", seconds)
    _report("peak MB, 8 bits", megabytes)


def clients(folder: Path) -> None:
    """Eight streaming clients, at 8 bits."""
    flags = ["--parallel", str(server.CLIENTS), "--ctx-size", str(512 * server.CLIENTS), "--ignore-eos"]
    with (
        server.serving(MODEL, "--quantization=int8", *server.ENDLESS_REPLIES) as (our_url, _),
        llama_cpp.Server(llama_cpp.gguf_file(MODEL, "Q8_0", folder), flags) as peer,
    ):
        rounds = []
        for first in range(100, 100 * ROUNDS + 1, 100):
            rate = partial(server.tokens_per_second, numbers=range(first, first + 2 * server.CLIENTS))
            rounds.append((rate(our_url, clients=server.CLIENTS), rate(peer.url, clients=server.CLIENTS)))
    _report("tokens/s to eight clients, 8 bits", rounds)


def _peers_reply(peer: llama_cpp.Server, seed: int) -> float:
    body = {"prompt": w.random_ids(seed, w.CONTEXT_TOKENS), "n_predict": w.GREEDY_TOKENS, "ignore_eos": True}
    time.sleep(0.3)  # our threads spin for a while after their work
    began = time.perf_counter()
    answer = peer.post("/completion", body | {"top_k": 1, "cache_prompt": False})
    assert (answer["tokens_evaluated"], answer["tokens_predicted"]) == (w.CONTEXT_TOKENS, w.GREEDY_TOKENS)
    return time.perf_counter() - began


def _our_chat() -> tuple[float, float]:
    """The seconds until it is ready, and its peak MB after a turn of about 128 tokens and a reply of 64."""
    lengths = [f"{bound}_dec_len={w.GREEDY_TOKENS}" for bound in ("min", "max")]
    command = [sys.executable, "-m", "knover", "chat", MODEL, "quantization=int8", *lengths]
    began = time.perf_counter()
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True) as chat:
        assert chat.stdin and chat.stdout
        next(line for line in chat.stdout if line.startswith("Enter [EXIT]"))
        seconds = time.perf_counter() - began
        print(" ".join(["Tell me more."] * 25), "\n/help", file=chat.stdin, flush=True)
        next(line for line in chat.stdout if "take back the last exchange" in line)
        megabytes = w.process_mb(chat.pid)
        chat.communicate()
    return seconds, megabytes


def _report(what: str, rounds: Sequence[tuple[float, float]]) -> None:
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(f"| {what} | {ours:,.2f} | {theirs:,.2f} | {ours / theirs:.2f} |", flush=True)


def main(folder: str, *chosen: str) -> None:
    os.environ["KNOVER_CACHE"] = str(Path(folder, "cache").resolve())
    benchmarks: dict[str, Callable[[Path], None]] = {"reply": reply, "start": start, "clients": clients}
    print("| What | Ours | llama.cpp | Ours over theirs |\n|---|---|---|---|", flush=True)
    for name in chosen or benchmarks:
        benchmarks[name](Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
