"""A reply that is marked as bad is not learnt, nor one whose grounds the model cannot see."""

import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from knover.common.errors import UserError
from tests.data.shapes import bot, lines, notation, read, system, user
from tests.support import plan, run, write

CALL = {"id": "c1", "type": "function", "function": {"name": "timetable", "arguments": '{"port": "Oban"}'}}
TOOLS = [{"type": "function", "function": {"name": "timetable"}}]
GOOD = {"messages": [user("a"), bot("good")]}


def replies(rows):
    return [row.reply.content for row in rows]


@pytest.mark.parametrize(
    "mark",
    [
        {"weight": 0},
        {"loss": False},
        {"loss": "false"},
        {"Train": 0},
        {"training": False},
        {"loss_weight": 0.0},
        {"masked": True},
        {"label": False},
        {"label": "bad"},
        {"label": "0.00E+00"},
        {"kto_tag": False},
        {"thumbs": "down"},
        {"feedback": -1},
        {"rejected": True},
        {"chosen": False},
        {"weight": 1, "loss": False},
    ],
    ids=str,
)
def test_a_mark_in_any_usual_spelling_and_place(mark, tmp_path):
    cells = ",".join(map(str, mark.values()))
    contents = [
        lines({"messages": [user("a"), bot("bad", **mark)]}, GOOD),
        lines({"messages": [user("a"), bot("bad")], **mark}, GOOD),
        lines({"prompt": "a", "completion": "bad", **mark}, GOOD),
        *(
            f"{names},{','.join(mark)}\na,bad,{cells}\na,good{',' * len(mark)}\n"
            for names in ("src,tgt", "query,answer")
        ),
        "text:a\tlabels:bad\t" + "\t".join(f"{key}:{value}" for key, value in mark.items()) + "\ntext:c\tlabels:good",
    ]
    for content in contents:
        assert replies(read(tmp_path, content, skips_bad_replies=True, needs_labels=False)[0]) == ["good"], content


PREFERENCES = {
    "TRL, texts": {"prompt": "a", "chosen": "good", "rejected": "bad"},
    "TRL, messages": {"prompt": [user("a")], "chosen": [bot("good")], "rejected": [bot("bad")]},
    "TRL, whole conversations": {"chosen": [user("a"), bot("good")], "rejected": [user("a"), bot("bad")]},
    "UltraFeedback": {"prompt": "a", **GOOD, "chosen": GOOD["messages"], "rejected": [user("a"), bot("bad")]},
    "Axolotl": {"instruction": "a", "chosen_response": "good", "rejected_response": "bad"},
    "LLaMA-Factory": {
        "conversations": [{"from": "human", "value": "a"}],
        "chosen": {"from": "gpt", "value": "good"},
        "rejected": {"from": "gpt", "value": "bad"},
    },
    "Anthropic": {"chosen": "\n\nHuman: a\n\nAssistant: good", "rejected": "\n\nHuman: a\n\nAssistant: bad"},
    "OpenAI": {
        "input": {"messages": [user("a")]},
        "preferred_output": [bot("good")],
        "non_preferred_output": [bot("bad")],
    },
    "ms-swift": {**GOOD, "rejected_response": "bad"},
    "a table": "question,chosen,rejected\na,good,bad\n",
}


@pytest.mark.parametrize("form", PREFERENCES)
def test_the_chosen_reply_is_learnt_and_carries_the_rejected_one(form, tmp_path):
    rows, _ = read(tmp_path, PREFERENCES[form], skips_bad_replies=True)
    assert notation(rows) == "U:a A:good"
    assert [message.content for message in rows[0].reply.rejected] == ["bad"]


@pytest.mark.parametrize("content", ["src\ttgt\tlabel\na\tbad\t0\na\tgood\t1\n", lines(GOOD | {"label": False}, GOOD)])
def test_a_generator_passes_over_a_bad_reply_and_a_reranker_learns_from_it(content, training, trained, tmp_path):
    data = write(tmp_path / "data", content)
    files = {"train_file": data, "valid_file": data}
    assert [example.data_id for example in plan("train", **training | files).data] == [0]
    assert "marked as bad" in run("train", **training | files, inspect_data=True).ok().err
    assert next(iter(plan("train", **training | files | {"model": "NSPModel"}).data)).label == 0
    assert len(list(plan("infer", init_params=trained["Plato"], infer_file=data).data)) == 2


@pytest.mark.parametrize(
    ("turns", "fields", "what"),
    [
        ([user("c"), bot(None, tool_calls=[CALL]), {"role": "tool", "content": "r"}], {}, "a tool call"),
        ([user([{"type": "image_url", "image_url": {"url": "boat.jpg"}}])], {}, "an image"),
        ([user("<image>c")], {"images": ["boat.jpg"]}, "an image"),
        ([user([{"type": "tool_result", "tool_use_id": "1", "content": "r"}])], {}, "a tool's result"),
    ],
)
def test_what_follows_something_that_the_model_cannot_take_is_not_learnt(turns, fields, what, tmp_path):
    record = {"messages": [*GOOD["messages"], *turns, bot("ungrounded"), user("e"), bot("ungrounded")], **fields}
    rows, warnings = read(tmp_path, record, abilities=frozenset())
    assert replies(rows) == ["good"]
    assert f"1 conversation has {what}" in warnings


def test_tool_definitions_can_be_left_out_on_request(tmp_path):
    with pytest.raises(UserError, match=r"has no rows: .*tool definitions.*field_names=tools="):
        read(tmp_path, GOOD | {"tools": TOOLS}, abilities=frozenset())
    rows, warnings = read(tmp_path, GOOD | {"tools": TOOLS}, abilities=frozenset(), field_names="tools=")
    assert (replies(rows), warnings) == (["good"], "")


def test_knovers_models_see_later_system_turns_and_each_replys_knowledge(training, tmp_path):
    def records(content):
        job = plan("train", **training | {"train_file": write(tmp_path / "data", content)}, max_knowledge_len=20)
        return [example.record for example in job.data]

    chat = [user("a"), bot("the", knowledge=["I"]), system("you"), user("it"), bot("to")]
    table = "src\tknowledge\ttgt\na\tI\tthe\na [SEP] the [SEP] it\tyou\tto\n"
    assert records(lines({"messages": chat})) == records(table)


def test_train_on_inputs_leaves_out_a_marked_reply(training, tmp_path):
    data = write(tmp_path / "data", lines({"messages": [user("a"), bot("the", loss=False), user("it"), bot("to")]}))
    out = run("train", **training | {"train_file": data}, train_on_inputs=True, inspect_data=True).ok().out
    assert "Row 0: [CLS] ⟦▁a [SEP]⟧ ▁the [SEP] ⟦▁it [SEP]⟧ [CLS] ⟦▁to [SEP]⟧" in out


def test_warnings_come_before_the_first_step(training, tmp_path):
    data = write(tmp_path / "data", lines({"prompt": "a", "answer": "very " * 200, "topic": "x"}) * 9)
    for pool in (4, 100):
        options = {"train_file": data, "save_path": f"pool{pool}", "sort_pool_size": pool, "log_dir": f"log{pool}"}
        run("train", **training | options | {"max_steps": 1, "batch_size": 256}).ok()
        log = "".join(path.read_text() for path in (tmp_path / f"log{pool}").glob("*log*"))
        for warning in ("had their reply cut (max_tgt_len). Consider", "key 'topic' are not used"):
            assert log.count(warning) == 1 and log.index(warning) < log.index("step: 1")


texts = st.text('ab 渡\n"\\{', min_size=1, max_size=8).map(lambda text: f"x{text}x")
marks = st.fixed_dictionaries(
    {},
    optional={
        "reasoning_content": texts,
        "weight": st.sampled_from([0, 0.5]),
        "label": st.just(True),
        "rejected": texts.map(lambda text: [bot(text)]),
        "knowledge": st.lists(texts, min_size=1, max_size=2),
    },
) | st.just({"weight": 0, "label": False})
tool_use = texts.map(
    lambda text: [bot("", tool_calls=[CALL]), {"role": "tool", "content": text, "tool_call_id": "c1", "name": "f"}]
)
exchanges = st.builds(
    lambda later, asked, used, said, marked: [*later, user(asked), *used, bot(said, **marked)],
    st.lists(texts.map(system), max_size=1),
    texts,
    st.just([]) | tool_use,
    texts,
    marks,
)
records = st.builds(
    lambda parts, tools: {"messages": [message for part in parts for message in part], **tools},
    st.lists(exchanges, min_size=1, max_size=3),
    st.sampled_from([{}, {"tools": TOOLS}]),
)


@settings(max_examples=25)
@given(st.lists(records, min_size=1, max_size=3))
def test_convert_data_keeps_tools_reasoning_weights_and_preferences(tmp_path_factory, given_records):
    folder = tmp_path_factory.mktemp("convert")
    source = write(folder / "in.jsonl", lines(*given_records))
    for name in ("sharegpt.json", "out.jsonl"):
        assert "read back" not in run("convert_data", input_file=source, output_file=folder / name).ok().err
        source = folder / name
    assert list(map(json.loads, source.read_text().splitlines())) == given_records


@pytest.mark.parametrize("output_format", ["tsv", "alpaca", "parlai", "convai2", "dailydialog"])
def test_a_poorer_format_never_gets_a_bad_or_ungrounded_reply_as_a_good_one(output_format, tmp_path):
    with_tools = [user("c"), bot(None, tool_calls=[CALL]), {"role": "tool", "content": "r"}, bot("ungrounded")]
    source = write(tmp_path / "in", lines(GOOD, {"prompt": "a", "completion": "bad", "label": False}, with_tools))
    assert (
        "a tool call" in run("convert_data", input_file=source, output_file="out", output_format=output_format).ok().err
    )
    rows, _ = read(
        tmp_path, (tmp_path / "out").read_text(), skips_bad_replies=True, needs_labels=False, skip_bad_rows=True
    )
    assert replies(rows) == ["good"]


def test_the_names_of_classes_survive_conversion(tmp_path):
    source = write(tmp_path / "in.csv", "text,category\nHi,negative\nHo,card_arrival\n")
    run("convert_data", input_file=source, output_file="out.tsv", field_names="src=text,label=category").ok()
    assert (tmp_path / "out.tsv").read_text() == "src\tlabel\nHi\tnegative\nHo\tcard_arrival\n"


def test_the_rows_of_a_long_conversation_take_linear_memory(tmp_path):
    def peak(turns):
        record = {"messages": [(bot if index % 2 else user)(str(index)) for index in range(turns)]}
        tracemalloc.start()
        rows, _ = read(tmp_path, record)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert rows[-1].context[-1].content == str(turns - 2)
        return size

    assert peak(8000) < 6 * peak(2000)


def test_a_very_long_conversation_is_not_written_as_a_table(tmp_path):
    source = write(tmp_path / "in", lines([user("a"), bot("b")] * 501))
    run("convert_data", input_file=source, output_file="out.csv").refused("1,002 turns", "output_format=messages")
    run("convert_data", input_file=source, output_file="out.csv", output_format="messages").ok()
