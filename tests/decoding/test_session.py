"""The cache, against encoding each row from its start."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from knover.commands.building import build_task
from knover.common.steps import run_to_end
from knover.config.decoding_options import DecodingOptions
from knover.data.live import chat_dialogue
from knover.decoding.draft import Request
from knover.decoding.prompts import Prompt, PromptEncoder
from knover.decoding.session import Session
from tests.support import output_rows, plan, run, write_rows

CHATS = [["Hi!"], ["Is it raining?", "Not yet, but it will be."], ["Tea?", "No.", "Coffee?"]]
WAYS = [{}, {"num_samples": 3}, {"decoding_strategy": "beam_search", "beam_size": 2}]


@pytest.fixture(scope="module", params=["onnx", "paddle"])
def task(request, trained):
    return build_task(plan("interact", init_params=trained["Plato"], backend=request.param))


def start(task, records, latents):
    encoder = PromptEncoder(task.model, task.backend)
    session = Session(encoder)
    run_to_end(session.add_in_steps(encoder.encode(list(map(Prompt, records, latents)))))
    return session


@settings(max_examples=15)
@given(st.integers(0, 99), st.lists(st.sampled_from([1, 2, 5, 40, 90]), min_size=1, max_size=12))
def test_any_family_tree_of_rows(task, seed, row_counts):
    rng = np.random.default_rng(seed)
    rows = [(task.engine.builder.build(chat_dialogue(turns, "")), latent) for latent, turns in enumerate(CHATS)]
    session = start(task, *zip(*rows, strict=True))
    for count in row_counts:
        parents, tokens = rng.integers(len(rows), size=count), rng.integers(3, 999, count)
        run_to_end(session.advance_in_steps(parents, tokens))
        rows = [
            (rows[parent][0].with_reply([*rows[parent][0].reply_ids, int(token)]), rows[parent][1])
            for parent, token in zip(parents, tokens, strict=True)
        ]
    np.testing.assert_allclose(session.logits, start(task, *zip(*rows, strict=True)).logits, atol=1e-4)


def test_steps_and_reordered_beams_copy_nothing(task, monkeypatch):
    session = start(task, [task.engine.builder.build(chat_dialogue(["Hi!"], ""))], [0])
    for _ in range(2):
        run_to_end(session.advance_in_steps(np.zeros(20, int), np.arange(20)))
    monkeypatch.setattr(task.backend, "cache", None)
    for step in range(5):
        run_to_end(session.advance_in_steps(np.roll(np.arange(20), step), np.arange(20)))
    assert len(session.logits) == 20


@pytest.mark.parametrize("attention", ["causal", "bidirectional"])
def test_a_causal_chat_encodes_only_what_is_new(attention, backend, training, monkeypatch):
    run("train", **training, context_attention=attention).ok()
    job = plan("interact", init_params=training["save_path"] / "latest", backend=backend, max_dec_len=1)
    chat, rows = build_task(job), []
    logits = chat.backend.next_token_logits
    monkeypatch.setattr(
        chat.backend,
        "next_token_logits",
        lambda work, cache: rows.append(len(work.layout.slots)) or logits(work, cache),
    )
    chats = [CHATS[1], [*CHATS[1], "Oh.", "Yes."], [*CHATS[1], "Oh.", "Yes."], CHATS[0]]
    for turns in chats:
        example, _ = chat.engine.example(chat_dialogue(turns, ""))
        (found,), (fresh,) = chat.engine.winners([example]), build_task(job).engine.winners([example])
        assert (found.token_ids, found.decode_score) == (fresh.token_ids, pytest.approx(fresh.decode_score, abs=1e-5))
    first, second, _, last = lengths = [len(chat.engine.builder.build(chat_dialogue(turns, ""))) for turns in chats]
    assert rows == ([first, second - first + 1, 1, last - 1] if attention == "causal" else lengths)


def test_the_reranker_is_spared_those_that_cannot_win(trained, tmp_path):
    options = {
        "init_params": trained["UnifiedTransformer"],
        "nsp_init_params": trained["NSPModel"],
        "ranking_score": "nsp_score",
        "infer_file": write_rows(tmp_path / "rows.tsv", 9),
        "num_samples": 12,
        "max_dec_len": 8,
    }
    pairs, winners = [], []
    for fields in ("response,score", "response,score,candidates"):
        job = plan("infer", **options, output_name=fields)
        task = build_task(job)
        winners.append(
            [(found["response"], round(found["score"], 4)) for found in task.predict(list(map(task.prompt, job.data)))]
        )
        pairs.append(task.reranker.builder._counts["records"])
    assert winners[0] == winners[1]
    assert pairs[0] < pairs[1] <= 9 * 12


def test_batches_are_formed_by_length_and_written_in_order(trained, tmp_path, monkeypatch):
    from knover.tasks.generation.task import DialogGeneration

    lengths = []

    def predict(_, examples):
        lengths.extend(len(example.record) for example in examples)
        return [{"response": example.data_id} for example in examples]

    monkeypatch.setattr(DialogGeneration, "predict", predict)
    run(
        "infer",
        init_params=trained["UnifiedTransformer"],
        infer_file=write_rows(tmp_path / "rows.tsv", 70),
        batch_size=4,
    ).ok()
    assert lengths[:64] == sorted(lengths[:64])
    assert output_rows("output") == [[str(row)] for row in range(70)]


@settings(max_examples=12)
@given(st.lists(st.tuples(st.integers(0, 4), st.sampled_from(WAYS), st.booleans()), min_size=2, max_size=5))
def test_requests_join_and_leave_without_changing_each_other(task, arrivals):
    engine, drafts = task.engine, []

    def finished(decoder, *drafts):
        while decoder.is_busy:
            decoder.step()
        return [sorted(item.token_ids for item in engine.finish(draft)) for draft in drafts]

    shared = engine.decoder()
    for number, (steps, way, leaves) in enumerate(arrivals):
        request = Request(chat_dialogue(CHATS[number % 3], ""), DecodingOptions(max_dec_len=7, **way))
        drafts.append(engine.begin(request, shared))
        for _ in range(steps):
            if shared.is_busy:
                shared.step()
        if leaves:
            drafts.pop().search.cancel()
    alone = [finished(own := engine.decoder(), engine.begin(draft.request, own))[0] for draft in drafts]
    assert finished(shared, *drafts) == alone
