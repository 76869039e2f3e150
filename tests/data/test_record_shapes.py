"""Records in the shapes that data is published in, and the refusal of those that have none."""

import json
import re

import pytest

from knover.common.errors import UserError
from knover.data.live import dialogue_of_messages
from tests.data.shapes import bot, lines, notation, read, system, user

ONE, TWO = "U:a A:b", "U:a A:b U:c A:d"


def node(text, role, *replies, **fields):
    return {"text": text, "role": role, "replies": list(replies), **fields}


SHAPES = {
    "prompt and completion": ({"prompt": "a", "completion": " b"}, ONE),
    "any letter case": ({"Question": "a", "ANSWER": "b", "System Prompt": "s"}, f"S:s {ONE}"),
    "input and output": ({"input": "a", "output": "b"}, ONE),
    "context and response": ({"Context": "a", "Response": "b"}, ONE),
    "an instruction beside a question": ({"instruction": "i", "question": "a", "answer": "b"}, "U:i\n\na A:b"),
    "Dolly": ({"instruction": "a", "context": "k", "response": "b"}, "U:a\n\nk A:b"),
    "history in pairs": ({"query": "c", "response": "d", "history": [["a", "b"]]}, TWO),
    "history in messages": ({"query": "c", "response": "d", "history": [user("a"), bot("b")]}, TWO),
    "a context of turns": ({"context": ["a", "b", "c"], "response": "d"}, "U:a A0:b U:c A:d"),
    "turns in the prompt": ({"prompt": [user("a"), bot("b"), user("c")], "completion": [bot("d")]}, "U:a A0:b U:c A:d"),
    "src and tgt": ({"src": "a [SEP] b [SEP] c", "tgt": "d"}, "U:a A0:b U:c A:d"),
    "a number as the answer": ({"question": "a", "answer": 0}, "U:a A:0"),
    "pairs as objects": ({"conversation": [{"human": "a", "assistant": "b"}, {"input": "c", "output": "d"}]}, TWO),
    "pairs as lists": ({"turns": [["a", "b"], ["c", "d"]]}, TWO),
    "a role and a text as a list": ({"messages": [["human", "a"], ["ai", "b"]]}, ONE),
    "a list for each field": ({"conversations": {"from": ["human", "gpt"], "value": ["a", "b"]}}, ONE),
    "bare lists of messages": (lines([user("a"), bot("b")], [user("c"), bot("d")]), "U:a A:b; U:c A:d"),
    "one bare list of messages": (json.dumps([system("s"), user("a"), bot("b")], indent=1), f"S:s {ONE}"),
    "bare lists of turns": (lines(["a", "b", "c"], ["d", "e"]), "-:a -:b -:c; -:d -:e"),
    "an array of lists": (json.dumps([["a", "b", "c"], ["d", "e"]]), "-:a -:b -:c; -:d -:e"),
    "turns under data": (lines({"id": 1, "data": ["a", "b"]}, {"id": 2, "data": ["c", "d"]}), "-:a -:b; -:c -:d"),
    "records under data": ({"version": 1, "data": [{"prompt": "a", "answer": "b"}] * 2}, f"{ONE}; {ONE}"),
    "records under conversations": ({"conversations": [{"messages": [user("a"), bot("b")]}] * 2}, f"{ONE}; {ONE}"),
    "lists keyed by id": ({"d1": [user("a"), bot("b")], "d2": [user("c"), bot("d")]}, "U:a A:b; U:c A:d"),
    "speakers with names": (
        {"dialog": [{"speaker": name, "text": text} for name, text in zip("XXY", "abc", strict=True)]},
        "-:a\nb -:c",
    ),
    "a user and a system": ({"turns": [{"speaker": "USER", "text": "a"}, {"speaker": "SYSTEM", "text": "b"}]}, ONE),
    "a transcript": ({"text": "### Human: a### Assistant: b### Human: c### Assistant: d"}, TWO),
    "a transcript as the prompt": ({"prompt": "\n\nHuman: a\n\nAssistant:", "response": " b"}, ONE),
    "a tree": (
        {"prompt": node("a", "prompter", node("x", "assistant", rank=1), node("b", "assistant", rank=0))},
        ONE,
    ),
    "a tree whose best reply is deleted": (
        node("a", "prompter", node("x", "assistant", rank=0, deleted=True), node("b", "assistant", rank=1)),
        ONE,
    ),
    "rows linked to parents, in any order": (
        lines(
            {"message_id": 3, "parent_id": 1, "role": "assistant", "text": "b", "rank": 0},
            {"message_id": 4, "parent_id": None, "role": "prompter", "text": "c"},
            {"message_id": 2, "parent_id": 1, "role": "assistant", "text": "x", "rank": 1},
            {"message_id": 1, "parent_id": None, "role": "prompter", "text": "a"},
            {"message_id": 5, "parent_id": 4, "role": "assistant", "text": "d"},
        ),
        "U:a A:b; U:c A:d",
    ),
    "linked rows as pandas saves them": (",id,parent_id,role,text\n0,1,,user,a\n1,2,1.0,assistant,b\n", ONE),
    "a table of questions": ("Question;Answer\na;b\n", ONE),
    "a table with a system column": ("system\tsrc\ttgt\ns\ta\tb\n", f"S:s {ONE}"),
    "messages in a cell": (
        "messages\n\"[{'role': 'user', 'content': 'a'}, {'role': 'assistant', 'content': 'b'}]\"",
        ONE,
    ),
    "an utterance in each row, interleaved and out of order": (
        "conversation_id,turn,speaker,text\n1,10,agent,b\n2,1,customer,c\n1,2,customer,a\n2,2,agent,d\n",
        "U:a A:b; U:c A:d",
    ),
    "utterances of which one has lost its number": ("chat_id,turn,role,text\n1,n/a,user,a\n1,2,bot,b\n", ONE),
    "a list for each column": ({"question": ["a", "c"], "answer": ["b", "d"]}, "U:a A:b; U:c A:d"),
    "utterances without speakers": ("dialogue_id\tutterance\n1\ta\n1\tb\n2\tc\n2\td\n", "-:a -:b; -:c -:d"),
    "utterances whose numbers start again": (
        "turn,role,content\n0,user,a\n1,assistant,b\n0,user,c\n1,assistant,d\n",
        "U:a A:b; U:c A:d",
    ),
    "an exchange in each row": ("session_id,question,answer\n7,a,b\n7,c,d\n8,a,b\n", f"{TWO}; {ONE}"),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_usual_shape_is_read_as_it_is(shape, tmp_path):
    content, expected = SHAPES[shape]
    name = "data.csv" if shape == "messages in a cell" else "data"
    assert notation(read(tmp_path, content, name)[0]) == expected


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("Ask,Told\na,b\n", {"field_names": "SRC=ask, tgt=TOLD"}, ONE),
        ({"q": "a", "k": "c", "r": "b"}, {"field_names": "prompt=q,input=k,tgt=r"}, "U:a\n\nc A:b"),
        ("question,answer\nb,a\n", {"field_names": "src=answer,tgt=question"}, ONE),
        (
            {"talk": [{"who": "Guest", "said": "a"}, {"who": "host", "said": "b"}]},
            {"field_names": "messages=talk,role=who,content=said", "role_names": "user=guest,assistant=host"},
            ONE,
        ),
        ({"prompt": "a", "answer": "b", "label": 0}, {"field_names": "label=", "skips_bad_replies": True}, ONE),
        ("a\tb\tc\nd\te\n", {"data_format": "turns"}, "-:a -:b -:c; -:d -:e"),
    ],
)
def test_names_of_ones_own(content, options, expected, tmp_path):
    rows, warnings = read(tmp_path, content, **options)
    assert (notation(rows), warnings) == (expected, "")


@pytest.mark.parametrize(
    ("content", "context"),
    [
        ("Text,Category\nhi,card arrival\n", ["hi"]),
        ("src\ttgt\tcategory\nhi [SEP] ho\tignored\tcard arrival\n", ["hi", "ho"]),
        ({"text": "hi", "category": "card arrival"}, ["hi"]),
        ({"messages": [user("hi"), bot("ho")], "category": "card arrival"}, ["hi", "ho"]),
    ],
)
def test_a_task_gets_its_own_columns_and_may_have_no_replies(content, context, tmp_path):
    (row,), _ = read(tmp_path, content, field_names="label=category", task_columns=("label",), has_replies=False)
    assert ([turn.content for turn in row.context], row.reply, row.fields) == (context, None, {"label": "card arrival"})


@pytest.mark.parametrize(
    "content",
    [
        {"id": "7", "问题": "几点开门？", "回答": "七点。"},
        {"question": "a", "told": "b"},
        {"talk": [user("a"), bot("b")], "topic": "x"},
        "Customer Says,Agent Says\na,b\n",
        "question,told\na,b\n",
        {"messages": [{"role": "guest", "content": "a"}, {"role": "host", "content": "b"}]},
        {"messages": [{"who": "user", "said": "a"}, {"who": "assistant", "said": "b"}]},
        "Is it open?\tYes.\tSince when?\n",
    ],
)
def test_a_refusal_gives_a_remedy_that_works(content, tmp_path):
    content = content if isinstance(content, str) else lines(content, content)
    with pytest.raises(UserError) as refusal:
        read(tmp_path, content)
    message = str(refusal.value)
    assert "skip_bad_rows" not in message and "\\u" not in message
    option, value = re.findall(r'(field_names|role_names|data_format)=(?:"([^"]+)"|turns)', message)[-1]
    assert read(tmp_path, content, **{option: value or "turns"})[0]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ({"messages": [user(["渡口", None])]}, {}, "line 1: message 0: expected a text part to be text"),
        ({"prompt": None, "answer": "b", "note": "x"}, {}, 'expected text in "prompt", found it empty'),
        ({"messages": {"渡口": 1}}, {}, "渡口"),
        ("text:a    labels:b\n", {}, "line 1: expected a tab before labels:, found spaces"),
        ("id,parent_id,role,text\n1,9,user,a\n", {}, "line 2: expected a message with the id '9'"),
        ("id,parent_id,role,text\n1,2,user,a\n2,1,assistant,b\n", {}, "in a circle"),
        ({"prompt": "a", "answer": "b", "weight": "heavy"}, {}, "expected a reply's weight to be a number"),
        (lines({"question": ["a", "c"], "answer": ["b", "d"]}) * 2, {}, "a list for each column"),
        (lines({"question": {"0": "a"}, "answer": {"0": "b"}}) * 2, {}, "a list for each column"),
        ("src,tgt\na,b\n", {"field_names": "text=src"}, "Ours comes first: write src=text"),
        ("src,tgt\na,b\n", {"role_names": "guest"}, "expected pairs"),
    ],
)
def test_a_refusal_names_the_cause(content, options, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content, **options)


def test_an_unused_key_is_a_warning_if_it_is_common_or_resembles_one_that_matters(tmp_path):
    records = [{"messages": [user("a"), bot("b")], "id": index, "topic": "x"} for index in range(9)]
    records[0]["note"] = "rare"
    records[1]["messages"][1]["wieght"] = 0
    _, warnings = read(tmp_path, lines(*records))
    assert warnings.splitlines() == [
        "9 values of the key 'topic' are not used",
        "1 value of the key 'wieght' is not used (did you mean weight?)",
    ]
    assert "did you mean episode_done" in read(tmp_path, "text:a\tlabels:b\tepisode_end:True\n")[1]


def test_a_request_is_read_as_a_file_is(tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "developer", "content": "s"},
        user([{"type": "text", "text": "a"}]),
        user("    indented\n    twice\n"),
        bot(None, tool_calls=[call], reasoning_content="t"),
        {"role": "tool", "content": "r", "tool_call_id": "1"},
        bot("b"),
        system("later"),
        user("c", knowledge="k"),
    ]
    rows, _ = read(tmp_path, {"messages": messages}, allows_open_end=True)
    assert rows[-1] == dialogue_of_messages(messages)
    assert notation(rows) == "S:s U:a\n    indented\n    twice A: T:r A:b S:later U:c"
    assert [item.content for item in rows[-1].knowledge] == ["k"]
