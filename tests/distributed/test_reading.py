"""Real ranks divide the tokenizing."""

from pathlib import Path

import pytest

from tests.support import ROOT, job_command, losses, run, shell, write, write_conf

COUNTS_ROWS = """
import os
from knover.data.builders.knover_style import KnoverBuilder

def build(self, dialogue, original=KnoverBuilder.build):
    with open(f"{os.environ['FOLDER']}/rows.{os.environ.get('PADDLE_TRAINER_ID')}", "a") as file:
        print(dialogue.reply.content, file=file)
    return original(self, dialogue)

KnoverBuilder.build = build
"""


@pytest.mark.slow
def test_each_row_is_tokenized_by_one_rank_and_a_bad_one_is_named_once(training, tmp_path):
    """Batches are by tokens, from sorted pools, with wrong replies: all of which depend on the other rank's rows."""
    rows = [f"Hello{' there' * (number % 7)}\trow {number}\n" for number in range(200)]
    write(training["train_file"], "".join(["src\ttgt\n", *rows[:150], "a\tbad\trow\n", *rows[150:]]))
    options = training | {"model": "NSPModel", "in_tokens": True, "batch_size": 400, "skip_bad_rows": True, "lr": 0.003}
    options |= {"sort_pool_size": 64, "neg_pool_size": 32, "max_steps": 0, "num_epochs": 1}
    conf = write_conf(tmp_path / "job.conf", "train", folder="distributed", **options, nproc_per_node=2)
    write(tmp_path / "site" / "sitecustomize.py", COUNTS_ROWS)
    ranks = shell(*job_command(conf), PYTHONPATH=f"{tmp_path / 'site'}:{ROOT}", FOLDER=str(tmp_path)).ok()

    # While planning, each process tries the first 20 rows.
    later = {f"row {number}" for number in range(20, 200)}
    by_rank = [[row for row in Path(f"rows.{rank}").read_text().splitlines() if row in later] for rank in (0, 1)]
    assert sorted(by_rank[0] + by_rank[1]) == sorted(later)
    assert [len(own) for own in by_rank] == [pytest.approx(80, abs=1), pytest.approx(100, abs=1)]
    assert ranks.err.count("train.tsv, line 152") == ranks.out.count("train.tsv: read 200 rows") == 1

    run("train", **options | {"save_path": "alone", "gradient_accumulation_steps": 2}).ok()
    assert losses("out") == [(step, pytest.approx(loss, rel=2e-4)) for step, loss in losses("alone")]
    assert len(losses("out")) > 6
