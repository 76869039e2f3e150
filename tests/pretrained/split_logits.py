"""One rank of test_families_on_ranks.py. Usage: split_logits.py ROWS MODEL_FOLDER...

Each model's logits and greedy replies, with its layers split over two ranks, are saved in its folder.
"""

import sys
from pathlib import Path

import numpy as np

from knover.runtime import device

device.start()

from knover.backends.base import Pass  # noqa: E402
from knover.commands.building import build_task  # noqa: E402
from knover.data.batch import Sequences  # noqa: E402
from tests.support import plan  # noqa: E402

rows, *folders = sys.argv[1:]
task = None
for folder in folders:
    greedy = {"topk": 1, "min_dec_len": 0, "max_dec_len": 8, "output_name": "candidates"}
    job = plan("infer", init_params=folder, infer_file=rows, mp_degree=2, **greedy)
    task = build_task(job, beside=task)
    (example,) = job.data
    sequences = Sequences.of([example.record])
    logits = task.backend.logits(Pass(sequences, task.model.layout(sequences), np.arange(sequences.ends[-1])))
    (prediction,) = task.predict([example])
    assert task.ranks.degrees.mp == 2
    if task.ranks.index == 0:
        reply = prediction["candidates"][0]["response_token_ids"]
        np.savez(Path(folder, "split.npz"), token_ids=example.record.token_ids, logits=logits, reply=reply)
