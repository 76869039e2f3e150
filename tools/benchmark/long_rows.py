"""LoRA steps on SmolLM2-135M with one long row, beside transformers with peft. Both recompute every layer.

Each side has its own process, and they take turns. Peak memory is that of the whole process, loading included.
"""

import argparse
import dataclasses
import json
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from knover.runtime import device
from tools.benchmark import ours, peers
from tools.benchmark.speed import own_process
from tools.benchmark.workloads import CHAT_MODEL, LORA_RANK, random_ids

_step: Callable[[int], None]


def _start_ours(folder: Path, tokens: int) -> None:
    global _step
    device.start()
    from knover.commands.train import trainer_for

    (folder / "row.tsv").write_text("src\ttgt\nHi!\tHello.\n")
    options = {"lora_rank": LORA_RANK, "use_recompute": True, "lr": 1e-4, "do_eval": False}
    budgets = {"max_src_len": 48, "max_knowledge_len": 0, "max_tgt_len": 16}
    files = {"init_params": CHAT_MODEL, "train_file": folder / "row.tsv", "save_path": folder / "output"}
    trainer = trainer_for(ours.plan("train", **options, **budgets, **files, in_tokens=False, batch_size=1))
    (example,) = next(iter(trainer.stream))
    # The last token is only a label, so exactly `tokens` tokens are fed.
    record = example.record.with_reply(random_ids(0, tokens - example.record.reply_start))
    batch = trainer.task.batch([dataclasses.replace(example, record=record)], for_training=True)
    (folder / "batches.json").write_text(json.dumps([ours.ids_and_labels(batch)]))

    def step(_seed: int) -> None:
        assert not trainer.stepper([batch], trainer.state).skipped
        trainer.state.step += 1

    _step = step


def _start_peft(folder: Path, _tokens: int) -> None:
    global _step
    _step = peers.lora_trainer(folder / "batches.json", recompute=True)


def _timed_step() -> tuple[float, float]:
    """Seconds, and the process's peak MB."""
    began = time.perf_counter()
    _step(0)
    return time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--without-peft", action="store_true")
    arguments = parser.parse_args()
    starters = {"knover": _start_ours} if arguments.without_peft else {"knover": _start_ours, "peft": _start_peft}
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        processes = {name: stack.enter_context(own_process()) for name in starters}
        for name, process in processes.items():
            process.submit(starters[name], Path(scratch), arguments.tokens).result()
        steps = [
            {name: process.submit(_timed_step).result() for name, process in processes.items()}
            for _ in range(arguments.steps)
        ]
        tokens = len(json.loads(Path(scratch, "batches.json").read_text())[0][0])

    print(f"One row of {tokens:,} tokens, {device.usable_cores()} threads, median of {arguments.steps} steps.")
    seconds = {name: statistics.median(step[name][0] for step in steps) for name in starters}
    peak_mb = {name: steps[-1][name][1] for name in starters}
    for name in starters:
        print(f"{name}: {seconds[name]:.1f} s a step, {tokens / seconds[name]:.0f} tokens/s, {peak_mb[name]:,.0f} MB")
    if "peft" in starters:
        speed, memory = seconds["peft"] / seconds["knover"], peak_mb["knover"] / peak_mb["peft"]
        print(f"knover has {speed:.2f} times peft's speed, in {memory:.2f} times its memory.")


if __name__ == "__main__":
    main()
