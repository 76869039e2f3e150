"""Prompt lookup, against plain decoding."""

import dataclasses

import numpy as np
import pytest

import knover
from knover.backends.paddle_backend import PaddleBackend
from knover.common.steps import run_to_end
from knover.data.batch import as_ints
from knover.decoding.pass_cost import GuessLimits, PassCost, StepShape
from knover.decoding.prefix_cache import PrefixCache
from knover.decoding.prompt_lookup import PromptLookup
from knover.decoding.prompts import Prompt, PromptEncoder
from knover.decoding.session import Session
from knover.models.plato import Plato
from knover.runtime import kernels
from knover.runtime.precision import Precision
from tests.backends.test_every_key import LONGROPE, PROMPTS, ROTARY, SCALED, WINDOWED, build, on_onnx, uncached
from tests.decoding.test_controls import CHATS, SCHEMA, TOOLS

CONTROLS = [
    {"temperature": 0},
    {"topk": 20, "logprobs": True, "top_logprobs": 2},
    {"num_samples": 2, "min_dec_len": 2},
    {"top_p": 0.8, "repetition_penalty": 1.3, "frequency_penalty": 0.4, "ngram_blocking": 2},
    {"response_format": SCHEMA},
    {"tools": TOOLS, "tool_choice": "required"},
    {"stop": "ou"},
]


def test_it_guesses_what_followed_the_longest_match():
    prompt = [1, 2, 3, 4, 5, 6, 7, 9, 3, 8, 9]
    assert PromptLookup(prompt).guess([1, 2, 3], most=3, least_chance=0) == [4, 5, 6]
    assert PromptLookup(prompt).guess([0, 3], most=3, least_chance=0) == [8, 9, 0]  # the later of two
    assert PromptLookup(prompt).guess([1, 2, 0], most=3, least_chance=0) == []
    assert PromptLookup([0xD800, 262_143, 5]).guess([0xD800], most=1, least_chance=0) == [262_143]


def test_a_longer_match_gives_more_guesses():
    lookup = PromptLookup(range(100))
    counts = [len(lookup.guess(range(length), most=10, least_chance=0.25)) for length in range(1, 11)]
    assert counts == sorted(counts) and (counts[0], counts[-1]) == (0, 10)


def test_it_stops_guessing_in_a_reply_whose_matches_do_not_go_on():
    reply = [token for start in range(0, 40, 4) for token in (start, start + 1)]
    assert PromptLookup(range(50)).guess(reply[-2:], most=5, least_chance=0.25) == [38]
    assert PromptLookup(range(50)).guess(reply, most=5, least_chance=0.25) == []


def test_the_more_sequences_share_a_step_the_less_is_guessed():
    config = dataclasses.replace(build().config, hidden_size=512)
    cost = PassCost(config, is_on_gpu=False)
    one, three, twenty = (cost.guess_limits(128, StepShape(count, count, 1, 100)) for count in (1, 3, 20))
    assert one.most > three.most > twenty.most == 0
    assert one.least_chance < three.least_chance < 1
    assert cost.guess_limits(7, StepShape(1, 1, 1, 100)).most == 3
    assert PassCost(config, is_on_gpu=True).guess_limits(2048, StepShape(20, 20, 1, 100)).most > 0


@pytest.mark.parametrize("kind", ["onnx", "paddle", "plain kernels"])
@pytest.mark.parametrize(
    "keys", [{"model": Plato, "use_role": True}, WINDOWED, LONGROPE | {"rope_original_positions": 30}]
)
def test_a_guess_has_the_logits_of_its_whole_sequence(kind, keys, monkeypatch):
    """Any sequence may be continued, guessed or not, and more prompts arrive on the way."""
    monkeypatch.setattr(kernels, "uses_cpu_kernels", lambda: kind != "plain kernels")
    model, rng = build(**keys, max_position_embeddings=200), np.random.default_rng(0)
    backend = on_onnx(model) if kind == "onnx" else PaddleBackend(model, Precision())
    encoder, sequences, longest = PromptEncoder(model, backend), [], 0
    session = Session(encoder)
    for step in range(20):
        if step in (0, 4):
            run_to_end(session.add_in_steps(encoder.encode(PROMPTS)))
            sequences += PROMPTS
        parents = as_ints([int(np.argmax([len(item.record) for item in sequences])), rng.integers(len(sequences))])
        most = min(session.guess_limits(parents).most, 5)
        added = [rng.integers(40, size=1 + rng.integers(most + 1)).tolist() for _ in parents]
        run_to_end(session.advance_in_steps(parents, as_ints(ids[0] for ids in added), [ids[1:] for ids in added]))
        sequences = [
            Prompt(record.with_reply(record.reply_ids + ids[:count]), latent_id)
            for (record, latent_id), ids in zip([sequences[parent] for parent in parents], added, strict=True)
            for count in range(1, len(ids) + 1)
        ]
        longest = max(longest, *map(len, added))
        if step % 3 == 1:
            np.testing.assert_allclose(session.logits, uncached(model, backend, sequences), atol=1e-4)
    assert longest > 3 and len(sequences[0].record) > 31


def test_nothing_is_guessed_where_the_rotation_changes_with_every_token():
    model = build(**SCALED, rope_type="dynamic")
    encoder = PromptEncoder(model, PaddleBackend(model, Precision()))
    session = Session(encoder)
    run_to_end(session.add_in_steps(encoder.encode(PROMPTS)))
    assert session.guess_limits(as_ints([1])) == GuessLimits()


def test_wrong_guesses_give_their_positions_back_and_right_ones_reach_the_prefix_cache(monkeypatch):
    model = build(**ROTARY, type_vocab_size=0)
    backend = PaddleBackend(model, Precision())
    encoder = PromptEncoder(model, backend, PrefixCache(backend, block_size=1, num_blocks=99))
    session = Session(encoder)
    run_to_end(session.add_in_steps(encoder.encode(PROMPTS[:1])))
    with monkeypatch.context() as patch:
        patch.setattr(backend, "cache", None)  # ten steps of six tokens would need a larger one
        for token in range(10):
            run_to_end(session.advance_in_steps(as_ints([0]), as_ints([token]), [[20, 21, 22, 23, 24]]))
    session.end()
    next_turn = Prompt(PROMPTS[0].record.with_reply([*range(10), 20, 21, 30, 31]), 0)
    (encoded,) = encoder.encode([next_turn])
    assert encoded.cached_tokens == len(next_turn.record) - 2
    np.testing.assert_allclose(encoded.logits, uncached(model, backend, [next_turn]), atol=5e-5)


@pytest.fixture(scope="module", params=["onnx", "paddle"])
def bot(request, trained):
    return knover.load(trained["UnifiedTransformer"], backend=request.param, min_dec_len=12, max_dec_len=24)


@pytest.fixture
def passes(bot, monkeypatch):
    """The tokens in each decoding step."""
    sizes, forward = [], bot._task.backend.next_token_logits

    def counted(inputs, cache):
        if inputs.layout.visible is not None:
            sizes.append(len(inputs.wanted))
        return forward(inputs, cache)

    monkeypatch.setattr(bot._task.backend, "next_token_logits", counted)
    return sizes


def guess_from(replies, monkeypatch):
    """The tiny model does not quote, so its known replies stand in for the prompt, with every sixth token wrong."""

    def guess(_, reply_ids, most, least_chance):
        reply = next(ids for ids in replies if ids[: len(reply_ids)] == reply_ids)
        guesses = [3 if place % 6 == 5 else token for place, token in enumerate((*reply, 4, 4))]
        return guesses[len(reply_ids) :][:most]

    monkeypatch.setattr(PromptLookup, "guess", guess)


def assert_same(found, expected):
    def exact(candidate):
        rivals = [[rival.token_id for rival in token.top_logprobs] for token in candidate.logprobs]
        return candidate.token_ids, candidate.text, candidate.tool_calls, candidate.finish_reason, rivals

    def rounded(candidate):
        return [candidate.decode_score, *(token.logprob for token in candidate.logprobs)]

    assert list(map(exact, found)) == list(map(exact, expected))
    for one, other in zip(found, expected, strict=True):
        assert rounded(one) == pytest.approx(rounded(other), abs=1e-4)


@pytest.mark.parametrize("controls", CONTROLS, ids=lambda controls: ",".join(controls))
def test_guesses_save_passes_and_change_nothing_else(bot, passes, controls, monkeypatch):
    expected = bot.candidates(CHATS[1], **controls, prompt_lookup=False)
    plain_passes = len(passes)
    assert max(passes) == len(expected)
    guess_from([candidate.token_ids for candidate in expected], monkeypatch)
    passes.clear()
    assert_same(bot.candidates(CHATS[1], **controls), expected)
    assert len(passes) < plain_passes / 2
    assert "".join(bot.stream(CHATS[1], **controls)) == expected[0].text


def test_replies_in_one_batch_advance_at_their_own_pace(bot, passes, monkeypatch):
    expected = bot.respond_batch(CHATS[:2], prompt_lookup=False)
    guess_from([candidate.token_ids for candidate in expected], monkeypatch)
    assert_same(bot.respond_batch(CHATS[:2]), expected)
    assert max(passes) > 4


def test_it_is_on_by_default_and_finds_a_repetition_by_itself(bot, passes):
    loop = {"temperature": 0, "logit_bias": {50: 100}}
    assert bot.respond("Hi!", **loop).token_ids == (50,) * 24
    assert sum(passes) == 23 and len(passes) < 16  # no token beyond the limit is fed
    passes.clear()
    bot.respond("Hi!", decoding_strategy="beam_search", beam_size=1, logit_bias={50: 100})
    assert passes == [1] * 23
