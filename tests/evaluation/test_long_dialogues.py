"""Rows are handled as increments, which must give what the plain, quadratic definitions give."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from knover.data import increments
from knover.data.dialogue import Dialogue
from knover.data.message import messages_of_texts
from knover.evaluation import rows as stored
from knover.evaluation.leakage import mark_overlaps
from knover.evaluation.rows import Row, RowMaker, number_dialogues, read_rows
from knover.evaluation.text_metrics import MAX_WORDS
from tests.support import evaluation, run, write


def dialogues(turn_lists, has_reply=True):
    for turns in turn_lists:
        messages = messages_of_texts(turns)
        yield Dialogue(messages[:-1], messages[-1]) if has_reply else Dialogue(messages)


def rows_of(turn_lists, has_reply=True):
    maker = RowMaker()
    rows = [maker.make(*numbered) for numbered in enumerate(dialogues(turn_lists, has_reply))]
    number_dialogues(rows, range(len(rows)))
    return rows


chats = st.lists(st.lists(st.sampled_from("abc"), min_size=2, max_size=6), min_size=1, max_size=4)
files = st.tuples(chats, st.integers(1, 2)).map(
    lambda drawn: [tuple(chat[:end]) for chat in drawn[0] for end in range(2, len(chat) + 1, drawn[1])]
)


@given(files, files)
def test_overlaps_follow_their_definitions(evaluated, training):
    rows = rows_of(evaluated)
    mark_overlaps(rows, increments.increments(dialogues(training)))
    pairs = {pair for turns in training for pair in pairwise(turns)}
    ends = {turns for turns, after in pairwise([*training, ()]) if after[:-1][: len(turns)] != turns}
    for row, turns in zip(rows, evaluated, strict=True):
        own = [turns for other, turns in zip(rows, evaluated, strict=True) if other.dialogue == row.dialogue]
        assert row.overlaps == {
            "dialogue": any(pair in pairs for turns in own for pair in pairwise(turns)),
            "whole_dialogue": max(reversed(own), key=len) in ends,
            "row": turns in training or turns in pairs,
            "last_exchange": turns[-2:] in pairs,
            "reference": any(turns[-1] in other for other in training),
            "response": False,
        }


def test_rows_without_a_reply_leak_by_their_whole_context():
    rows = rows_of([["Lost my card"], ["New PIN"], ["New PIN", "Why?", "Forgot"], ["Hello"]], has_reply=False)
    training = dialogues([["lost my card!"], ["Hello", "there"]], has_reply=False)
    mark_overlaps(rows, increments.increments(training))
    assert [(row.dialogue, row.overlaps["dialogue"]) for row in rows] == [(0, True), (1, False), (1, False), (2, False)]


@given(files, st.integers(0, 8), st.integers(1, 3))
def test_stored_rows_read_back_whole(tmp_path_factory, turn_lists, most_repeated, step):
    folder = tmp_path_factory.mktemp("rows")
    expected = [Row(index, list(turns[:-1]), turns[-1]) for index, turns in enumerate(turn_lists)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stored, "_MOST_CHARACTERS_REPEATED", most_repeated)
        patch.setattr(stored, "_MOST_TURNS_COPIED", 1)
        maker = RowMaker()
        stored.write_rows([maker.make(*numbered) for numbered in enumerate(dialogues(turn_lists))][::step], folder)
        assert read_rows(folder / stored.ROWS_FILE) == expected[::step]


def test_the_rows_file_of_a_long_dialogue_grows_linearly(tmp_path):
    sizes = []
    for count in (200, 400):
        turns = [f"This is turn {index} of a long talk about ferries." for index in range(count)]
        chat = [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns)]
        system = {"role": "system", "content": "Ferries leave hourly. " * count}
        data = write(tmp_path / "chat.jsonl", json.dumps({"messages": [system, *chat]}))
        replies = write(tmp_path / "replies.txt", "Yes.\n" * (count // 2))
        run("score_replies", eval_file=data, replies_file=replies, overlap_with=data, save_path="out").ok()
        path = tmp_path / "out" / stored.ROWS_FILE
        last = read_rows(path)[-1]
        assert ([*last.context, last.reference], last.knowledge) == (turns, [system["content"].strip()])
        assert evaluation("out")["leakage"]["repeated_rows"] == count // 2
        sizes.append(path.stat().st_size)
    assert sizes[1] < 2.1 * sizes[0]


def test_a_reply_beyond_the_limit_is_refused(tmp_path):
    data = write(tmp_path / "data.tsv", "src\ttgt\nHi\tYes\n")
    replies = write(tmp_path / "replies.txt", "a " * (MAX_WORDS + 1))
    run("score_replies", eval_file=data, replies_file=replies).refused("replies.txt, line 1", "100,000 words")
