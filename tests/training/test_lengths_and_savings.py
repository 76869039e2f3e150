"""Holding out, going without validation, intervals by epoch, and recomputing parts."""

import json
import re
from pathlib import Path

import pytest

from knover.models.attention import MaskedAttention
from knover.models.layers import FeedForward
from tests.support import checkpoint_names, losses, metrics, plan, run, same_bits, write


@pytest.mark.parametrize(("size", "held_out"), [(0.25, 15), (20, 20), (0.001, 1)])
def test_val_set_size_holds_out_whole_dialogues(training, size, held_out):
    whole = [example.dialogue for example in plan("train", **training).data]
    sets = plan("train", **training | {"valid_file": ""}, val_set_size=size).data_sets
    train, valid = ([example.dialogue for example in sets[tag]] for tag in ("train", "valid"))
    assert sorted(map(repr, train + valid)) == sorted(map(repr, whole))
    openings = [{row.context[0] for row in rows} for rows in (train, valid)]
    longest = max(len(row.context) for row in whole)
    assert held_out <= len(valid) < held_out + longest and openings[0].isdisjoint(openings[1])


def test_chats_that_share_a_greeting_and_a_line_are_told_apart(training):
    turns = (["Hi", "Hello, how can I help?", f"What is {n} and {n}?", f"It is {2 * n}."] for n in range(50))
    chats = [
        {"conversations": [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(chat)]}
        for chat in turns
    ]
    data = write(Path("chats.json"), json.dumps(chats))
    sets = plan("train", **training | {"valid_file": "", "train_file": data}, val_set_size=0.2).data_sets
    assert [len(list(sets[tag])) for tag in ("train", "valid")] == [80, 20]


def test_val_set_size_that_cannot_be(training):
    run("train", **training, val_set_size=0.1).refused("valid_file")
    run("train", **training | {"valid_file": ""}, val_set_size=60).refused("val_set_size", "all")


def test_without_validation(training):
    run("train", **training | {"valid_file": ""}, do_eval=False).ok()
    assert (checkpoint_names("out"), losses("out", "valid")) == (["latest"], [])


def test_intervals_by_epoch_and_the_remainder(training):
    training |= {"max_steps": 0, "num_epochs": 2, "batch_size": 14, "drop_remainder": True}
    assert "leaves 4 rows" in run("train", **training, evals_per_epoch=2, saves_per_epoch=1).ok().out
    assert [step for step, _ in losses("out", "valid")] == [2, 4, 6, 8]
    assert checkpoint_names("out") == ["best", "latest", "step_4", "step_8"]
    run("train", **training | {"batch_size": 61, "save_path": "b"}).refused("drop_remainder")


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ({"use_recompute": True, "recompute_layers": 1}, (3, 3)),
        ({"recompute_attention": True}, (4, 2)),
        ({"use_recompute": True, "recompute_layers": 1, "recompute_attention": True}, (4, 3)),
    ],
)
def test_only_the_chosen_parts_run_again(training, options, calls, monkeypatch):
    training |= {"max_steps": 1, "do_eval": False}
    run("train", **training | {"save_path": "plain"}).ok()
    called = []
    for kind, method in ((MaskedAttention, "__call__"), (FeedForward, "forward")):
        original = getattr(kind, method)
        monkeypatch.setattr(kind, method, lambda *given, f=original, k=kind: called.append(k) or f(*given))
    run("train", **training, **options).ok()
    assert (called.count(MaskedAttention), called.count(FeedForward)) == calls
    assert same_bits(Path("out/latest"), Path("plain/latest"))


@pytest.mark.parametrize(
    ("length", "steps"),
    [
        ({"num_epochs": 0.5}, 3),
        ({"num_epochs": 1.2}, 8),
        ({"num_epochs": 0.5, "max_steps": 4}, 3),
        ({"num_epochs": 0.5, "max_steps": 2}, 2),
        ({"num_epochs": 0.5, "start_step": 10}, 3),
        ({"num_epochs": 2}, 12),
        ({"max_steps": 2}, 2),
        ({"max_steps": 8, "num_epochs": 5}, 8),
        ({"max_steps": 12, "start_step": 10}, 2),
    ],
    ids=str,
)
def test_progress_and_the_schedule_end_with_the_run(training, length, steps):
    training |= {"max_steps": 0, "batch_size": 10, "do_eval": False, "lr_scheduler": "linear"}  # 6 steps an epoch
    log = run("train", **training | length, max_decay_steps="auto").ok().out
    progress = [int(share) for share in re.findall(r"progress: (\d+)%", log)]
    assert progress == pytest.approx([100 * (step + 1) / steps for step in range(steps)], abs=2)
    assert progress[-1] == 100 and metrics("out")[-1]["lr"] == 0


def test_a_fraction_of_an_epoch_resumes_to_the_same_end(training):
    training |= {"max_steps": 0, "batch_size": 10, "num_epochs": 1.5, "do_eval": False, "save_steps": 4}
    run("train", **training).ok()
    run("train", **training | {"save_path": "again"}, init_checkpoint="out/step_4").ok()
    assert losses("again")[-1][0] == 9 and same_bits("again/latest", "out/latest")


def test_intervals_as_shares_of_the_run(training):
    training |= {"max_steps": 0, "batch_size": 12, "num_epochs": 2, "log_steps": ""}  # 10 steps
    run("train", **training, validation_steps_ratio=0.3, save_steps_ratio=0.45, log_steps_ratio=0.2).ok()
    assert [step for step, _ in losses("out", "valid")] == [3, 6, 9, 10]
    assert [step for step, _ in losses("out")] == [2, 4, 6, 8, 10]
    assert checkpoint_names("out") == ["best", "latest", "step_10", "step_5"]


@pytest.mark.parametrize(("cap", "rates"), [(2, [0.5, 1, 1, 1]), (100, [1 / 3, 2 / 3, 1, 1])])
def test_max_warmup_steps_caps_the_ratio(training, cap, rates):
    training |= {"max_steps": 4, "do_eval": False, "lr_scheduler": "constant"}
    run("train", **training, warmup_ratio=0.75, max_warmup_steps=cap).ok()
    assert [line["lr"] / training["lr"] for line in metrics("out")] == pytest.approx(rates)
