"""What is served and what is learnt, against transformers' rendering of the chat templates that TRL ships."""

import importlib.util
import json
import random
import re
from pathlib import Path

import pytest
import tokenizers

from knover.common.errors import UserError
from knover.config.data_options import RecordOptions, TokenizerOptions
from knover.data.builders.choice import make_builder
from knover.data.conversation import REASONING, TOOL_CALLS, TOOL_DEFINITIONS
from knover.data.dataset import DataSet
from knover.data.formats.base import Reading
from knover.data.live import dialogue_of_messages
from knover.data.templates.named import NAMED_TEMPLATES
from knover.data.tokenizers.hugging_face import HuggingFaceTokenizer
from tests.pretrained.oracle import transformers
from tests.support import write

TRL = importlib.util.find_spec("trl")
FOLDER = Path(TRL.origin).parent / "chat_templates" if TRL else Path("absent")
# These are for models that see pictures, and take a message's content only as a list of parts.
NEEDS_PARTS = ("idefics", "llava", "smolvlm")
ALL = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.startswith(NEEDS_PARTS))
QUICK = ["deepseekv3", "gemma", "glm4moe", "gptoss", "llama3_1", "mistral", "phi3", "qwen2_5", "qwen3", "qwen3_5_think"]
BOS, EOS = "<s>", "</s>"
MARKER = re.compile(r"<[|\uff5c][^<>\s'\"{}]+?>|<\w+\|>|</?think>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]")
STOPS = ("<|call|>", "<|return|>", "<|eom_id|>", "<|observation|>", "<|tool_response>", "<|endoftext|>")
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "timetable", "description": "Sailings.", "parameters": PARAMETERS}}]
ROOMY = RecordOptions(max_src_len=8000, max_tgt_len=1000)


def tokenizers_for(source, folder):
    """Ours and transformers', with a token for each byte and for each of the template's markers."""
    pieces = tokenizers.ByteLevelBPETokenizer()
    markers = sorted({BOS, EOS, *MARKER.findall(source)})
    pieces.train_from_iterator(["a\n\n" * 9], 257 + len(markers), show_progress=False, special_tokens=markers)
    path = write(folder / "tokenizer.json", pieces.to_str())
    named = {"bos_token": BOS, "eos_token": EOS}
    write(folder / "tokenizer_config.json", json.dumps(named | {"chat_template": source}))
    stop_ids = [pieces.token_to_id(token) for token in STOPS if token in markers]
    write(folder / "generation_config.json", json.dumps({"eos_token_id": stop_ids}))
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_file=str(path), chat_template=source, **named)
    return HuggingFaceTokenizer(TokenizerOptions(vocab_path=str(path))), theirs


def conversation(rng, template, has_tools):
    """Messages in transformers' form. Each text has a word of its own: R and a number in the assistant's, else Q."""
    numbers = iter(range(100, 1000))

    def text(letter):
        return f"{letter}{next(numbers)} " + rng.choice(["yes", "渡轮 é", 'a "b"\n\nc', "assistant", "x = {1: [2]}"])

    def reply(**fields):
        if REASONING in template.abilities and template._reasoning_key and rng.random() < 0.5:
            fields[template._reasoning_key] = text("R")
        return {"role": "assistant", **fields}

    messages = [{"role": "system", "content": text("Q")}] if template.takes_system and rng.random() < 0.6 else []
    for turn in range(rng.randint(1, 3)):
        if turn and template.takes_later_system and rng.random() < 0.3:
            messages.append({"role": "system", "content": text("Q")})
        messages.append({"role": "user", "content": text("Q")})
        if has_tools and rng.random() < 0.7:
            arguments = {"port": f"R{next(numbers)}"}
            function = {
                "name": "timetable",
                "arguments": arguments if template._takes_parsed_arguments else json.dumps(arguments),
            }
            call = {"id": f"abcdef{next(numbers)}", "type": "function", "function": function}
            messages.append(reply(content="", tool_calls=[call]))
            messages.append({"role": "tool", "content": text("Q"), "tool_call_id": call["id"], "name": "timetable"})
        messages.append(reply(content=text("R")))
    return messages


def words(letter, text):
    return re.findall(rf"{letter}\d\d\d", text)


def check(source, folder, seeds):
    ours, theirs = tokenizers_for(source, folder)
    builder = make_builder(ours, ROOMY)
    reading = Reading(abilities=builder.abilities, teachable_replies=builder.teachable_replies)
    for seed in range(seeds):
        has_tools = bool(seed % 2) and TOOL_CALLS in builder.abilities
        tools = TOOLS if has_tools and TOOL_DEFINITIONS in builder.abilities else None
        messages = conversation(random.Random(seed), ours.template, has_tools)
        path = write(folder / "chat.jsonl", json.dumps({"messages": messages, "tools": tools}))

        def rendered(count, **settings):
            return theirs.apply_chat_template(messages[:count], tools=tools, tokenize=False, **settings)  # noqa: B023

        offset = messages[0]["role"] == "system"
        results = [count for count, message in enumerate(messages, 1) if message["role"] == "tool"]
        if offset and any("Q100" not in rendered(count, add_generation_prompt=True) for count in results):
            with pytest.raises(UserError, match=r"drops the system text after a tool's result.* the user's message"):
                list(DataSet([path], reading, ours, ROOMY))
            messages[1]["content"] = f"{messages[0]['content']} {messages[1]['content']}"
            messages, offset = messages[1:], False
            write(path, json.dumps({"messages": messages, "tools": tools}))

        learnt = []
        for example in DataSet([path], reading, ours, ROOMY):
            record, count = example.record, len(example.dialogue.context) + offset
            prompt = theirs.encode(rendered(count, add_generation_prompt=True), add_special_tokens=False)
            assert record.as_prompt(False, ours.eos_id).token_ids == prompt
            assert builder.build(dialogue_of_messages(messages[:count], tools)).token_ids == prompt

            whole = rendered(count + 1)
            assert record.token_ids[-1] in ours.stop_ids
            if set(words("Q", whole)) == set(words("Q", theirs.decode(prompt))) and ("Sailings" in whole or not tools):
                # The template may go on after the end of the turn, or leave it to the next turn to end this one.
                ids = theirs.encode(whole, add_special_tokens=False)
                assert record.token_ids[:-1] == ids[: len(record) - 1]
                assert not words("R", theirs.decode(ids[len(record) - 1 :]))
            else:  # it leaves the system text out of a finished conversation, and no reply is learnt without that
                assert record.token_ids[: record.reply_start + 1] == prompt
            for span in (*record.earlier_replies, range(record.reply_start + 1, len(record))):
                text = theirs.decode(record.token_ids[span.start : span.stop])
                assert words("R", text) and not words("Q", text)
                before = theirs.decode(record.token_ids[: span.start])
                rests_on = [word for word in words("Q", json.dumps(messages)) if word[1:] < words("R", text)[0][1:]]
                assert set(rests_on) <= set(words("Q", before)) and ("Sailings" in before or not tools)
                learnt += words("R", text)
        assert sorted(learnt) == sorted(words("R", json.dumps(messages)))


@pytest.mark.skipif(not TRL, reason="TRL is not installed")
@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in ALL or QUICK]
)
def test_every_reply_is_learnt_once_as_the_template_writes_it(name, tmp_path):
    check((FOLDER / f"{name}.jinja").read_text(), tmp_path, seeds=8)


@pytest.mark.parametrize("name", NAMED_TEMPLATES)
def test_so_it_is_with_the_named_templates(name, tmp_path):
    source, markers = NAMED_TEMPLATES[name]
    check(source + "{# " + " ".join(markers) + " #}", tmp_path, seeds=4)


@pytest.mark.skipif(not TRL, reason="TRL is not installed")
@pytest.mark.parametrize("name", ["gemma", "llama3", "phi3"])
def test_a_named_template_gives_the_prompt_of_its_namesake(name, tmp_path):
    _, theirs = tokenizers_for((FOLDER / f"{name}.jinja").read_text(), tmp_path)
    messages = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
    named = theirs.apply_chat_template(messages, chat_template=NAMED_TEMPLATES[name].source, add_generation_prompt=True)
    assert named == theirs.apply_chat_template(messages, add_generation_prompt=True)
