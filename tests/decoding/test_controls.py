"""Penalties, biases, min_p, log-probabilities and schemas: their arithmetic, and their use as options and in Python."""

import json
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest

import knover
from knover.commands.building import build_task
from knover.commands.signature import signature_of
from knover.config.data_options import TokenizerOptions
from knover.config.decoding_options import DecodingOptions
from knover.data.live import chat_dialogue
from knover.data.record import Record
from knover.data.tokenizers.sentence_piece import SentencePieceTokenizer
from knover.decoding.constraints import Constraints
from knover.decoding.controls import stop_option
from knover.decoding.hypothesis import Hypothesis
from knover.decoding.log_probs import HostLogProbs, log_probs_of
from knover.decoding.preparation import Preparer
from knover.decoding.search import Sampling
from knover.runtime.tensors import tensor
from tests.support import TOKENIZER, output_rows, plan, run, write

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "minLength": 2}, "size": {"type": "integer", "minimum": 40}},
    "required": ["name", "size"],
}
TOOLS = [{"type": "function", "function": {"name": "order", "parameters": SCHEMA}}]
CHATS = ["Hi!", ["Tea?", "Yes.", "Milk?"], [{"role": "user", "content": "the " * 40}]]


@pytest.fixture(scope="module")
def bot(trained):
    return knover.load(trained["UnifiedTransformer"], min_dec_len=4, max_dec_len=30)


@pytest.mark.parametrize("place", [np.asarray, tensor])
def test_the_edits_of_logits_on_the_host_and_on_a_device(place):
    tokenizer = SentencePieceTokenizer(TokenizerOptions(**{name: str(path) for name, path in TOKENIZER.items()}))
    options = DecodingOptions(frequency_penalty=0.5, presence_penalty=0.25, logit_bias='{"3": 2, "5": -1}')
    constraints = Constraints([Record([4], [0], [0], None, 0)], np.array([0]), tokenizer, options)
    guide = SimpleNamespace(allowed=lambda: np.arange(7) != 6)
    hypotheses = [Hypothesis(0, token_ids=(3, 3, 1)), Hypothesis(0, token_ids=(5,), guide=guide)]
    found = log_probs_of(place(np.zeros((1, 7), np.float32)), np.array([0, 0]), constraints.edits(hypotheses, 7))
    expected = np.array([[-np.inf, -0.75, 0, 0.75, 0, -1, 0], [-np.inf, 0, 0, 2, 0, -1.75, -np.inf]])
    expected -= np.logaddexp.reduce(expected, axis=1, keepdims=True)
    np.testing.assert_allclose([found.at(np.array([token, token])) for token in range(7)], expected.T, atol=1e-6)


@pytest.mark.parametrize("options", [{"topk": 4}, {"decoding_strategy": "topp_sampling", "topp": 1}])
def test_min_p(options):
    sampling = Sampling([5], DecodingOptions(num_samples=2000, min_p=0.6, **options))
    log_probs = HostLogProbs(np.log(np.tile(np.float32([0.1, 0.4, 0.3, 0.2]), (2000, 1))))
    drawn = [item.token_ids[0] for item in sampling.step(sampling.start(), log_probs, np.zeros(2000, int), [])]
    assert list(np.bincount(drawn) / 2000) == pytest.approx([0, 4 / 7, 3 / 7], abs=0.03)


@pytest.mark.parametrize("strategy", [{"num_samples": 3}, {"decoding_strategy": "beam_search", "beam_size": 3}])
def test_logprobs_add_up_to_the_score_where_nothing_edits_the_logits(bot, strategy):
    plain = {"min_dec_len": 0, "ignore_unk": False, "length_average": False}
    for candidate in bot.candidates("Hi!", logprobs=True, max_tokens=1, **plain, **strategy):
        assert sum(token.logprob for token in candidate.logprobs) == pytest.approx(
            candidate.decode_score if candidate.text else 0, abs=0.01
        )
    for candidate in bot.candidates("Hi!", top_logprobs=2, ignore_eos=True, max_tokens=5, **strategy):
        assert [token.token_id for token in candidate.logprobs] == list(candidate.token_ids)
        assert candidate.finish_reason == "length" and len(candidate.logprobs[4].top_logprobs) == 2


@pytest.mark.parametrize("strategy", [{"num_samples": 4}, {"decoding_strategy": "beam_search", "beam_size": 3}])
def test_every_candidate_of_every_latent_value_fits_the_schema(trained, strategy):
    found = knover.load(trained["Plato"]).candidates("Hi!", response_format=SCHEMA, max_tokens=30, **strategy)
    assert len(found) >= 9
    for candidate in found:
        jsonschema.validate(json.loads(candidate.text), SCHEMA)


def test_a_limit_too_small_for_any_json_cuts_it(bot):
    reply = bot.respond("Hi!", response_format=SCHEMA, max_tokens=3)
    assert (len(reply.token_ids), reply.finish_reason) == (3, "length") and '{"name"'.startswith(reply.text)


def test_json_keeps_the_spaces_that_a_tokenizer_would_tidy(bot):
    assert bot.reply("Hi!", response_format={"const": "a  b "}) == '"a  b "'


def test_openais_names_in_python(bot, trained):
    assert bot.reply("Hi!", max_tokens=5, top_k=3) == bot.reply("Hi!", max_dec_len=5, topk=3) != bot.reply("Hi!")
    assert bot.reply("Hi!", temperature=0, top_p=0.5, min_p=None) == bot.reply("Hi!", topk=1)
    loaded = knover.load(trained["UnifiedTransformer"], min_tokens=4, max_tokens=9, top_p=0.8, logit_bias={7: 3})
    assert loaded.reply("Hi!") == bot.reply("Hi!", max_completion_tokens=9, top_p=0.8, logit_bias={"7": 3})


def test_a_call_can_sample_from_a_model_that_was_loaded_as_greedy(bot, trained):
    greedy = knover.load(trained["UnifiedTransformer"], min_dec_len=4, max_dec_len=30, temperature=0)
    assert greedy.reply("Hi!", temperature=1) == bot.reply("Hi!") != greedy.reply("Hi!")
    assert bot.reply("Hi!", temperature=0, decoding_strategy="topp_sampling") == greedy.reply("Hi!")


@pytest.mark.parametrize(("option", "texts"), [('[\n  "a",\n  "b"\n]', ("a", "b")), ("[END]", ("[END]",))])
def test_stop_is_a_list_in_any_layout_or_else_one_text(option, texts):
    assert stop_option(DecodingOptions(stop=option)) == texts


@pytest.mark.parametrize("job", ["infer", "interact"])
def test_tools_that_a_model_cannot_choose_are_warned_of_once(trained, job):
    options = {"init_params": trained["UnifiedTransformer"], "tools": json.dumps(TOOLS), "max_dec_len": 2}
    if job == "infer":
        options["infer_file"] = write(Path("a.tsv"), "src\nHi!\nTea?\n")
    assert run(job, **options, stdin="Hi!\nTea?\n").ok().err.count("cannot choose to call a tool") == 1


def test_inference_does_not_resume_with_an_edited_schema(trained):
    schema, rows = write(Path("schema.json"), json.dumps(SCHEMA)), write(Path("a.tsv"), "src\nHi!\n")
    job = plan("infer", init_params=trained["UnifiedTransformer"], infer_file=rows, response_format=schema)
    before = signature_of(job, [rows])
    write(schema, '{"type": "array"}')
    assert signature_of(job, [rows]) != before


def test_a_batch_gives_the_replies_of_single_calls(bot, trained):
    expected = [bot.reply(turns, seed=3) for turns in CHATS]
    assert bot.reply_batch(CHATS, seed=3) == expected and bot.reply_batch([]) == []
    crowded = knover.load(trained["UnifiedTransformer"], min_dec_len=4, max_dec_len=30, max_cache_tokens=40)
    assert [reply.text for reply in crowded.respond_batch(iter(CHATS), seed=3)] == expected
    for conversations, words in (("Hi!", "must be a list"), (["Hi!", []], r"conversations\[1\]: turns")):
        with pytest.raises(knover.UserError, match=words):
            bot.reply_batch(conversations)


def test_a_round_of_tool_use_in_python(bot):
    turns = [{"role": "user", "content": "A shoe, please."}]
    reply = bot.respond(turns, tools=TOOLS, tool_choice="order")
    jsonschema.validate(json.loads(reply.tool_calls[0].arguments), SCHEMA)
    assert bot.reply([*turns, reply.to_message(), {"role": "tool", "content": "Done."}]) != bot.reply(turns)


def test_a_row_that_gets_tools_keeps_its_one_persona(trained):
    job = plan(
        "interact", init_params=trained["Plato"], persona="I sail.", tools=json.dumps(TOOLS), tool_choice="order"
    )
    engine = build_task(job).engine
    example, _ = engine.example(chat_dialogue(["Hi!"], ""))
    prepared = Preparer(engine.builder, job.model.architecture, is_cn=False).row(example, engine.decoding)
    assert prepared.example.record == example.record and prepared.guide


def test_the_controls_as_options_of_inference(bot, trained):
    options = {"init_params": trained["UnifiedTransformer"], "min_dec_len": 4, "max_dec_len": 30}
    options["infer_file"] = write(Path("a.tsv"), "src\nHi!\n")
    controls = {"min_p": 0.2, "frequency_penalty": 1, "presence_penalty": 1, "logit_bias": '{"7": 3}'}
    run("infer", **options, **controls, ignore_eos=True, output_name="response,logprobs").ok()
    [(text, logprobs)] = output_rows("output")
    assert text == bot.reply("Hi!", **controls, ignore_eos=True) and len(json.loads(logprobs)) == 30

    run("infer", **options, **controls, ignore_eos=True, stop=json.dumps(["never", text[8:12]])).ok()
    assert output_rows("output")[0][0] == text[: text.index(text[8:12])].rstrip()
    run("infer", **options, temperature=0).ok()
    assert output_rows("output")[0][0] == bot.reply("Hi!", topk=1)

    saved = write(Path("schema.json"), "\ufeff" + json.dumps(SCHEMA, indent=2).replace("\n", "\r\n"))
    run("infer", **options, response_format=saved).ok()
    assert output_rows("output")[0][0] == bot.reply("Hi!", response_format=SCHEMA)
    run("infer", **options, tools=json.dumps(TOOLS), tool_choice="required", output_name="response,tool_calls").ok()
    [(text, calls)] = output_rows("output")
    assert (text, json.loads(calls)[0]["name"]) == ("", "order")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"response_format": "json"}, "response_format: expected JSON or the path"),
        ({"response_format": '{"type": "moon"}'}, "moon"),
        ({"tools": '[{"name": "a"},]'}, "tools: line 1, column"),
        ({"tools": '[{"name": "order"}]', "tool_choice": "ordr"}, "Did you mean order"),
        ({"logit_bias": "[1]"}, "logit_bias: expected a JSON object"),
        ({"stop": '["a", 1]'}, "stop: expected a text"),
    ],
)
def test_a_wrong_control_is_found_before_the_model_loads(trained, options, words):
    run("run_server", init_params=trained["UnifiedTransformer"], dry_run=True, **options).refused(words)
