"""How much memory loading a model takes, over the size of its float32 weights.

Usage: python -m tools.benchmark.loading_memory [INIT_PARAMS]
"""

import math
import sys

from knover.common.errors import Findings
from knover.common.lock import FolderLock
from knover.planning.plan import make_plan
from knover.planning.sources import read_sources
from knover.runtime import device

MOST_RATIO = 1.5


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    findings = Findings()
    plan = make_plan(
        "interact",
        read_sources("interact", ["--init_params", name, "--backend", "paddle"], {}, findings),
        FolderLock(),
        findings,
    )
    device.start()
    from knover.commands.building import build_task

    before = device.peak_memory_mb()
    model = build_task(plan).model
    added = device.peak_memory_mb() - before
    size = sum(math.prod(weight.shape) for weight in model.parameters()) * 4 / 2**20
    print(f"Weights {size:.0f} MB. Paddle and the tokenizer took {before:.0f} MB, and loading added {added:.0f} MB.")
    print(f"Ratio: {added / size:.2f} (target: at most {MOST_RATIO})")
    sys.exit(added / size > MOST_RATIO)


if __name__ == "__main__":
    main(*sys.argv[1:])
