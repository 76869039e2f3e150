import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from knover.common.errors import UserError
from knover.common.reading import MAX_LINE_LENGTH
from knover.common.registry import DATA_FORMATS
from knover.data import json_records
from knover.data.dialogue import Dialogue
from knover.data.formats.base import Reading
from knover.data.message import messages_of_texts
from knover.data.rows import RowReader
from tests.support import CORPORA, TOKENIZER, losses, needs_reference, output_rows, plan, run, same_bits, write

CHATS = [["Hi!", 'Hello, "you".', "Is it late?", "No."], ["Café?", "Yes; 谢谢."]]
EXPECTED = [(turns[:index], turns[index]) for turns in CHATS for index in range(1, len(turns), 2)]


def pairs(turns):
    return list(zip(turns[::2], turns[1::2], strict=True))


def messages(turns, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, (roles[index % 2], turn), strict=True)) for index, turn in enumerate(turns)]


def table(delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(
        [("src", "tgt"), *((" [SEP] ".join(a), b) for a, b in EXPECTED)]
    )
    return text.getvalue()


FILES = {
    "tsv": table("\t"),
    "csv": table(","),
    "messages": "".join(json.dumps({"messages": messages(turns)}) + "\n" for turns in CHATS),
    "sharegpt": json.dumps(
        [{"id": 1, "conversations": messages(t, ("from", "value"), ("human", "gpt"))} for t in CHATS], indent=2
    ),
    "alpaca": json.dumps(
        [{"instruction": t[-2], "input": "", "output": t[-1], "history": pairs(t[:-2])} for t in CHATS]
    ),
    "parlai": "".join("\n".join(f"text:{a}\tlabels:{b}" for a, b in pairs(t)) + "\tepisode_done:True\n" for t in CHATS),
    "convai2": "".join(f"{n} {a}\t{b}\n" for turns in CHATS for n, (a, b) in enumerate(pairs(turns), 1)),
    "dailydialog": "".join(" __eou__ ".join(turns) + " __eou__\n" for turns in CHATS),
}
SAVED = {
    "clean": str,
    "Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "bare CR, blank lines, no end": lambda text: ("\n" + text.replace("\n", "\n\n")).replace("\n", "\r").rstrip(),
    "UTF-16, gzipped": lambda text: gzip.compress(text.encode("utf-16")),
}


def read(path, **reading):
    reader = RowReader([path], Reading(**reading))
    return list(reader.read(lambda _, row: row)), +reader.remarks


def texts(rows):
    return [([turn.content for turn in row.context], row.reply and row.reply.content) for row in rows]


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", FILES)
def test_the_same_dialogues_give_the_same_rows(name, saved, tmp_path):
    path = write(tmp_path / "data", SAVED[saved](FILES[name]))
    for data_format in ("raw", name):
        assert texts(read(path, data_format=data_format, reply_turns="assistant")[0]) == EXPECTED


def test_every_format_trains_to_the_same_bits_and_infers(training, tmp_path):
    for name, content in FILES.items():
        path = write(tmp_path / f"{name}.data", content)
        run(
            "train", **training | {"train_file": path, "valid_file": path, "save_path": name}, reply_turns="assistant"
        ).ok()
        assert same_bits("tsv/latest", f"{name}/latest")
        run("infer", init_params="tsv/latest", infer_file=path, reply_turns="assistant", max_dec_len=3).ok()
        assert len(output_rows("output")) == 3


def test_without_roles_every_turn_after_the_first_is_a_reply(tmp_path):
    everything = [(turns[:index], turns[index]) for turns in CHATS for index in range(1, len(turns))]
    assert texts(read(write(tmp_path / "a", FILES["dailydialog"]))[0]) == everything
    assert texts(read(write(tmp_path / "b", FILES["messages"]), reply_turns="all")[0]) == everything
    assert texts(read(tmp_path / "b", teachable_replies=lambda row: range(len(row.context)))[0]) == EXPECTED[1:]


PERSONAS = {
    "messages": json.dumps(
        {"messages": [{"role": "system", "content": "I cook.\nI sing."}, *messages(["Hi!", "Yes."])]}
    ),
    "alpaca": json.dumps({"system": "I cook.\nI sing.", "instruction": "Hi!", "output": "Yes."}),
    "parlai": "text:your persona: I cook.\\nyour persona: I sing.\\nHi!\tlabels:Yes.",
    "convai2": "1 your persona: I cook.\n2 your persona: I sing.\n3 Hi!\tYes.\t\tNo.|Yes.",
}


@pytest.mark.parametrize("name", PERSONAS)
@pytest.mark.parametrize(
    ("budget", "as_table"),
    [
        (20, "src\tknowledge\ttgt\nHi!\tI cook. [SEP] I sing.\tYes."),
        (0, "src\ttgt\nI cook. [SEP] I sing. [SEP] Hi!\tYes."),
    ],
)
def test_a_persona_is_knowledge_or_else_leads_the_context(name, budget, as_table, training, tmp_path):
    def records(content):
        job = plan("train", **training | {"train_file": write(tmp_path / "data", content)}, max_knowledge_len=budget)
        return [example.record for example in job.data]

    assert records(PERSONAS[name]) == records(as_table)


def test_what_is_not_trained_on_is_counted_and_reported(trained, tmp_path):
    chat = [
        {"role": "user", "content": [{"type": "text", "text": "Look."}]},
        {"role": "user", "content": "Well?"},
        {"role": "assistant", "content": "Wrong.", "weight": 0},
        {"role": "user", "content": "No."},
        {"role": "assistant", "content": "Right."},
        {"role": "user", "content": "Thanks."},
    ]
    path = write(tmp_path / "chat.jsonl", json.dumps({"messages": chat}))
    rows, remarks = read(path)
    assert texts(rows) == [(["Look.\nWell?", "Wrong.", "No."], "Right.")]
    assert [turn.is_learnt for turn in rows[0].context] == [True, False, True]
    assert sorted(remarks.values()) == [1, 1, 1]
    assert "1 reply has weight 0" in run("evaluate", init_params=trained["Plato"], eval_file=path).ok().out
    assert texts(read(path, allows_open_end=True)[0])[-1] == (
        ["Look.\nWell?", "Wrong.", "No.", "Right.", "Thanks."],
        None,
    )


GOOD = FILES["messages"].splitlines()[1]
BAD_ROWS = {
    "expected 2 cells": "src\ttgt\nHi\n" + "Café?\tYes; 谢谢.\n",
    "expected JSON, found an error": f'\n{{"messages": [\n{GOOD}',
    'expected an object with "messages"': f'\n{{"text": 1}}\n{GOOD}',
    'expected a "role"': f'\n{{"messages": [{{"role": "narrator"}}]}}\n{GOOD}',
    'expected "content" to be text, found .null': f'\n{{"messages": [{{"role": "user"}}]}}\n{GOOD}',
    'whose "type" is text': f'\n{{"messages": [{{"role": " User", "content": [{{"type": "txet"}}]}}]}}\n{GOOD}',
    "surrogate": f'\n{{"messages": [{{"role": "user", "content": "\\ud83d"}}]}}\n{GOOD}',
    "nested at most 100": f'\n{{"messages": {"[" * 150}{"]" * 150}}}\n{GOOD}',
    "nested at most 100 deep": f'\n{{"messages": {"[" * 500_000}\n{GOOD}',
    'expected "output"': '[\n{"instruction": "Hi"},\n{"instruction": "Café?", "output": "Yes; 谢谢."}]',
    "expected text:": "text:Hi\tlabels:Yes\nstray\tepisode_done:True\ntext:Café?\tlabels:Yes; 谢谢.",
    "expected a number": "1 Hi\tYes\n2 No reply\n1 Café?\tYes; 谢谢.",
    "expected turns that end": "Café? __eou__ Yes; 谢谢. __eou__\nstray",
}


@pytest.mark.parametrize("message", BAD_ROWS)
def test_a_bad_row_is_named_or_skipped(message, tmp_path):
    path = write(tmp_path / "data", BAD_ROWS[message])
    with pytest.raises(UserError, match=f"data, line 2: .*{message}.*skip_bad_rows"):
        read(path)
    assert texts(read(path, skip_bad_rows=True)[0]) == EXPECTED[-1:]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FILES["sharegpt"][:-1], "line 35: .* the file is cut off"),
        (FILES["sharegpt"].replace('"Is it late?"', "Is it late?"), "line 15: expected JSON"),
        ('[{"instruction": "' + "a" * 2 * MAX_LINE_LENGTH, "a record can have 16,000,000"),
        ("[" + '{"instruction":' * 100_000, "nested at most"),
        ("[]", "has no rows"),
    ],
    ids=range(5),
)
def test_a_broken_array_cannot_be_skipped(content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(write(tmp_path / "data", content), skip_bad_rows=True)


def test_a_long_array_on_one_line_streams(tmp_path):
    records = [{"instruction": "a" * 5000, "output": str(index)} for index in range(1000)]
    rows, _ = read(write(tmp_path / "data", json.dumps(records)))
    assert [row.reply.content for row in rows] == [record["output"] for record in records]


def test_skipped_rows_are_counted_and_keep_their_lines_in_inference(training, trained, tmp_path):
    header, *rows = training["train_file"].read_text().splitlines(keepends=True)
    spoilt = write(tmp_path / "spoilt.tsv", "".join([header, "bad\n", *rows[:3], "a\tb\tc\n", *rows[3:], "bad\n"]))
    run("train", **training | {"save_path": "clean"}).ok()
    outcome = run("train", **training | {"train_file": spoilt}, skip_bad_rows=True).ok()
    assert "Skipping " + str(spoilt) + ", line 6" in outcome.err
    assert "skipped 3 bad rows" in outcome.err
    assert losses("out") == losses("clean")
    run(
        "infer", init_params=trained["NSPModel"], infer_file=spoilt, skip_bad_rows=True, output_name="data_id,score"
    ).ok()
    assert [int(row[0]) for row in output_rows("output")] == list(range(63))
    assert [int(row[0]) for row in output_rows("output") if not row[1]] == [0, 4, 62]
    only_bad = write(tmp_path / "bad.tsv", header + "bad\n")
    run("infer", init_params=trained["NSPModel"], infer_file=only_bad, skip_bad_rows=True).refused("has no rows")


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("gbk", "你好，今天天气怎么样？"),
        ("gbk", "你好"),
        ("shift_jis", "こんにちは、元気ですか。"),
        ("shift_jis", "はい"),
        ("cp1252", "Déjà vu, it’s the café à côté."),
    ],
)
def test_another_encoding_is_refused_with_its_name_and_read_on_request(encoding, text, trained, tmp_path):
    path = write(tmp_path / "data.tsv", f"src\ttgt\n{text}\tYes\n".encode(encoding))
    run("evaluate", init_params=trained["Plato"], eval_file=path).refused("data.tsv, line 2", "encoding=", encoding)
    assert texts(read(path, encoding=encoding)[0]) == [([text], "Yes")]
    marked = write(tmp_path / "utf8.tsv", f"\ufeffsrc\ttgt\n{text}\tYes\n")
    assert texts(read(marked, encoding=encoding)[0]) == [([text], "Yes")]
    openers = {
        "init_params": trained["Plato"],
        "in_file": write(tmp_path / "openers", text.encode(encoding)),
        "num_turn": 1,
    }
    assert json.loads(run("self_chat", **openers, encoding=encoding).ok().out)[0][0] == text
    run("self_chat", **openers, encoding="gkb").refused("none called 'gkb'")


def test_many_unknown_tokens_or_cuts_get_a_warning(trained, tmp_path):
    rows = write(tmp_path / "data.tsv", "src\ttgt\n你好，今天天气怎么样？\t很好 " + "very " * 200)
    err = run("evaluate", init_params=trained["Plato"], eval_file=rows).ok().err
    assert "100% of the rows had their reply cut" in err
    err = run("infer", init_params=trained["Plato"], infer_file=write(rows, "src\n你好，今天天气怎么样？")).ok().err
    assert "of the tokens are unknown" in err
    assert "build_tokenizer" in err


def test_breaks_in_a_reply_never_break_the_rows(trained, training, monkeypatch):
    odd = "a\tb\r\nc\u2028d\x85e"
    monkeypatch.setattr("knover.data.tokenizers.sentence_piece.SentencePieceTokenizer.decode", lambda self, ids: odd)
    run(
        "infer", init_params=trained["Plato"], infer_file="valid.tsv", output_name="response,candidates", max_dec_len=2
    ).ok()
    with open("output/inference_output.txt", newline="") as file:
        rows = [line.split("\t") for line in file.read().splitlines()]
    assert [(response, json.loads(candidates)[0]["response"]) for response, candidates in rows] == [
        ("a b c d e", odd)
    ] * 8


words = st.lists(st.text("ab\"',;|:{}[]é你🙂1", min_size=1, max_size=6), min_size=1, max_size=3).map(
    lambda parts: "w" + " ".join(parts)
)
chats = st.lists(st.lists(st.tuples(words, words), min_size=1, max_size=3), min_size=1, max_size=4)


@given(chats, st.sampled_from(list(FILES)), st.sampled_from(list(SAVED)), st.integers(1, 200))
def test_whatever_is_written_is_read_back(tmp_path_factory, chats, name, saved, block):
    rows = []
    for index, exchanges in enumerate(chats):
        turns = messages_of_texts([f"{index} {text}" for pair in exchanges for text in pair], last_role="assistant")
        rows += [Dialogue(tuple(turns[:place]), turns[place]) for place in range(1, len(turns), 2)]
    path = write(tmp_path_factory.mktemp("data") / "data", SAVED[saved]("\n".join(DATA_FORMATS.load(name).lines(rows))))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_records, "_BLOCK", block)
        assert read(path, reply_turns="assistant")[0] == rows


@given(st.sampled_from(list(FILES)), st.data())
def test_a_damaged_file_gives_rows_or_a_clear_error(tmp_path_factory, name, data):
    content = FILES[name].encode()
    start = data.draw(st.integers(0, len(content)))
    content = content[:start] + data.draw(st.binary(max_size=3)) + content[start + data.draw(st.integers(0, 40)) :]
    path = write(tmp_path_factory.mktemp("data") / "data", content)
    try:
        assert read(path)[0]
    except UserError as error:
        assert str(path) in str(error)


@needs_reference
@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("openai_messages.jsonl", 50),
        ("openai_messages_tools.jsonl", 10),
        ("messages_typed_content.jsonl", 50),
        ("sharegpt.json", 1000),
        ("alpaca.json", 100),
        ("alpaca_identity.json", 91),
        ("parlai_text.txt", 66),
    ],
)
def test_real_samples(name, count):
    assert len(read(CORPORA / "formats" / name)[0]) == count


@needs_reference
def test_real_files_of_the_same_dialogues_agree(tmp_path):
    assert read(CORPORA / "formats" / "convai2_valid.txt")[0] == read(CORPORA / "formats" / "parlai_text.txt")[0]
    for name, path in {"a": "original/dialogues_validation.txt.gz", "b": "valid.tsv.gz"}.items():
        run("pre_numericalize", input_file=CORPORA / "dailydialog" / path, output_file=name, **TOKENIZER).ok()
    assert (tmp_path / "a").read_text() == (tmp_path / "b").read_text()


def test_with_train_on_inputs_a_dialogue_is_learnt_once(training, tmp_path):
    data = write(tmp_path / "a.txt", "".join(f"{word} __eou__ " for word in ("a", "the", "I", "you", "it", "to")))
    for options, replies in (
        ({}, ["the", "I", "you", "it", "to"]),
        ({"train_on_inputs": True}, ["to"]),
        ({"train_on_inputs": True, "max_src_len": 5}, ["the", "you", "to"]),
    ):
        rows = plan("train", **training | {"train_file": data} | options).data
        assert [example.dialogue.reply.content for example in rows] == replies


@pytest.mark.parametrize(
    ("content", "remark"),
    [
        ("text:Hi\tlabels:Yes\ttopic:Tea", "the key 'topic' are not used"),
        (json.dumps({"messages": messages(["Hi", "Yes"]), "output": "No"}), "the key 'output' are not used"),
        (json.dumps({"messages": messages(["Hi", "Tea?", "Yes"], roles=("assistant", "user"))}), "opening turns"),
    ],
)
def test_whatever_is_not_learnt_is_counted(content, remark, tmp_path):
    _, remarks = read(write(tmp_path / "data", content))
    assert [(remark in text, count) for text, count in remarks.items()] == [(True, 1)]


def test_the_user_s_last_turn_is_answered_whichever_turns_are_replies(tmp_path):
    path = write(tmp_path / "data", json.dumps({"messages": messages(["a", "b", "c"])}))
    rows, _ = read(path, reply_turns="all", allows_open_end=True)
    assert texts(rows) == [(["a"], "b"), (["a", "b"], "c"), (["a", "b", "c"], None)]
