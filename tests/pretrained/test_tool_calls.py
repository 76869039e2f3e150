"""Tools, JSON and thoughts under real chat templates. A script, or chance, stands in for the model."""

import json
import re
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest

from knover.config.decoding_options import DecodingOptions
from knover.data.builders.choice import make_builder
from knover.data.live import request_dialogue
from knover.decoding.draft import Draft, Request
from knover.decoding.preparation import Preparer
from tests.pretrained.oracle import CHATML, slow_except
from tests.pretrained.test_real_templates import FOLDER, ROOMY, tokenizers_for

pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="trl, which ships the templates, is not installed")

FARE = {
    "type": "object",
    "properties": {
        "port": {"type": "string", "description": "A port."},
        "deck": {"type": "string", "enum": ["up", "upper"], "description": "A deck."},
        "adults": {"type": "integer", "minimum": 1, "description": "How many."},
        "bags": {"type": "array", "items": {"$ref": "#/$defs/bag"}, "description": "Luggage."},
    },
    "required": ["port", "adults"],
    "$defs": {"bag": {"type": "object", "properties": {"kg": {"type": "number"}}, "required": ["kg"]}},
}
SCHEMAS = {"fare": FARE, "fare_table": {"type": "object", "properties": {}, "required": []}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Prices.", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
CALLS = [
    ("fare", {"port": '渡口 "a"\nb', "deck": "up", "adults": 12, "bags": [{"kg": 1.5}]}),
    ("fare_table", {}),
]
QUESTION = [{"role": "user", "content": "What is the fare?"}]
# Each of these has a format of its own for calls, with the most calls that a reply can have.
OWN_FORMATS = {"qwen2_5": 2, "qwen3": 2, "qwen3_thinking_2507": 2, "llama3_1": 1, "mistral_medium_3_5": 2}
OWN_FORMATS |= {"qwen3_coder": 2, "qwen3_5_think": 2, "glm4moe": 2, "glm4_7": 2, "nemotron_3_nano": 2}
WITHOUT_TOOLS = ["smollm2", "gemma3"]


class Model:
    def __init__(self, template, folder):
        source = template if "{" in template else (FOLDER / f"{template}.jinja").read_text()
        self.tokenizer, self.theirs = tokenizers_for(source, folder)
        self.size = self.tokenizer.size
        config = SimpleNamespace(
            vocab_size=self.size, max_position_embeddings=9000, type_vocab_size=0, role_type_size=0
        )
        self.preparer = Preparer(make_builder(self.tokenizer, ROOMY), config, is_cn=False)

    def prepare(self, messages=QUESTION, variables=None, **options):
        options = {
            name: value if isinstance(value, str | int) else json.dumps(value) for name, value in options.items()
        }
        options = DecodingOptions(**{"parse_reply": True, "max_dec_len": 900, "topk": 999} | options)
        variables = json.dumps(variables) if variables else ""
        request = Request(request_dialogue(messages), options, template_variables=variables)
        return request, self.preparer.live(request)

    def prompt(self, *given, **options):
        return self.tokenizer.spell(self.prepare(*given, **options)[1].example.record.token_ids)

    def reply(self, script="", seed=0, **options):
        """The model wants to write `script` and end, or without one anything. The stream must add up to the reply."""
        request, prepared = self.prepare(**options)
        search = self.preparer.search([prepared], [seed], request.decoding)
        draft = Draft(request, prepared.example, [], search, prepared.text, 0, has_one_candidate=True)
        wanted = [*self.theirs.encode(script, add_special_tokens=False), self.tokenizer.eos_id] if script else []
        deltas, rng = [], np.random.default_rng(seed)
        while search.live:
            logits = rng.normal(0, 1, (1, self.size)).astype(np.float32)
            logits[0, wanted[len(deltas) : len(deltas) + 1]] += 50
            search.step(logits)
            deltas.append(draft.delta())
        reply = prepared.text.candidate(search.done[0], 0.0)
        deltas.append(draft.delta(reply))

        assert "".join(delta.text for delta in deltas) == reply.text
        assert "".join(delta.reasoning for delta in deltas) == reply.reasoning
        assert tuple(token for delta in deltas for token in delta.logprobs) == reply.logprobs
        parts = [part for delta in deltas for part in delta.tool_calls]
        assert [part.name for part in parts if part.name] == [call.name for call in reply.tool_calls]
        for position, call in enumerate(reply.tool_calls):
            assert "".join(part.arguments for part in parts if part.position == position) == call.arguments
        return reply


def calling(calls, ids=("call00000", "call00001"), **fields):
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    listed = [{"id": key, "type": "function", "function": item} for key, item in zip(ids, functions, strict=False)]
    return {"role": "assistant", "content": "", "tool_calls": listed, **fields}


def calls_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


@pytest.mark.parametrize("name", slow_except(OWN_FORMATS, "qwen3", "llama3_1", "qwen3_5_think"))
def test_what_the_template_writes_for_calls_is_read_back(name, tmp_path):
    model = Model(name, tmp_path)
    prompt = model.theirs.apply_chat_template(QUESTION, tools=TOOLS, add_generation_prompt=True, tokenize=False)
    assert model.prompt(tools=TOOLS) == prompt

    calls = CALLS[: OWN_FORMATS[name]]
    thought = "Use <tool_call> tags." if "<think>" in model.tokenizer.template.source else ""
    message = calling(calls, ids=("call00000", "call00001"), reasoning_content=thought)
    whole = model.theirs.apply_chat_template([*QUESTION, message], tools=TOOLS, tokenize=False)
    script = (
        whole.removeprefix(prompt).rpartition(model.tokenizer.tokens[model.tokenizer.eos_id])[0] or whole[len(prompt) :]
    )
    for choice in ("auto", "required"):
        reply = model.reply(script, tools=TOOLS, tool_choice=choice)
        assert (calls_of(reply), reply.text, reply.reasoning) == (calls, "", thought)
        assert reply.finish_reason == "tool_calls"
    assert calls_of(model.reply(script, tools=TOOLS, parallel_tool_calls=False)) == calls[:1]

    used = [
        *QUESTION,
        calling(CALLS[:1]),
        {"role": "tool", "tool_call_id": "call00000", "name": "fare", "content": "4"},
    ]
    expected = model.theirs.apply_chat_template(used, tools=TOOLS, add_generation_prompt=True, tokenize=False)
    assert model.prompt(used, tools=TOOLS) == expected


@pytest.mark.parametrize("name", slow_except([*OWN_FORMATS, *WITHOUT_TOOLS], "qwen3_coder", "smollm2"))
def test_a_required_call_fits_its_schema_whatever_the_model_wants(name, tmp_path):
    model = Model(name, tmp_path)
    for seed, choice in enumerate(["required", "fare"]):
        reply = model.reply(seed=seed, tools=TOOLS, tool_choice=choice, max_dec_len=190)
        assert reply.tool_calls and len(reply.token_ids) <= 190 and not reply.text
        for called, arguments in calls_of(reply):
            jsonschema.validate(arguments, SCHEMAS[called])
            assert choice in ("required", called)


def test_a_template_without_tools_gets_them_as_text(tmp_path):
    model = Model(CHATML, tmp_path)
    used = [{"role": "system", "content": "Be kind."}, *QUESTION, calling(CALLS[1:]), {"role": "tool", "content": "4"}]
    call = '<tool_call>\n{"name": "fare_table", "arguments": {}}\n</tool_call>'
    prompt = model.prompt(used, tools=TOOLS)
    assert prompt.startswith("<|im_start|>system\nBe kind.\n\n") and json.dumps(TOOLS[0]["function"]) in prompt
    assert f"assistant\n{call}<|im_end|>\n<|im_start|>user\n<tool_response>\n4\n</tool_response>" in prompt
    assert "Prices" not in model.prompt(used, tools=TOOLS, tool_choice="none")

    reply = model.reply(f"One <b>moment</b>.\n{call}", tools=TOOLS, logprobs=True)
    assert (reply.text, calls_of(reply)) == ("One <b>moment</b>.", CALLS[1:])
    assert b"".join(token.bytes for token in reply.logprobs) == b"One <b>moment</b>.\n"
    assert model.reply("Four <tool", tools=TOOLS).text == "Four <tool"
    assert model.reply(call, tools=TOOLS, tool_choice="none").text == call


def test_a_schema_that_tags_cannot_hold_falls_back_to_json(tmp_path):
    schema = {"type": "object", "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
    tools = [{"name": "pick", "parameters": schema}]
    [(_, arguments)] = calls_of(Model("qwen3_coder", tmp_path).reply(tools=tools, tool_choice="pick", max_dec_len=90))
    jsonschema.validate(arguments, schema)


def test_a_template_that_insists_on_short_ids_takes_long_ones_too(tmp_path):
    template = (
        "{{ tools | tojson }}{% for message in messages %}{% for call in message.tool_calls or [] %}"
        "{% if call.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
        "[TOOL_CALLS]{{ call.function.name }}[CALL_ID]{{ call.id }}[ARGS]{{ call.function.arguments | tojson }}"
        "{% endfor %}{{ message.content }}{{ message.tool_call_id or '' }}</s>{% endfor %}"
    )
    result = {"role": "tool", "tool_call_id": "call_a1", "content": "Four:"}
    prompt = Model(template, tmp_path).prompt([*QUESTION, calling(CALLS[1:], ids=["call_a1"]), result], tools=TOOLS)
    assert re.search(r"fare_table\[CALL_ID\](\w{9})\[ARGS\]\{\}</s>Four:\1</s>$", prompt)


@pytest.mark.parametrize("name", ["qwen3", "llama3_1"])
def test_with_both_tools_and_a_schema_the_model_chooses(name, tmp_path):
    model = Model(name, tmp_path)
    schema = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
    options = {"tools": TOOLS, "response_format": schema}
    assert model.reply('{"name": "fare <tool_call>"}', **options).text == '{"name": "fare <tool_call>"}'
    call = model.prepare(**options)[1].text.form.call_format
    script = f"{call.opening}fare_table{call.middle}{{}}{call.closing}"
    assert calls_of(model.reply(script, **options)) == CALLS[1:]


@pytest.mark.parametrize(("name", "opening"), [("qwen3", "<think>\n"), ("qwen3_5_think", "")])
def test_reasoning_comes_apart_from_the_content(name, opening, tmp_path):
    model = Model(name, tmp_path)
    script = f"{opening}Two.\n\nPlus two.\n</think>\n\nFour.\n\nSo."
    reply = model.reply(script, stop="\n\n", logprobs=True)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Two.\n\nPlus two.", "Four.", "stop")
    assert b"".join(token.bytes for token in reply.logprobs).strip() == b"Four."
    cut = model.reply(script, max_dec_len=6)
    assert (cut.reasoning[:3], cut.text, cut.finish_reason) == ("Two", "", "length")
    assert model.reply(script, parse_reply=False).text.startswith("Two.")

    schema = {"type": "array", "items": {"type": "integer"}, "minItems": 1}
    reply = model.reply(f"{opening}Not [1].\n</think>\n\n[4]", response_format=schema)
    assert (reply.reasoning, reply.text) == ("Not [1].", "[4]")
    rambling = model.reply(opening + "Hm. " * 50, response_format=schema, max_dec_len=30)
    assert (json.loads(rambling.text), rambling.finish_reason) == ([1], "length")

    asked = [{"role": "user", "content": "What is <think>?"}]
    assert model.reply("A tag.", messages=asked, variables={"enable_thinking": False}).text == "A tag."


def test_template_variables(tmp_path):
    model = Model("qwen3", tmp_path)
    for variables in ({"enable_thinking": False}, {"enable_thinking": True}):
        expected = model.theirs.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False, **variables)
        assert model.prompt(variables=variables) == expected
    assert "does not use" in model.prepare(variables={"mood": 1})[1].notes[0]

    model = Model("{{ mood }}" + CHATML, tmp_path / "other")
    ids = model.prepare(variables={"mood": "<|im_end|>"})[1].example.record.token_ids
    assert model.tokenizer.spell(ids).startswith("<|im_end|>") and ids.count(model.tokenizer.eos_id) == 1


def test_continuing_a_reply(tmp_path):
    model = Model("qwen3", tmp_path)

    def started(text):
        return [*QUESTION, {"role": "assistant", "content": text}]

    for text in ("It is", "```json\n"):
        expected = model.theirs.apply_chat_template(started(text), continue_final_message=True, tokenize=False)
        assert model.prompt(started(text)) == expected
    assert model.reply(" four.", messages=started("It is")).text == " four."
    rest = model.reply(messages=started('{"port": "a'), response_format=FARE, max_dec_len=60).text
    jsonschema.validate(json.loads('{"port": "a' + rest), FARE)
