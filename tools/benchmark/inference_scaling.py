"""Time and peak memory of the infer job on some rows, and on ten times as many.

Usage: python -m tools.benchmark.inference_scaling INIT_PARAMS [ROWS]
"""

import os
import re
import subprocess
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path

from tools.benchmark.workloads import ROOT

MOST_TIME_RATIO, MOST_MEMORY_RATIO = 11, 1.1


def measure(model: str, rows: int) -> tuple[float, float]:
    """The job's own seconds, which leave out its start, and its peak MB."""
    header, *lines = (ROOT / "data" / "example" / "test.tsv").read_text().splitlines()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rows.tsv").write_text("\n".join([header, *islice(cycle(lines), rows)]))
        flags = [
            f"--init_params={model}",
            f"--infer_file={folder}/rows.tsv",
            f"--save_path={folder}",
            "--num_samples=5",
        ]
        job = subprocess.Popen(
            [sys.executable, "-m", "knover.scripts.infer", *flags], stdout=subprocess.PIPE, text=True
        )
        assert job.stdout
        (seconds,) = re.findall(r"Wrote .* in ([\d.]+) s", job.stdout.read())
        return float(seconds), os.wait4(job.pid, 0)[2].ru_maxrss / 1024


def main(model: str, rows: str = "1000") -> None:
    measure(model, 1)  # the conversion is not what is measured
    few, many = measure(model, int(rows)), measure(model, 10 * int(rows))
    time_ratio, memory_ratio = many[0] / few[0], many[1] / few[1]
    print(f"{few[0]} s to {many[0]} s: {time_ratio:.1f} times. {few[1]:.0f} MB to {many[1]:.0f} MB.")
    sys.exit(time_ratio > MOST_TIME_RATIO or memory_ratio > MOST_MEMORY_RATIO)


if __name__ == "__main__":
    main(*sys.argv[1:])
