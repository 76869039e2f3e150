"""The feedback file: appending to it, and what training and compare make of it."""

import json
import os
import random
import resource
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone
from itertools import count
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from knover.common.errors import UserError
from knover.data.feedback.entries import Correction, Rating, Reply, Vote
from knover.data.feedback.log import FeedbackLog
from knover.data.formats.base import Reading
from knover.data.rows import RowReader
from knover.data.selection import SelectedPath, Selection
from tests.support import plan, run, write

FILE = Path("feedback.jsonl")
TICKS = count()
VERSION_1 = Path(__file__).with_name("feedback_version_1.jsonl")  # never write it again


def shared(name, question="Hi", conversation="c", **more):
    time = datetime(2030, 1, 1, tzinfo=timezone.utc) + timedelta(seconds=next(TICKS))
    prompt = [{"role": "user", "content": question}]
    return {"id": name, "conversation_id": conversation, "time": time, "prompt": prompt} | more


def rating(name, text, label, is_unfinished=False, **more):
    return Rating(**shared(name, **more), reply=Reply(content=text, is_unfinished=is_unfinished), label=label)


def correction(name, text, better, **more):
    return Correction(**shared(name, **more), reply=Reply(content=text), better=Reply(content=better))


def vote(name, choice, a="left", b="right", partner="b", models=("old", "new"), **more):
    first, second = models if partner == "b" else reversed(models)
    replies = {"a": Reply(content=a, model=first), "b": Reply(content=b, model=second)}
    return Vote(**shared(name, **more), **replies, partner=partner, choice=choice)


def line(entry):
    return json.dumps(entry.model_dump(mode="json")) + "\n"


def saved(*entries):
    return write(FILE, "".join(map(line, entries)))


def read(path=FILE, **reading):
    """Each row as its reply, its label and its rejected replies; and what the log says of the file."""
    reader = RowReader([path], Reading(uses_rejected=True, **reading))
    rows = list(reader.read(lambda _, row: row))
    said = [*reader.remarks.sentences(warnings=True).values(), *reader.remarks.sentences(warnings=False).values()]
    return [(row.reply.content, row.label, *(other.content for other in row.reply.rejected)) for row in rows], said


def test_each_kind_of_line():
    saved(
        rating("1", "good", True),
        rating("2", "bad", False),
        correction("3", "poor", "better"),
        *(vote(choice, choice, question=choice) for choice in ("a", "b", "tie", "both_bad")),
    )
    pairs = [("better", None, "poor"), ("left", None, "right"), ("right", None, "left")]
    rows = [("good", 1), ("bad", 0), *pairs, ("left", 0), ("right", 0)]
    assert read() == (rows, ["1 vote is tied, and is left out"])


def test_one_line_is_a_file():
    assert read(saved(rating("1", "good", True)))[0] == [("good", 1)]
    write(FILE, FILE.read_text().replace('version": 1', 'version": 1.0'))
    assert read()[0] == [("good", 1)]


def test_only_the_newest_word_on_a_reply_counts_wherever_it_stands():
    lines = [rating("1", "a", True), rating("2", "b", True), rating("3", "c", False)]
    lines += [rating("1", "a", False), rating("2", "b", None), correction("3", "c", "d")]
    for seed in range(4):
        random.Random(seed).shuffle(lines)
        rows, said = read(saved(*lines))
        assert sorted(rows) == [("a", 0), ("d", None, "c")]
        assert said == [
            "3 lines of feedback were changed later, and are left out",
            "1 rating was taken back, and is left out",
        ]


def test_a_change_outside_a_slice_counts():
    saved(rating("1", "a", True), rating("2", "b", True), rating("1", "a", False))
    assert read(SelectedPath.of(FILE, Selection(stop="2")))[0] == [("b", 1)]


def test_feedback_among_other_records():
    other = '{"prompt": "Why?", "completion": "So."}\n'
    write(FILE, other + line(rating("1", "a", True)) + other + line(rating("1", "a", False)))
    assert read()[0] == [("So.", None), ("So.", None), ("a", 0)]


@pytest.mark.parametrize(
    ("entries", "rows", "reason"),
    [
        ([rating("1", "a", True), rating("2", "a ", False)], [], "2 replies are marked as good in one line"),
        ([vote("1", "a"), rating("2", "left", False)], [("left", 0)], "1 reply is marked as good"),
        ([vote("1", "a"), correction("2", "left", "b")], [("b", None, "left")], "1 reply is marked as good"),
        ([rating("1", "a", True, is_unfinished=True)], [], "1 good reply is unfinished"),
        ([vote("1", "a", a="same", b="same")], [], "1 pair has the same reply twice"),
    ],
)
def test_what_would_teach_the_wrong_thing_is_left_out(entries, rows, reason):
    found, said = read(saved(*entries, rating("9", "a", True, question="Another question")))
    assert found == [*rows, ("a", 1)]
    assert len(said) == 1 and said[0].startswith(reason)


@given(st.lists(st.tuples(st.sampled_from("123"), st.sampled_from([True, False, None, "x", "y"])), max_size=8))
def test_a_reply_with_thumbs_down_is_never_learnt(history):
    texts = {"1": "x", "2": "x", "3": "y"}
    entries = [
        correction(name, texts[name], mark) if isinstance(mark, str) else rating(name, texts[name], mark)
        for name, mark in history
    ]
    rows, _ = read(saved(rating("0", "z", True), *entries), skips_bad_replies=True)
    assert not {row[0] for row in rows} & {texts[name] for name, mark in dict(history).items() if mark is False}


def test_earlier_replies_are_context_and_the_knowledge_is_kept(trained):
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Go away."), ("user", "Why?")]
    prompt = [{"role": role, "content": content} for role, content in turns]
    saved(rating("1", "Sorry.", True, prompt=prompt, knowledge=["I am shy."]))
    (row,) = RowReader([FILE], Reading()).read(lambda _, row: row)
    assert [(turn.content, turn.is_learnt) for turn in row.context][1] == ("Go away.", False)
    assert (row.system, row.knowledge[0].content, row.reply.content) == ("Be brief.", "I am shy.", "Sorry.")


def test_a_line_that_a_crash_cut_off_anywhere():
    first, second, third = rating("1", "a", True), rating("2", "你好", True), rating("3", "c", True)
    for length in range(1, len(line(second)) - 1):
        write(FILE, line(first) + line(second)[:length])
        assert read() == ([("a", 1)], ["1 line at the end of the file is cut off, as by a crash, and is left out"])
    for torn in (line(second)[:5], line(second)[:-2], line(second)[:50] + "\0" * 9, "\0" * 9):
        for before in ("", line(first)):
            FeedbackLog(write(FILE, before + torn)).append(third)
            assert FILE.read_text() == before + line(third)


@pytest.mark.parametrize("last", [line(rating("1", "a", True)).strip(), '{"feedback_version": 1,}', "not ours"])
def test_a_whole_last_line_without_a_line_break_is_kept(last):
    entry = rating("2", "b", True)
    FeedbackLog(write(FILE, last)).append(entry)
    assert FILE.read_text() == f"{last}\n{line(entry)}"


def test_a_mistake_in_the_last_line_is_not_taken_for_a_crash():
    write(FILE, line(rating("1", "a", True)) + line(rating("1", "a", False))[:-2] + ",}")
    with pytest.raises(UserError, match="line 2: expected JSON"):
        read()


def test_a_full_disk_leaves_no_part_of_a_line():
    log = FeedbackLog(saved(rating("1", "a", True)))
    before, limits = FILE.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 40, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            log.append(rating("2", "b", True))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert FILE.read_bytes() == before


def test_writers_at_once(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    entries = [rating(str(number), f"{number} " * 20_000, True) for number in range(60)]
    with ThreadPoolExecutor(6) as pool:  # each call opens and locks the file anew, as another process would
        list(pool.map(lambda entry: FeedbackLog(FILE).append(entry), entries))
    assert sorted(FILE.read_text().splitlines(keepends=True)) == sorted(map(line, entries))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"feedback_version": 2}, "line 2: expected feedback_version 1, found '2'. If a newer knover wrote it"),
        ({"label": "so-so"}, 'line 2: expected a feedback line, found a fault in "label"'),
        ({"kind": "stars"}, 'found a fault in "kind"'),
        ({"prompt": []}, "the last message must be the user's"),
    ],
)
def test_a_bad_line_is_named(change, words):
    write(FILE, line(rating("1", "a", True)) + json.dumps(json.loads(line(rating("2", "b", True))) | change))
    with pytest.raises(UserError, match=words):
        read()


def test_a_file_of_version_1_opens():
    pairs = [("About ten minutes.", None, "Eggs are food."), ("Keep them cool.", None, "I like eggs.")]
    assert read(VERSION_1)[0] == [("Yes, for a month.", 1), ("Rice is a grain.", 0), *pairs]
    assert "1.000" in run("compare", feedback_file=VERSION_1).ok().out


@pytest.mark.parametrize(
    ("model", "task", "replies", "said"),
    [
        ("UnifiedTransformer", None, ["good", "better", "left"], "2 replies are marked as bad"),
        ("UnifiedTransformer", "DPO", ["good", "bad", "lone", "better", "left"], "1 row has thumbs, but no reply"),
        ("UnifiedTransformer", "KTO", ["good", "bad", "lone", "better", "left"], "1 vote is tied"),
        ("NSPModel", "RewardModeling", ["good", "bad", "lone", "better", "left"], "1 row has thumbs, but no reply"),
        ("NSPModel", None, ["good", "bad", "lone", "better", "left"], "1 line of feedback was changed later"),
    ],
)
def test_every_task_trains_on_it(trained, model, task, replies, said):
    saved(
        rating("1", "good", True),
        rating("2", "bad", True),
        rating("2", "bad", False),
        rating("3", "lone", False, question="Well?"),
        correction("4", "poor", "better"),
        vote("5", "a"),
        vote("6", "tie"),
    )
    options = {"init_params": trained[model], "train_file": FILE, "do_eval": False, "save_path": "out"}
    options |= {"task": task} if task else {}
    assert [example.dialogue.reply.content for example in plan("train", **options).data] == replies
    outcome = run("train", **options, num_epochs=1).ok()
    assert said in outcome.out + outcome.err


def figures(output):
    return [row.split()[1:] for row in output.splitlines() if row.startswith("  win_rate")]


def test_the_win_rate_counts_models_and_not_sides():
    wins = [vote(f"w{n}", "ab"[n % 2], partner="ab"[n % 2], conversation=f"w{n}") for n in range(30)]
    swapped = [vote(f"s{n}", "a", models=("new", "old"), conversation=f"s{n}") for n in range(10)]
    losses = [vote(f"l{n}", "a", conversation=f"l{n}") for n in range(7)]
    ties = [vote("t", "tie"), vote("u", "both_bad"), vote("v", "b", a="same", b="same")]
    saved(*wins, *swapped, *losses, *ties, wins[0], rating("r", "a", True), vote("x", "a", models=("old", "third")))
    output = run("compare", feedback_file=FILE).ok().out
    (value, low, high, *rest), other = figures(output)
    assert (value, rest) == ("0.830", ["40", "3", "7", "better"])
    assert 0.68 < float(low.strip("[,")) <= 0.704 and 0.909 <= float(high.strip("]")) < 0.94
    assert other == ["0.000", "0", "0", "1", "no", "clear", "difference"]
    assert "Do people prefer new to old?" in output and "shown first won 32 of the other 47" in output
    assert "An interval needs votes from at least two conversations" in output


def test_a_few_votes_that_agree_prove_nothing():
    saved(*(vote(name, "b", conversation=name) for name in "123"))
    (row,) = figures(run("compare", feedback_file=FILE).ok().out)
    assert " ".join(row) == "1.000 [0.439, 1.000] 3 0 0 no clear difference"  # Wilson's interval for 3 of 3


def test_compare_without_votes():
    run("compare").refused("runs is required", "feedback_file")
    run("report").refused("runs is required")
    run("compare", feedback_file=FILE).refused("there is no file")
    for content in ("", line(rating("1", "a", True))):
        run("compare", feedback_file=write(FILE, content)).refused("has no votes", "partner_init_params")
