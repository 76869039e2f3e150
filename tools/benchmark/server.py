"""The server's throughput with one client and with eight, and its memory over 2,000 requests.

Usage: python -m tools.benchmark.server throughput [MODEL]
       python -m tools.benchmark.server memory MODEL
"""

import json
import re
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tools.benchmark.workloads import ROOT

CLIENTS, ROUNDS, REQUESTS_EACH, TOKENS = 8, 3, 3, 64
LEAST_SPEEDUP, MOST_GROWTH = 3, 0.05
TURNS = [line for line in (ROOT / "data" / "example" / "dialogues.txt").read_text().splitlines() if line]
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def serving(model: str, *flags: str) -> Iterator[tuple[str, int]]:
    """Its URL and its process id."""
    command = [sys.executable, "-m", "knover.scripts.run_server", f"--init_params={model}", "--port=0"]
    command += ["--log_requests=false", *flags]  # nothing reads the pipe
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=ROOT) as server:
        assert server.stderr
        try:
            yield next(found[1] for line in server.stderr if (found := re.match(r"Serving on (\S+)", line))), server.pid
        finally:
            server.terminate()
            server.communicate()


def tokens_per_second(url: str, numbers: Iterable[int], clients: int) -> float:
    """Each request is another three turns, streamed. Lengths differ, so requests join and leave at different steps."""

    def ask(number: int) -> int:
        turns = [f"{TURNS[(3 * number + index) % len(TURNS)]} {number}" for index in range(3)]
        body = {
            "messages": [
                {"role": role, "content": turn} for role, turn in zip(("user", "assistant", "user"), turns, strict=True)
            ],
            "max_tokens": TOKENS + 8 * (number % 3 - 1),
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        with _HTTP.open(f"{url}/v1/chat/completions", json.dumps(body).encode()) as response:
            return int(re.findall(r'"completion_tokens": (\d+)', response.read().decode())[0])

    began = time.monotonic()
    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(ask, numbers)) / (time.monotonic() - began)


def throughput(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> bool:
    rounds = []
    with serving(model, f"--min_dec_len={2 * TOKENS}") as (url, _):
        tokens_per_second(url, [0], 1)
        for first in range(100, 100 * ROUNDS + 1, 100):
            one, many = (tokens_per_second(url, range(first, first + REQUESTS_EACH * n), n) for n in (1, CLIENTS))
            print(f"1 client: {one:.1f} tokens/s. {CLIENTS} clients: {many:.1f} tokens/s, {many / one:.2f} times.")
            rounds.append(many / one)
    print(f"Median: {statistics.median(rounds):.2f} times (target: {LEAST_SPEEDUP})")
    return statistics.median(rounds) >= LEAST_SPEEDUP


def memory(model: str) -> bool:
    sizes = []
    with serving(model) as (url, pid):
        for first in range(0, 2000, 250):
            tokens_per_second(url, range(first, first + 250), CLIENTS)
            sizes.append(int(re.findall(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024)
            print(f"After {first + 250:,} requests: {sizes[-1]:.1f} MB")
    print(f"Growth: {sizes[-1] / sizes[0] - 1:+.1%} (target: under {MOST_GROWTH:.0%})")
    return sizes[-1] / sizes[0] - 1 < MOST_GROWTH


if __name__ == "__main__":
    sys.exit(not (throughput if sys.argv[1] == "throughput" else memory)(*sys.argv[2:]))
