"""The server under load.

Usage: python -m tools.benchmark.server throughput [MODEL]         one client against eight
       python -m tools.benchmark.server memory MODEL               over 2,000 requests
       python -m tools.benchmark.server fairness [MODEL [FLAGS]]   a small request beside the largest
       python -m tools.benchmark.server prefix [MODEL [FLAGS]]     the first token of conversations that take turns
"""

import http.client
import itertools
import json
import re
import select
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any

from knover.serving.options import ServerOptions
from tools.benchmark.workloads import ROOT, process_mb

CLIENTS, ROUNDS, REQUESTS_EACH, TOKENS = 8, 3, 3, 64
LEAST_SPEEDUP, MOST_GROWTH = 3, 0.05
MOST_SLOWDOWN, SECONDS_BESIDE_EACH, LEAST_PREFIX_SPEEDUP = 5, 12, 8
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS = [line for line in (ROOT / "data" / "example" / "dialogues.txt").read_text().splitlines() if line]
# A reply that may not end repeats itself, which prompt lookup would guess, unlike in a real reply.
ENDLESS_REPLIES = (f"--min_dec_len={2 * TOKENS}", "--prompt_lookup=false")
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
            return int(re.findall(r'"completion_tokens": ?(\d+)', response.read().decode())[0])

    began = time.monotonic()
    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(ask, numbers)) / (time.monotonic() - began)


def throughput(model: str = CHAT_MODEL) -> bool:
    rounds = []
    with serving(model, *ENDLESS_REPLIES) as (url, _):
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
            sizes.append(process_mb(pid, "VmRSS"))
            print(f"After {first + 250:,} requests: {sizes[-1]:.1f} MB")
    print(f"Growth: {sizes[-1] / sizes[0] - 1:+.1%} (target: under {MOST_GROWTH:.0%})")
    return sizes[-1] / sizes[0] - 1 < MOST_GROWTH


def fairness(model: str = CHAT_MODEL, *flags: str) -> bool:
    """Every reply has 80 samples, so n=8 is 640 sequences. The small request is greedy, and has one."""
    limits, worst = ServerOptions(), 0.0
    most = {"n": limits.max_request_choices, "max_tokens": limits.max_request_tokens, "candidates": True}
    characters = limits.max_request_bytes - 16_000  # the rest is for JSON
    old_turns = limits.max_request_turns - 2
    per_turn = characters // old_turns
    shapes: dict[str, Callable[[int], dict[str, Any]]] = {
        "Most turns, choices and tokens": lambda start: most | _chat([*_texts(start, old_turns, per_turn), "Why?"]),
        "One huge turn": lambda start: most | _chat([*_texts(start, 1, characters), "Yes.", "Why?"]),
        "Short prompt, long replies": lambda start: most | _chat(_texts(start, 1, 20)),
        "Short replies, all ranked": lambda start: most | _chat(_texts(start, 1, 20)) | {"max_tokens": 2},
    }
    numbers = itertools.count()

    def small_request() -> float:
        began = time.monotonic()
        with _post(url, _chat(_texts(next(numbers), 1, 20)) | {"max_tokens": 8, "temperature": 0}) as response:
            assert json.load(response)["usage"]["completion_tokens"] == 8
        return time.monotonic() - began

    with serving(model, "--num_samples=80", "--min_dec_len=2000", "--max_dec_len=16", *flags) as (url, _):
        for name, shape in shapes.items():
            alone = statistics.median(small_request() for _ in range(5))
            times, ends = [], time.monotonic() + SECONDS_BESIDE_EACH
            while time.monotonic() < ends:
                with _sent(url, shape(1000 * next(numbers))) as is_answered:
                    while time.monotonic() < ends and not is_answered():
                        times.append(small_request())
                        time.sleep(alone / 2)  # so that the next one finds a piece of the large one under way
            _wait_until_idle(url)
            median, slowest = statistics.median(times) / alone, max(times) / alone
            print(
                f"{name}: {alone:.3f} s alone; {median:.1f} times beside it, and {slowest:.1f} at worst of {len(times)}"
            )
            worst = max(worst, slowest)
    print(f"Worst: {worst:.1f} times (target: at most {MOST_SLOWDOWN})")
    return worst <= MOST_SLOWDOWN


def prefix(model: str = CHAT_MODEL, *flags: str) -> bool:
    """The first turn of each conversation finds the cache cold. The later ones are longer still."""
    conversations = [_texts(300 * number, 21, 165) for number in range(4)]
    rounds = []
    with serving(model, "--max_src_len=2000", *ENDLESS_REPLIES, *flags) as (url, _):
        tokens_per_second(url, [0], 1)
        for turn in range(4):
            times, sizes = [], []
            for number, turns in enumerate(conversations):
                seconds, reply, prompt_tokens = _first_token(url, turns)
                turns += [reply, *_texts(1200 + 20 * number + 2 * turn, 1, 60)]
                times.append(seconds)
                sizes.append(prompt_tokens)
            print(
                f"Turn {turn + 1}: {statistics.mean(sizes):.0f} tokens, the first after {statistics.mean(times):.3f} s"
            )
            rounds.append(times)
    ratio = statistics.median(rounds[0]) / statistics.median(seconds for times in rounds[1:] for seconds in times)
    print(f"Median: {ratio:.1f} times as fast as cold (target: {LEAST_PREFIX_SPEEDUP})")
    return ratio >= LEAST_PREFIX_SPEEDUP


def _first_token(url: str, turns: list[str]) -> tuple[float, str, int]:
    """The seconds until the first text, the whole reply, and the prompt's tokens."""
    began, seconds, reply = time.monotonic(), 0.0, ""
    body = _chat(turns) | {"max_tokens": TOKENS, "stream": True, "stream_options": {"include_usage": True}}
    with _post(url, body) as response:
        for chunk in (json.loads(line[6:]) for line in response if line.startswith(b"data: {")):
            reply += "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])
            if reply and not seconds:
                seconds = time.monotonic() - began
    return seconds, reply, chunk["usage"]["prompt_tokens"]


def _texts(start: int, count: int, characters: int) -> list[str]:
    text = " ".join(TURNS[start % len(TURNS) :] + TURNS * (1 + count * characters // sum(map(len, TURNS))))
    return [text[index * characters : (index + 1) * characters] for index in range(count)]


def _chat(turns: list[str]) -> dict[str, Any]:
    roles = itertools.cycle(("user", "assistant"))
    return {"messages": [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]}


def _post(url: str, body: dict[str, Any]) -> Any:
    return _HTTP.open(f"{url}/v1/chat/completions", json.dumps(body).encode())


@contextmanager
def _sent(url: str, body: dict[str, Any]) -> Iterator[Callable[[], bool]]:
    """A request that is given up on leaving. Yields a function that says whether it has been answered."""
    with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body))

        def is_answered() -> bool:
            return bool(select.select([connection.sock], [], [], 0)[0])

        yield is_answered
        if is_answered():
            response = connection.getresponse()
            assert response.status == 200, response.read()


def _wait_until_idle(url: str) -> None:
    while json.load(_HTTP.open(f"{url}/health")) != {"status": "ok", "active": 0, "waiting": 0}:
        time.sleep(0.05)


if __name__ == "__main__":
    benchmarks: list[Callable[..., bool]] = [throughput, memory, fairness, prefix]
    sys.exit(not {benchmark.__name__: benchmark for benchmark in benchmarks}[sys.argv[1]](*sys.argv[2:]))
