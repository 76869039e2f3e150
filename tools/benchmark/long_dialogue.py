"""CPU time, memory and output of the data tools on one long dialogue, at two sizes ten times apart.

Usage: python -m tools.benchmark.long_dialogue [TURNS]
It fails if ten times the input takes more than 20 times the CPU time or 12 times the disk.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
WORDS = sorted(set((ROOT / "data" / "example" / "dialogues.txt").read_text().split()))
MOST_TIME_GROWTH, MOST_DISK_GROWTH = 20, 12

SCORE = "score_replies --eval_file {dialogue} --replies_file {replies} --save_path {out}"
JOBS = {
    "convert_data": "convert_data --input_file {dialogue} --output_file {out}/converted.json",
    "split_data": "split_data --input_file {corpus} --save_path {out} --valid_share 0.000001 --test_share 0",
    "build_tokenizer": "build_tokenizer --input_file {dialogue} --save_path {out} --vocab_size 1000",
    "evaluation rows": SCORE,
    "overlap_with": SCORE + " --overlap_with {dialogue}",
    "one long reply": "score_replies --eval_file {reference} --replies_file {reply} --save_path {out}",
}


class Cost(NamedTuple):
    seconds: float
    peak_megabytes: float
    output_bytes: int


def write_inputs(folder: Path, turns: int) -> dict[str, str]:
    """The long reply has 5 words for every 6 turns: 5,000 words beside 6,000 turns."""
    rng = random.Random(0)

    def text(words: int) -> str:
        return " ".join(rng.choices(WORDS, k=words))

    def chat(length: int) -> str:
        messages = [{"role": ("user", "assistant")[index % 2], "content": text(6)} for index in range(length)]
        return json.dumps({"messages": messages}) + "\n"

    dialogue = chat(turns)
    contents = {
        "dialogue": dialogue,
        "corpus": dialogue + "".join(chat(2) for _ in range(50)),
        "replies": "".join(text(6) + "\n" for _ in range(turns // 2)),
        "reference": f"src\ttgt\nHello\t{text(turns * 5 // 6)}\n",
        "reply": text(turns * 5 // 6) + "\n",
    }
    for name, content in contents.items():
        (folder / name).write_text(content)
    return {name: str(folder / name) for name in contents}


def measure(command: str, turns: int) -> Cost:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        paths = write_inputs(folder, turns) | {"out": str(folder / "out")}
        tool, *flags = (word.format(**paths) for word in command.split())
        job = subprocess.Popen([sys.executable, "-m", f"knover.tools.{tool}", *flags], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(job.pid, 0)
        if status:
            sys.exit(f"{tool} failed on {turns:,} turns.")
        written = sum(path.stat().st_size for path in (folder / "out").rglob("*") if path.is_file())
    peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Cost(usage.ru_utime + usage.ru_stime, peak, written)


def main(turns: int = 6000) -> None:
    is_linear = True
    for name, command in JOBS.items():
        small, large = measure(command, turns), measure(command, 10 * turns)
        figures = (
            f"{cost.seconds:5.1f} s {cost.peak_megabytes:4.0f} MB, writes {cost.output_bytes / 1e6:5.2f} MB"
            for cost in (small, large)
        )
        print(f"{name:16}", " | ten times: ".join(figures), flush=True)
        is_linear &= large.seconds <= MOST_TIME_GROWTH * small.seconds
        is_linear &= large.output_bytes <= MOST_DISK_GROWTH * small.output_bytes
    sys.exit(not is_linear)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
