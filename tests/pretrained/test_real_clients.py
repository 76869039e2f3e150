"""The openai client and lm-evaluation-harness against SmolLM2. They skip where the hub cannot be reached."""

import json
import re
from typing import Literal

import openai
import pydantic
import pytest

from tests.pretrained.oracle import need
from tests.serving.servers import messages, serving_in_process
from tests.support import ROOT, write

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    {"question": "What is the capital of France?", "choices": ["Paris", "The capital", "a crème brûlée"], "answer": 0},
    {"question": "What is 2 + 2?", "choices": ["22", "4", "five"], "answer": 1},
    {"question": "What do bees make?", "choices": ["Steel", "Milk", "Honey"], "answer": 2},
]


@pytest.fixture(scope="module")
def server():
    """With the decoding options of package/chat/server.conf."""
    with serving_in_process(init_params=need(SMOL), topk=20, temperature=0.5, repetition_penalty=1.1) as running:
        yield running


class Weather(pydantic.BaseModel):
    """Get the weather in a city."""

    city: str
    unit: Literal["celsius", "fahrenheit"]


class Person(pydantic.BaseModel):
    name: str
    age: int


def test_tool_calling(server):
    chat, turns = server.client().chat.completions, messages("What is the weather in Paris, in celsius?")
    request = {"model": SMOL, "tools": [openai.pydantic_function_tool(Weather)], "temperature": 0, "max_tokens": 60}
    [choice] = chat.parse(messages=turns, tool_choice="required", **request).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.parsed_arguments.city) == ("tool_calls", "Paris")

    named = {"type": "function", "function": {"name": "Weather"}}
    with chat.stream(messages=turns, tool_choice=named, **request) as stream:
        pieces = [event.arguments_delta for event in stream if event.type == "tool_calls.function.arguments.delta"]
    assert len(pieces) > 4 and "".join(pieces) == call.function.arguments

    turns += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "It is 17 degrees and sunny."}]
    assert "17" in chat.create(messages=turns, **request | {"max_tokens": 30}).choices[0].message.content


def test_structured_outputs(server):
    chat = server.client().chat.completions
    turns = messages("Mara is 34 years old. Give her name and age as JSON.")
    found = chat.parse(model=SMOL, messages=turns, response_format=Person, temperature=0)
    assert found.choices[0].message.parsed == Person(name="Mara", age=34)
    found = chat.create(model=SMOL, messages=turns, response_format={"type": "json_object"}, seed=1, max_tokens=30)
    assert isinstance(json.loads(found.choices[0].message.content), dict)


def test_the_examples_of_the_page_on_decoding(capsys):
    need(SMOL)
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "decoding.md").read_text(), re.DOTALL)), {})
    person, call, *_ = capsys.readouterr().out.splitlines()
    assert json.loads(person) == {"name": "Mara", "age": 34} and call.startswith('weather {"city":')


def test_lm_evaluation_harness_scores_as_it_does_on_transformers(server, tmp_path):
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.tasks import TaskManager

    rows = write(tmp_path / "rows.jsonl", "".join(json.dumps(row) + "\n" for row in QUESTIONS))
    data = {"data_files": {"test": str(rows)}, "cache_dir": str(tmp_path / "cache")}
    shared = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    shared["doc_to_text"] = "Question: {{question}}\nAnswer:"
    tasks = [
        {"task": "choose", "output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"}
        | {"metric_list": [{"metric": "acc"}]},
        {"task": "write", "output_type": "generate_until", "doc_to_target": " {{choices[answer]}}"}
        | {"generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 8, "do_sample": False}}
        | {"metric_list": [{"metric": "exact_match"}]},
    ]
    for task in tasks:
        write(tmp_path / "tasks" / f"{task['task']}.yaml", json.dumps(shared | task))

    def evaluate(kind, **arguments):
        manager = TaskManager(include_path=str(tmp_path / "tasks"), include_defaults=False)
        return lm_eval.simple_evaluate(
            kind, arguments, tasks=["choose", "write"], task_manager=manager, batch_size=4, bootstrap_iters=0
        )

    ours = evaluate("local-completions", model=SMOL, base_url=f"{server.url}/v1/completions", max_retries=1)
    theirs = evaluate("hf", pretrained=SMOL, dtype="float32", device="cpu")

    def responses(found, task):
        return [response for sample in found["samples"][task] for [response] in sample["resps"]]

    (scores, greedy), (expected, expected_greedy) = (
        zip(*responses(item, "choose"), strict=True) for item in (ours, theirs)
    )
    assert len(scores) == 9 and any(greedy) and not all(greedy)
    assert scores == pytest.approx(expected, abs=1e-3) and greedy == expected_greedy
    assert responses(ours, "write") == responses(theirs, "write")
    assert ours["results"] == theirs["results"]
