import pytest

from knover.data import splitting
from knover.data.dialogue import Dialogue
from knover.data.message import Message, messages_of_texts
from knover.data.splitting import related_rows

LONG = ["Where did you leave the keys last night?", "They should be on the kitchen table."]


def row(*turns, label=None):
    return Dialogue(messages_of_texts(turns[:-1]), Message("assistant", turns[-1]), label=label)


@pytest.mark.parametrize(
    ("rows", "groups"),
    [
        ([row("Hi", *LONG, "No"), row("Tea?", "Yes"), row("Oh", *LONG, "Ah")], [[0, 2], [1]]),
        ([row("a", "b", label=1), row("a", "c", label=0), row("d", "e", label=1)], [[0, 1], [2]]),
        ([row("a", "b"), row("b", "c"), row("d", "e")], [[0, 1], [2]]),
        ([row("Hi", "Hello"), row("Hi", "Hello", "a"), row("x", "y"), row("Hi", "Hello", "b")], [[0, 1], [2], [3]]),
    ],
    ids=["an exchange within two contexts", "labelled replies", "only the last turn", "a common greeting"],
)
def test_which_rows_of_a_table_stay_together(rows, groups):
    assert related_rows(rows, range(len(rows))) == groups


def test_a_conversation_is_not_walked_once_for_each_row(monkeypatch):
    walked, steps = [], splitting._steps
    monkeypatch.setattr(splitting, "_steps", lambda turns: walked.append(len(turns)) or steps(turns))
    turns = [f"turn {index}" for index in range(100)]
    rows = [row(*turns[:end]) for end in range(2, 101)]
    assert related_rows(rows, ["one"] * 99) == [list(range(99))]
    assert sum(walked) == 200


@pytest.mark.parametrize("place", [0, 1, 2], ids=["opening", "in the middle", "closing"])
def test_a_stock_exchange_joins_nothing(place):
    chats = [[f"a{index}", f"b{index}"] for index in range(30)]
    rows = [row(*turns[:place], *LONG, *turns[place:]) for turns in chats]
    assert len(related_rows(rows, range(30))) == 30
