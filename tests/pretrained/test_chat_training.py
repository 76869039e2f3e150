"""Thoughts, tools, the choice of a template, and one pass over a conversation, through the jobs."""

import json
import re
from datetime import date

import pytest

from tests.data.shapes import bot, lines, system, user
from tests.pretrained.oracle import CHATML, save_tiny
from tests.support import plan, run, write

END = "<|im_end|>"
# Its prompt opens a thought. It writes the last reply's thought, empty or not, and drops the earlier ones.
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% set thought, _, answer = m.content.rpartition('</think>') %}"
    "{% if loop.last and m.role == 'assistant' %}<think>\n{{ thought.replace('<think>', '') | trim }}\n</think>\n\n"
    "{% endif %}{{ answer | trim }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture
def inspect(llama, tmp_path):
    """The training rows as inspect_data shows them in text, and the job's outcome."""

    def inspect(content, **options):
        data = write(tmp_path / "data", content if isinstance(content, str) else lines({"messages": content}))
        budgets = {"max_src_len": 170, "max_knowledge_len": 20}
        outcome = run(
            "train", init_params=llama, train_file=data, valid_file=data, inspect_data=True, **budgets, **options
        )
        shown = outcome.ok().out.split("\n\nThe same, token by token")[0]
        return re.split(r"\n--- Row \d+\n", shown)[1:], outcome

    return inspect


def learnt(rows):
    return [re.findall(r"⟦(.*?)<\|im_end\|>⟧", row, re.DOTALL) for row in rows]


def test_an_answer_is_never_learnt_inside_an_open_thought(inspect):
    (row,), _ = inspect([user("A"), bot("B")], chat_template=THINKING)
    assert row.endswith(f"assistant\n<think>\n⟦\n</think>\n\nB{END}⟧")


@pytest.mark.parametrize("reply", [bot("B", reasoning_content="T"), bot("<think>T</think> B")])
def test_a_thought_that_later_turns_drop_is_learnt_in_a_row_of_its_own(inspect, reply):
    rows, outcome = inspect([user("A"), reply, user("C"), bot("D"), user("E"), bot("F")], chat_template=THINKING)
    assert learnt(rows) == [["T\n</think>\n\nB"], ["D", "\n</think>\n\nF"]]
    assert "reasoning" not in outcome.err


def test_without_a_place_for_reasoning_the_answer_is_learnt_with_a_warning(inspect):
    rows, outcome = inspect([user("A"), bot("B", reasoning_content="T")])
    assert learnt(rows) == [["B"]] and "1 reply loses its reasoning" in outcome.err


def test_tool_use_is_learnt_where_the_template_has_tools(inspect):
    call = {"function": {"name": "f", "arguments": json.dumps({"a": END})}}
    chat = [user("A"), bot("B"), user("C"), bot(None, tool_calls=[call]), {"role": "tool", "content": "R"}, bot("D")]
    rows, _ = inspect(chat[2:], chat_template="chatml_tools")
    assert re.findall("⟦(.*?)⟧", rows[0], re.DOTALL) == [
        f'<tool_call>\n{{"name": "f", "arguments": {{"a": "{END}"}}}}\n</tool_call>{END}',
        f"D{END}",
    ]
    rows, outcome = inspect(chat)
    assert learnt(rows) == [["B"]] and "a tool call" in outcome.err


def test_each_reply_is_learnt_with_its_own_facts_and_its_indentation(inspect):
    rows, _ = inspect(
        [user("A"), bot("B", knowledge="K"), system("S"), user("C"), bot("    D\n    E")], chat_template="chatml"
    )
    assert learnt(rows) == [["B"], ["    D\n    E"]]
    assert rows[0].startswith(f"<|im_start|>system\nK{END}") and "K" not in rows[1]
    assert f"B{END}\n<|im_start|>system\nS{END}\n<|im_start|>user\nC" in rows[1]


def test_without_a_system_turn_its_text_leads_the_users(inspect):
    template = "{% if 'system' in messages | map(attribute='role') %}{{ raise_exception('No') }}{% endif %}" + CHATML
    chat = [system("S"), user("A"), bot("B"), system("T"), user("C"), bot("D")]
    (row,), outcome = inspect(chat, chat_template=template)
    assert re.findall(r"user\n(.*?)<", row, re.DOTALL) == ["S\n\nA", "T\nC"]
    assert "1 had system text put into a user's turn" in outcome.out


@pytest.mark.parametrize(
    "content",
    [
        "src\ttgt\nA [SEP] B [SEP] C [SEP] D [SEP] E\tF\n",
        "src\ttgt\nA\tB\nA [SEP] B [SEP] C\tD\nA [SEP] B [SEP] C [SEP] D [SEP] E\tF\n",
        lines(*({"query": "ACE"[n], "response": "BDF"[n], "history": [["A", "B"], ["C", "D"]][:n]} for n in range(3))),
        lines(*({"context": list("ABCDE"[:n]), "response": "ABCDEF"[n]} for n in (1, 3, 5))),
    ],
)
def test_a_conversation_is_learnt_in_one_pass_whatever_the_files_form(inspect, content):
    assert learnt(inspect(content)[0]) == [["B", "D", "F"]]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("src\ttgt\nA\tB\nA [SEP] B\tC\nA [SEP] B [SEP] C\tD\n", [["C"], ["B", "D"]]),
        ("src\ttgt\nA [SEP] B [SEP] C\tD\nC [SEP] D [SEP] E\tF\n", [["B", "D"], ["F"]]),
        ("src\ttgt\tlabel\nA\tB\t0\nA [SEP] B [SEP] C\tD\t1\n", [["D"]]),
        ("src\ttgt\tknowledge\nA\tB\tK\nA [SEP] B [SEP] C\tD\tL\n", [["B"], ["D"]]),
    ],
    ids=["both speakers", "only the last turns", "a bad reply", "other knowledge"],
)
def test_each_reply_of_a_table_is_learnt_once(inspect, table, expected):
    assert learnt(inspect(table)[0]) == expected


def test_a_checkpoint_keeps_its_template_and_a_run_its_date(llama, tmp_path, monkeypatch):
    template = write(tmp_path / "dated.jinja", "{{ strftime_now('%Y') }} {{ greeting }}" + CHATML)
    data = write(tmp_path / "data", lines({"prompt": "A", "answer": "B"}))
    options = {"init_params": llama, "train_file": data, "valid_file": data, "save_path": "out"}
    options |= {"chat_template": template, "chat_template_kwargs": '{"greeting": "Ahoy"}'}

    def start(job):
        return job.tokenizer.decode(next(iter(job.data)).record.token_ids)[:9]

    class Past(date):
        today = classmethod(lambda cls: date(2001, 2, 3))

    with monkeypatch.context() as patch:
        patch.setattr("knover.data.templates.choice.date", Past)
        run("train", **options, max_steps=1).ok()
    assert (
        start(plan("train", **options | {"init_params": "", "init_checkpoint": "out/latest"}, max_steps=2))
        == "2001 Ahoy"
    )
    assert start(plan("infer", init_params="out/latest", infer_file=data)) == f"{date.today().year} Ahoy"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chat_template": "chatlm"}, "Did you mean chatml?"),
        ({"chat_template": "gemma"}, "added_tokens='<start_of_turn> <end_of_turn>'"),
        ({"chat_template": "{% if %}"}, "chat_template: the chat template is not valid"),
        ({"chat_template_kwargs": "enable_thinking=false"}, "expected JSON"),
        ({"chat_template_kwargs": '{"enable_thinking": false}'}, "does not use enable_thinking"),
        ({"template_date": "today"}, "expected a date"),
    ],
)
def test_a_wrong_template_option_is_refused(llama, options, message):
    run("interact", init_params=llama, **options).refused(message)


def test_a_template_may_take_a_switch_out_of_the_system_text(inspect):
    template = CHATML.replace("message.content |", "message.content.replace('/no_think', '') |")
    (row,), _ = inspect([system("Be /no_think brief. /no_think"), user("A"), bot("B")], chat_template=template)
    assert row.startswith(f"<|im_start|>system\nBe  brief.{END}") and learnt([row]) == [["B"]]
