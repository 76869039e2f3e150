"""Rows a second through the training stream: reading, tokenizing, records, the sort pool and batches.

Usage: python -m tools.benchmark.reading_speed TRAIN_FILE VOCAB_PATH SPM_MODEL_FILE
It reads the file once and four times over, which shows whether the time is linear in the size.
"""

import statistics
import sys
import time
from pathlib import Path

from knover.common.errors import Findings
from knover.common.lock import FolderLock
from knover.data.batch import Sequences
from knover.data.stream import BatchStream
from knover.planning.plan import make_plan
from knover.planning.sources import read_sources

LEAST_ROWS_A_SECOND = 20_000
REPEATS = 3


def rows_a_second(flags: list[str], copies: int) -> float:
    findings = Findings()
    plan = make_plan("train", read_sources("train", flags, {}, findings), FolderLock(), findings)
    plan.data.paths = list(plan.data.paths) * copies
    began, rows = time.perf_counter(), 0
    for examples in BatchStream(plan.data, plan.options.batches, seed=0, augment=None, shuffled=True):
        rows += len(Sequences.of([example.record for example in examples], drop_last=True))
    return rows / (time.perf_counter() - began)


def main(train_file: str, vocab_path: str, spm_model_file: str) -> None:
    options = {
        "train_file": train_file,
        "valid_file": train_file,
        "vocab_path": vocab_path,
        "spm_model_file": spm_model_file,
    }
    options |= {
        "model": "UnifiedTransformer",
        "config_path": str(Path(__file__).parents[2] / "package/dialog_en/24L.json"),
    }
    options |= {"in_tokens": "true", "batch_size": "8192", "inspect_data": "true"}
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    once, four_times = (statistics.median(rows_a_second(flags, copies) for _ in range(REPEATS)) for copies in (1, 4))
    print(f"Once: {once:,.0f} rows/s (target: {LEAST_ROWS_A_SECOND:,}). Four times over: {four_times:,.0f} rows/s.")
    print(f"Four times the rows take {4 * once / four_times:.2f} times as long.")


if __name__ == "__main__":
    main(*sys.argv[1:])
