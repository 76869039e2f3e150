"""/v1/completions and a prefilled chat, through the real openai client, against transformers on a tiny model."""

import json

import openai
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from knover.config.data_options import TokenizerOptions
from knover.data.tokenizers.hugging_face import HuggingFaceTokenizer
from tests.pretrained.oracle import load, save_tiny, slow_except, torch, transformers
from tests.serving.servers import messages, serving_in_process
from tests.support import write

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of this route

PROMPT = "Is it raining at the café? 你好"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), "llama")


@pytest.fixture(scope="module")
def client(folder):
    with serving_in_process(init_params=folder, repetition_penalty=1.5) as server:
        yield server.client()


@pytest.fixture(scope="module")
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def their_log_probs(folder, ids):
    with torch.no_grad():
        return load(folder)(torch.tensor([ids])).logits[0].log_softmax(-1)


def their_continuation(folder, ids, length):
    ends = {"pad_token_id": 0, "eos_token_id": [0, 2]}  # the template's end of a turn ends a completion too
    generated = load(folder).generate(torch.tensor([ids]), do_sample=False, max_new_tokens=length, **ends)
    return generated[0, len(ids) :].tolist()


def test_greedy_text_is_that_of_transformers(client, folder, tokenizer):
    prompts = [PROMPT, "<|im_start|>user\n"]
    ids = [tokenizer.encode(prompt) for prompt in prompts]
    continuations = [their_continuation(folder, item, 16) for item in ids]
    expected = [tokenizer.decode(item, skip_special_tokens=True) for item in continuations]
    for given in (prompts, ids):
        found = client.completions.create(model="any", prompt=given, temperature=0, n=2)
        assert [choice.text for choice in found.choices] == [expected[0]] * 2 + [expected[1]] * 2
        assert [choice.index for choice in found.choices] == [0, 1, 2, 3]
        assert found.usage.prompt_tokens == sum(map(len, ids))
        assert found.usage.completion_tokens == 2 * sum(map(len, continuations))
    assert client.completions.create(model="any", prompt=ids[0], temperature=0).choices[0].text == expected[0]
    stop = expected[0][5:8]
    [choice] = client.completions.create(model="any", prompt=PROMPT, temperature=0, stop=stop).choices
    assert (choice.text, choice.finish_reason) == (expected[0].partition(stop)[0], "stop")


@pytest.mark.parametrize("name", slow_except(["llama", "phi3", "gemma2", "gpt2"], "llama", "phi3"))
def test_echo_scores_a_long_prompt_as_transformers_does(name, tmp_path, tokenizer, backend):
    folder, ids = save_tiny(tmp_path / "model", name), tokenizer.encode(PROMPT * 7)
    assert len(ids) > 140  # more than one step
    with serving_in_process(init_params=folder, backend=backend) as server:
        request = {"model": "any", "prompt": ids, "echo": True, "logprobs": 2, "max_tokens": 0}
        [choice] = server.client().completions.create(**request).choices
    expected = their_log_probs(folder, ids)[:-1]
    first, *found = choice.logprobs.token_logprobs
    assert first is None and found == pytest.approx(expected[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-3)
    best = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
    assert best == pytest.approx(expected.max(-1).values.tolist(), abs=1e-3)
    assert (choice.text, choice.finish_reason) == (PROMPT * 7, "length")


def test_echo_streamed_and_whole(client, tokenizer):
    request = {"model": "any", "prompt": PROMPT, "echo": True, "logprobs": 1, "seed": 1, "max_tokens": 9}
    whole = client.completions.create(**request)
    *chunks, last = client.completions.create(**request, stream=True, stream_options={"include_usage": True})
    [choice], parts = whole.choices, [chunk.choices[0] for chunk in chunks]
    assert "".join(part.text for part in parts) == choice.text and choice.text.startswith(PROMPT)
    for field in ("tokens", "token_logprobs", "top_logprobs", "text_offset"):
        assert [item for part in parts for item in getattr(part.logprobs, field)] == getattr(choice.logprobs, field)
    assert last.usage == whole.usage and len(choice.logprobs.tokens) == whole.usage.total_tokens
    size = len(tokenizer.encode(PROMPT))
    for token, offset in zip(choice.logprobs.tokens[:size], choice.logprobs.text_offset, strict=False):
        assert token.startswith("bytes:") or PROMPT.startswith(token, offset)
    plain = client.completions.create(**request | {"echo": False}).choices[0].logprobs
    assert plain.text_offset == choice.logprobs.text_offset[size:] and plain.text_offset[0] == len(PROMPT)


def test_the_end_token_has_a_logprob_and_no_text(client):
    """lm-evaluation-harness drops the last logprob unseen, so there must be one for whatever was generated."""
    [choice] = client.completions.create(model="any", prompt="a", logprobs=0, logit_bias={"0": 100}).choices
    assert (choice.text, choice.finish_reason, choice.logprobs.tokens) == ("", "stop", ["<|endoftext|>"])


def test_best_of(client):
    request = {"model": "any", "prompt": PROMPT, "seed": 2, "logprobs": 0, "max_tokens": 5}
    request["extra_body"] = {"repetition_penalty": 1}
    every = client.completions.create(**request, n=4).choices
    ranked = sorted(every, key=lambda choice: -sum(choice.logprobs.token_logprobs))
    best = client.completions.create(**request, n=2, best_of=4).choices
    assert [choice.text for choice in best] == [choice.text for choice in ranked[:2]]


def test_a_prefilled_chat_is_continued_as_by_transformers(client, folder, tokenizer):
    turns = [*messages("Name a colour."), {"role": "assistant", "content": "My favourite is"}]
    ids = tokenizer.apply_chat_template(turns, continue_final_message=True)["input_ids"]
    found = client.chat.completions.create(model="any", messages=turns, temperature=0, max_tokens=8)
    assert found.choices[0].message.content == tokenizer.decode(their_continuation(folder, ids, 8)).rstrip()
    assert found.usage.prompt_tokens == len(ids)


def test_a_required_call_where_the_tools_do_not_even_fit_the_context(client):
    tools = [{"type": "function", "function": {"name": "time", "description": "Tells the time. " * 99}}]
    found = client.chat.completions.create(model="a", messages=messages("Hi!"), tools=tools, tool_choice="required")
    assert found.choices[0].message.tool_calls[0].function.name == "time" and "does not see" in found.notes[0]


@pytest.mark.parametrize(
    ("change", "param", "words"),
    [
        ({"prompt": [5] * 257}, "prompt", "257 tokens, and the model's context has 256"),
        ({"prompt": [5, "a"]}, "prompt", "expected a text"),
        ({"prompt": [99999]}, None, "below 420"),
        ({"prompt": ["a"] * 9}, "prompt", "max_request_choices"),
        ({"suffix": "b"}, "suffix", "not supported"),
        ({"best_of": 2, "stream": True}, "best_of", "stream"),
    ],
)
def test_errors(client, change, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as raised:
        client.completions.create(model="any", prompt="a", extra_body=change)
    assert raised.value.param == param


def test_knovers_own_models_take_a_prompt_as_turns(trained):
    with serving_in_process(init_params=trained["Plato"], generate_seed=3, min_dec_len=2, max_dec_len=5) as server:
        create = server.client().completions.create
        expected = server.post("/api/chitchat", json={"context": ["Hi!", "Tea?"]}).json()["reply"]
        assert create(model="any", prompt="Hi! [SEP] Tea?", max_tokens=5).choices[0].text == expected
        with pytest.raises(openai.BadRequestError, match="only scores replies"):
            create(model="any", prompt="Hi!", echo=True, logprobs=1)


def test_the_bytes_of_sentencepiece_tokens_in_a_tokenizer_json(tmp_path):
    pieces = ["<s>", "</s>", "\u2581", "a", "\u2581a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    built = Tokenizer(models.BPE(vocabulary, [("\u2581", "a")], byte_fallback=True))
    built.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    built.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()])
    built.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    write(tmp_path / "tokenizer_config.json", json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    ours = HuggingFaceTokenizer(TokenizerOptions(vocab_path=str(write(tmp_path / "tokenizer.json", built.to_str()))))
    ids = ours.encode_raw("a 渡\na")
    assert ids == built.encode("a 渡\na").ids and b"".join(map(ours.bytes_of, ids)).decode() == "<s> a 渡\na"
    assert ours.encode_raw("<s>a").count(0) == 1
