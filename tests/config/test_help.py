import re

import pytest

from knover.common.plurals import counted_sentence
from tests.support import run


def listed(job, flag):
    return re.findall(r"^ +--(\w+) [A-Z]", run(job, flag).ok().out, re.M)


@pytest.mark.parametrize(
    ("job", "own", "foreign"),
    [("train", "max_steps", "port"), ("run_server", "port", "max_steps")],
)
def test_the_options_that_most_users_need_come_first_and_alone_with_h(job, own, foreign):
    short, whole = listed(job, "-h"), listed(job, "--help")
    assert whole[: len(short)] == short
    assert len(set(whole)) == len(whole) > 3 * len(short)
    assert own in short and foreign not in whole


def test_a_tool_lists_all_its_options_either_way():
    assert "valid_share" in listed("split_data", "-h")
    assert listed("split_data", "-h") == listed("split_data", "--help")


@pytest.mark.parametrize(
    ("plural", "singular"),
    [
        ("rows", "row"),
        ("good replies have weight 0, and are context only", "good reply has weight 0, and is context only"),
        ("lines at the end of the file are cut off", "line at the end of the file is cut off"),
        (
            "pairs go on after their first reply",
            "pair goes on after its first reply",
        ),
        ("values of the key 'answers' are not used", "value of the key 'answers' is not used"),
        ("values of the key 'we are' are not used", "value of the key 'we are' is not used"),
    ],
)
def test_a_count_of_one_is_singular(plural, singular):
    assert counted_sentence(1, plural) == f"1 {singular}"
    assert counted_sentence(1200, plural) == f"1,200 {plural}"
