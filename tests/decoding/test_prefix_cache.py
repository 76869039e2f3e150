"""The prefix cache and arrivals in a running cache, against encoding each prompt from its start."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from knover.backends.paddle_backend import PaddleBackend
from knover.common.steps import run_to_end
from knover.data.batch import as_ints
from knover.data.record import Record
from knover.decoding import prefix_cache
from knover.decoding.prefix_cache import PrefixCache
from knover.decoding.prompts import Prompt, PromptEncoder
from knover.decoding.session import Session
from knover.runtime.precision import Precision
from tests.backends.test_every_key import ROTARY, build, on_onnx, uncached


@pytest.fixture(scope="module", params=["onnx", "paddle"])
def model_and_backend(request, tmp_path_factory):
    model = build(**ROTARY, type_vocab_size=0, max_position_embeddings=200)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("graph"))
        patch.setattr(prefix_cache, "_SEGMENT_LENGTH", 7)  # so that blocks lie across segments
        yield model, on_onnx(model) if request.param == "onnx" else PaddleBackend(model, Precision())


def prompt(tokens):
    return Prompt(Record(list(tokens), [0] * len(tokens), list(range(len(tokens))), None, len(tokens) - 1), 0)


def new_encoder(model, backend, block_size=4, num_blocks=50, step_tokens=8):
    return PromptEncoder(model, backend, PrefixCache(backend, block_size, num_blocks), step_tokens)


def add(session, encoder, *sequences):
    run_to_end(session.add_in_steps(encoder.encode(list(map(prompt, sequences)))))


def cached_tokens(encoder, tokens):
    (encoded,) = encoder.encode([prompt(tokens)])
    return encoded.cached_tokens


@settings(max_examples=15)
@given(st.integers(1, 5), st.integers(1, 12), st.integers(0, 99))
def test_no_prompt_depends_on_what_is_cached(model_and_backend, block_size, num_blocks, seed):
    encoder, rng = new_encoder(*model_and_backend, block_size, num_blocks), np.random.default_rng(seed)
    prompts = [[1, 2, 3]]
    for _ in range(8):
        earlier = prompts[rng.integers(len(prompts))]
        prompts.append(earlier[: rng.integers(1, len(earlier) + 4)] + rng.integers(2, size=rng.integers(9)).tolist())
    found = [encoder.encode([prompt(tokens)])[0].logits[0] for tokens in prompts]
    np.testing.assert_allclose(found, uncached(*model_and_backend, list(map(prompt, prompts))), atol=5e-5)


def test_conversations_that_take_turns_share_their_beginning(model_and_backend):
    encoder, system = new_encoder(*model_and_backend, num_blocks=2 + 4 * 2), [9] * 8
    chats = [system + [number] * 9 for number in range(4)]
    assert [cached_tokens(encoder, chat) for chat in chats] == [0, 8, 8, 8]
    assert [cached_tokens(encoder, [*chat, 5]) for chat in chats] == [16] * 4
    assert cached_tokens(encoder, chats[0][:16]) == 15  # the last token gives the logits

    cached_tokens(encoder, [7] * 4)  # it takes the place of the last block of the chat that has waited longest
    assert [cached_tokens(encoder, chat) for chat in (chats[0], chats[2], chats[3], chats[1])] == [16, 16, 16, 12]


def test_a_prompt_longer_than_the_cache_keeps_its_beginning(model_and_backend):
    encoder = new_encoder(*model_and_backend, num_blocks=3)
    assert [cached_tokens(encoder, range(30)) for _ in range(2)] == [0, 12]


def test_a_reply_is_not_encoded_again(model_and_backend):
    encoder, question, reply = new_encoder(*model_and_backend), [1, 2, 3, 4, 5], list(range(10, 18))
    session = Session(encoder)
    add(session, encoder, question)
    for token in reply:
        run_to_end(session.advance_in_steps(as_ints([0]), as_ints([token])))
    session.end()
    next_turn = prompt([*question, *reply, 6])
    (encoded,) = encoder.encode([next_turn])
    assert encoded.cached_tokens == 12
    np.testing.assert_allclose(encoded.logits, uncached(*model_and_backend, [next_turn]), atol=5e-5)


def test_arrivals_copy_only_themselves(model_and_backend, monkeypatch):
    model, backend = model_and_backend
    encoder, copied = PromptEncoder(model, backend), []
    sequences = [[number] * 100 for number in range(4)]
    session = Session(encoder)
    add(session, encoder, *sequences)
    cache_type = type(backend.cache(1, 1, 0))
    copy = cache_type.copy
    monkeypatch.setattr(cache_type, "copy", lambda *given: copied.append(len(given[1].slots)) or copy(*given))

    for turn in range(10):  # in each, a short one arrives, and the one before it leaves
        sequences.append([turn] * (12 - turn))
        add(session, encoder, sequences[-1])
        staying = [0, 1, 2, 3, len(sequences) - 1]
        sequences = [[*sequences[index], 20 + turn] for index in staying]
        run_to_end(session.advance_in_steps(as_ints(staying), np.full(5, 20 + turn)))
    assert copied == [400, *range(12, 2, -1)]  # the cache grew once
    np.testing.assert_allclose(session.logits, uncached(model, backend, list(map(prompt, sequences))), atol=5e-5)
