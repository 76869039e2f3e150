"""/v1/chat/completions, through the real openai client, on one of Knover's own models."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

import knover
from tests.serving.servers import messages, serving_in_process
from tests.support import REFERENCE

CHAT = ["Is it raining?", "Not yet.", "Shall we walk?"]
PORT = {"type": "object", "properties": {"port": {"type": "string"}, "adults": {"type": "integer"}}}
TOOLS = [
    {"type": "function", "function": {"name": "fare", "parameters": PORT | {"required": ["port", "adults"]}}},
    {"type": "function", "function": {"name": "time"}},
]
FARE = {"type": "function", "function": {"name": "fare"}}


@pytest.fixture(scope="module")
def options(trained):
    return {"init_params": trained["UnifiedTransformer"], "min_dec_len": 8, "max_dec_len": 40, "topk": 50}


@pytest.fixture(scope="module")
def server(options):
    with serving_in_process(**options, generate_seed=11) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return server.client()


@pytest.fixture(scope="module")
def bot(options):
    return knover.load(options["init_params"], **options)


def ask(client, turns=CHAT, **request):
    return client.chat.completions.create(model="any", messages=messages(*turns), **request)


def streamed(client, **request):
    with client.chat.completions.stream(model="any", messages=messages(*CHAT), **request) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        return chunks, stream.current_completion_snapshot


def text(completion):
    return completion.choices[0].message.content


def test_without_a_seed_each_request_is_sampled_anew(options, client, bot):
    assert text(ask(client)) == text(ask(client)) == bot.reply(CHAT)
    with serving_in_process(**options) as server:
        unseeded = server.client()
        assert len({text(ask(unseeded)) for _ in range(3)}) == 3
        assert text(ask(unseeded, seed=0)) == text(ask(unseeded, seed=0)) == bot.reply(CHAT, seed=0)
        assert server.post("/api/chitchat", json={"context": CHAT}).json()["reply"] == bot.reply(CHAT)


def test_streaming_choices_and_usage(client, bot):
    whole = ask(client, n=3)
    assert len({choice.message.content for choice in whole.choices}) == 3 and text(whole) == bot.reply(CHAT)
    chunks, final = streamed(client, n=3, max_tokens=1000, stream_options={"include_usage": True})
    whole = ask(client, n=3, max_completion_tokens=1000)
    assert len(chunks) > 18 and final.usage == whole.usage
    assert [item.message.content for item in final.choices] == [item.message.content for item in whole.choices]
    short = ask(client, max_tokens=3, n=2)
    assert (short.choices[0].finish_reason, short.usage.completion_tokens) == ("length", 6)
    assert short.usage.total_tokens == short.usage.prompt_tokens + 6 > 12


def test_max_tokens_is_lowered_to_what_fits(options, client):
    endless = {"max_tokens": 15000, "extra_body": {"ignore_eos": True}}
    found = ask(client, **endless)
    assert (found.choices[0].finish_reason, found.usage.total_tokens) == ("length", 300 + 1)  # the last is not fed
    with serving_in_process(**options, max_request_tokens=9) as server:
        assert ask(server.client(), **endless).usage.completion_tokens == 9


@pytest.mark.parametrize("name", ["big_max_tokens.json", "prefill.json"])
def test_requests_from_public_bug_reports(server, name):
    path = REFERENCE.parent / "faults" / name
    if not path.is_file():
        pytest.skip("../shared is absent")
    assert server.post(content=path.read_bytes()).json()["choices"][0]["message"]["content"]


def test_stop(client):
    whole = text(ask(client))
    stop = whole[9:16]
    stopped = ask(client, stop=["never said", stop])
    assert (text(stopped), stopped.choices[0].finish_reason) == (whole[: whole.index(stop)].rstrip(), "stop")
    assert text(streamed(client, stop=stop)[1]) == text(stopped)


def test_num_samples_is_not_ignored_under_beam_search(options):
    with serving_in_process(**options, decoding_strategy="beam_search") as server:
        request = {"messages": messages("Hi!"), "num_samples": 2, "max_tokens": 2, "candidates": True}
        assert server.post(json=request).json()["error"]["param"] == "num_samples"
        assert len(server.post(json=request | {"top_k": 5}).json()["choices"][0]["candidates"]) == 2


def test_temperature_0_is_plain_greedy_whatever_the_conf_says(options, bot):
    conf = {"repetition_penalty": 3, "ngram_blocking": 2, "presence_penalty": 2, "decoding_strategy": "beam_search"}
    with serving_in_process(**options | conf) as server:
        client = server.client()
        assert text(ask(client, temperature=0)) == text(ask(client, top_p=0)) == bot.reply(CHAT, topk=1)
        penalised = ask(client, temperature=0, frequency_penalty=2)
        assert text(penalised) == bot.reply(CHAT, topk=1, frequency_penalty=2) != bot.reply(CHAT, topk=1)


def test_top_p_is_not_narrowed_by_the_confs_topk(client, bot):
    nucleus = {"decoding_strategy": "topp_sampling", "topp": 0.95, "temperature": 2}
    both = nucleus | {"decoding_strategy": "topk_topp_sampling"}
    found = text(ask(client, temperature=2, top_p=0.95))
    assert found == bot.reply(CHAT, **nucleus) == bot.reply(CHAT, top_p=0.95, temperature=2) != bot.reply(CHAT, **both)
    assert text(ask(client, temperature=2, top_p=0.95, extra_body={"top_k": 50})) == bot.reply(CHAT, **both)
    assert text(ask(client, temperature=2, top_p=0.95, extra_body={"top_k": -1})) == found


def test_fields_that_ask_nothing_of_the_model(client):
    idle = {"store": True, "user": "u", "metadata": {"a": "b"}, "service_tier": "auto", "prompt_cache_key": "k"}
    idle |= {"prediction": {"type": "content", "content": "a"}, "modalities": ["text"], "logit_bias": {}, "tools": []}
    idle |= {"tool_choice": "auto", "response_format": {"type": "text"}, "stop": None, "logprobs": False}
    assert text(ask(client, **idle)) == text(ask(client, logit_bias=[], tools={}, logprobs=0)) == text(ask(client))
    assert "reasoning_effort" in ask(client, reasoning_effort="low").notes[0]


def test_logprobs_are_the_models_own(client, bot):
    request = {"logprobs": True, "top_logprobs": 3, "temperature": 1.5, "presence_penalty": 1, "max_tokens": 12}
    choice = ask(client, **request).choices[0]
    tokens = choice.logprobs.content
    assert b"".join(bytes(token.bytes) for token in tokens).decode().split() == choice.message.content.split()
    assert streamed(client, **request)[1].choices[0].logprobs.content == tokens
    assert all(len(token.top_logprobs) == 3 and token.logprob <= token.top_logprobs[0].logprob for token in tokens)
    greedy = ask(client, logprobs=True, top_logprobs=3, temperature=0).choices[0].logprobs.content
    assert greedy[0].top_logprobs == tokens[0].top_logprobs and greedy[0].token == greedy[0].top_logprobs[0].token


def test_logit_bias(client, server):
    the = server.scheduler.task.tokenizer.encode("the")[0]
    assert text(ask(client, logit_bias={str(the): 100}, max_tokens=3)) == "the the the"
    first = ask(client, temperature=0, logprobs=True, top_logprobs=2).choices[0].logprobs.content[0]
    likeliest = server.scheduler.task.tokenizer.vocabulary[first.token.replace(" ", "\u2581")]
    banned = ask(client, temperature=0, logprobs=True, logit_bias={str(likeliest): -100})
    assert banned.choices[0].logprobs.content[0].token == first.top_logprobs[1].token


def test_a_last_message_from_the_assistant_is_continued(client, server):
    request = {"model": "any", "logit_bias": {str(server.scheduler.task.tokenizer.encode("the")[0]): 100}}
    request |= {"max_tokens": 4, "logprobs": True}
    whole = client.chat.completions.create(messages=messages(*CHAT), **request)
    for start in ("the the", "the the "):
        turns = [*messages(*CHAT), {"role": "assistant", "content": start}]
        rest = client.chat.completions.create(messages=turns, **request | {"max_tokens": 2})
        assert start + text(rest) == text(whole) == "the the the the"
        found, expected = (item.choices[0].logprobs.content[-1].logprob for item in (rest, whole))
        assert found == pytest.approx(expected, abs=1e-4)


class Order(pydantic.BaseModel):
    drink: Literal["tea", "coffee"]
    is_hot: bool


def test_structured_outputs(client):
    found = client.chat.completions.parse(model="any", messages=messages(*CHAT), response_format=Order, n=3)
    assert all(isinstance(choice.message.parsed, Order) for choice in found.choices)
    for choice in ask(client, response_format={"type": "json_object"}, n=4).choices:
        assert isinstance(json.loads(choice.message.content), dict)


@pytest.mark.parametrize("choice", ["required", FARE])
def test_a_call_that_is_required_fits_its_schema(client, choice):
    whole = ask(client, tools=TOOLS, tool_choice=choice, n=6)
    chunks, final = streamed(client, tools=TOOLS, tool_choice=choice, n=6)
    schemas = {"fare": TOOLS[0]["function"]["parameters"], "time": {"const": {}}}
    for found, in_pieces in zip(whole.choices, final.choices, strict=True):
        [call], [same] = found.message.tool_calls, in_pieces.message.tool_calls
        jsonschema.validate(json.loads(call.function.arguments), schemas[call.function.name])
        assert choice == "required" or call.function.name == "fare"
        assert (call.function.name, call.function.arguments) == (same.function.name, same.function.arguments)
        assert found.message.content is None and call.id != same.id and same.id.startswith("call_")
    assert len(chunks) > 30


def test_a_tools_result_is_accepted_and_read(client):
    first = ask(client, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "time"}}).choices[0]
    assert first.finish_reason == "tool_calls"
    answers = []
    for result in ("noon", "six in the evening"):
        turns = [*messages(*CHAT), first.message]
        turns.append({"role": "tool", "tool_call_id": first.message.tool_calls[0].id, "content": result})
        answers.append(client.chat.completions.create(model="any", messages=turns, tools=TOOLS))
    assert answers[0].usage.prompt_tokens < answers[1].usage.prompt_tokens and text(answers[0])
    assert "cannot choose to call a tool" in answers[0].notes[0]


def test_the_older_form_of_tools(client):
    request = {"functions": [tool["function"] for tool in TOOLS], "function_call": {"name": "time"}}
    for choice in (ask(client, **request).choices[0], streamed(client, **request)[1].choices[0]):
        call = choice.message.function_call
        assert (choice.finish_reason, call.name, call.arguments) == ("function_call", "time", "{}")
    turns = [*messages(*CHAT), {"role": "assistant", "function_call": {"name": "time", "arguments": "{}"}}]
    turns.append({"role": "function", "name": "time", "content": "noon"})
    assert text(client.chat.completions.create(model="any", messages=turns))


def test_candidates(client, bot):
    [choice] = ask(client, extra_body={"candidates": True, "num_samples": 3}).choices
    assert [item["response"] for item in choice.candidates] == [item.text for item in bot.candidates(CHAT, n=3)]


def test_models(client):
    assert [model.id for model in client.models.list()] == ["Knover"] == [client.models.retrieve("Knover").id]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


def schema(definition, **more):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": definition, **more}}}


@pytest.mark.parametrize(
    ("change", "param", "words"),
    [
        ({"n": 9}, "n", "max_request_choices"),
        ({"n": "2"}, "n", "integer"),
        ({"n": 3, "num_samples": 3}, "num_samples", "max_request_choices"),
        ({"temperature": -1}, "temperature", "0"),
        ({"top_logprobs": 21}, "top_logprobs", "20"),
        ({"top_logprobs": 2, "logprobs": False}, "top_logprobs", "Set logprobs to true"),
        ({"stop": list("abcde")}, "stop", "4"),
        ({"logit_bias": {"the": 1}}, "logit_bias", "token's id"),
        ({"logit_bias": {"5": 101}}, "logit_bias", "-100 to 100"),
        ({"logit_bias": {"5000": 1}}, "logit_bias", "below 1,001"),
        ({"tools": [{"type": "function"}]}, "tools", "name"),
        ({"tools": [FARE, FARE]}, "tools", "two tools"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tools": TOOLS[1:], "tool_choice": FARE}, "tool_choice", "no tool called"),
        ({"tools": TOOLS, "tool_choice": {"function": 3}}, "tool_choice", "expected auto"),
        ({"response_format": {"type": "yaml"}}, "response_format", "json_schema"),
        (schema({"type": "moon"}), "response_format", "moon"),
        (schema({"type": "array", "uniqueItems": True}, strict=True), "response_format", "uniqueItems"),
        (schema({"const": "\u6e21"}), None, "vocabulary lacks"),
        ({"latent_id": 1}, None, "latent_id"),
        ({"audio": {"voice": "a"}}, "audio", "not supported"),
        ({"temprature": 1}, "temprature", "Did you mean temperature"),
        ({"continue_final_message": True}, "continue_final_message", "assistant"),
        ({"messages": []}, "messages", "user's"),
        ({"messages": messages(*["a"] * 257)}, "messages", "max_request_turns"),
        ({"messages": messages("a " * 500), "stream": True}, "messages", "500 tokens, and the model's context has 128"),
        ({"messages": [*messages("a"), {"role": "assistant", "content": "a " * 200}]}, "messages", "200 tokens"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages", "text"),
        ({"messages": [{"role": "system", "content": "a " * 120}, *messages("a")]}, "messages", "121 of the 128"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages", "tool_calls"),
        ({"messages": [*messages("a"), {"role": "assistant", "tool_calls": [FARE]}]}, "messages", "role tool"),
    ],
)
def test_errors_have_openais_shape(client, change, param, words):
    with pytest.raises(openai.BadRequestError) as raised:
        ask(client, extra_body=change)
    assert (raised.value.param, raised.value.type) == (param, "invalid_request_error")
    assert words in raised.value.body["message"]


def test_a_schema_that_is_not_strict_is_enforced_as_far_as_it_can_be(client):
    found = ask(client, **schema({"type": "array", "items": {"type": "boolean"}, "uniqueItems": True}))
    assert "uniqueItems" in found.notes[0] and all(isinstance(item, bool) for item in json.loads(text(found)))


def test_odd_bodies(server, client):
    deep = b'{"messages": [], "tools": ' + b"[" * 500 + b"]" * 500 + b"}"
    bodies = [(b"{", 400), (b"[]", 400), (b"\xff", 400), (b"[" * 100_000, 400), (deep, 400), (b" " * 300_000, 413)]
    for content, status in bodies:
        for path in ("/v1/chat/completions", "/v1/completions", "/api/chitchat"):
            assert server.post(path, content=content).status_code == status
    assert server.post(content=iter([b" " * 150_000] * 2)).json()["error"]["code"] == "request_too_large"
    assert server.post("/v1/edits").json()["error"]["code"] == "unknown_url"
    odd = {"messages": [{"role": "system", "content": "Be kind."}, *messages("\ud800 [SEP] \0")]}
    assert server.post(content=json.dumps(odd | {"chat_template_kwargs": {"\ud800": 1}})).status_code == 200
    assert server.post(content=json.dumps(odd | {"\ud800": 1})).status_code == 400
    assert "oldest turns" in ask(client, ["a b c d e"] * 61).notes[0]
