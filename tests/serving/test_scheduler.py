"""Fairness and admission. The scheduler is stepped by hand, and work is counted in passes and tokens, not timed."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

import knover
from knover.commands.building import build_generator
from knover.data.live import chat_dialogue
from knover.decoding.draft import Request
from knover.decoding.preparation import Preparer
from knover.serving.errors import APIError
from knover.serving.events import Finished, GenerationRequest
from knover.serving.metrics import Usage
from knover.serving.options import ServerOptions
from knover.serving.running import ScheduledRequest
from knover.serving.scheduler import Scheduler
from tests.serving.servers import messages, raw_request, serving
from tests.support import EXAMPLE, TOKENIZER, plan, run, write_architecture

PASS = 16
"""What a pass counts for, besides its tokens."""
SMALL = {"max_dec_len": 8, "num_samples": 1}
LONG_TEXT = "is it raining in the park today ? " * 150


class Client(NamedTuple):
    request: ScheduledRequest
    events: list

    @property
    def error(self):
        return next((event for event in self.events if isinstance(event, APIError)), None)

    @property
    def replies(self):
        finished = sorted(event for event in self.events if isinstance(event, Finished))
        return [[candidate.token_ids for candidate in event.candidates] for event in finished]

    @property
    def is_done(self):
        return bool(self.error) or len(self.replies) == len(self.request.work.requests)

    def leave(self):
        self.request.is_cancelled = True


class Service:
    def __init__(self, **options):
        job = plan("run_server", **{"min_dec_len": 900, "max_dec_len": 901} | options)
        self.task = build_generator(job)
        self.scheduler = Scheduler(self.task, None, job.options.of(ServerOptions))
        self.passes = []
        """The tokens in each."""
        self._count(self.task.backend, "next_token_logits")
        if self.task.reranker:
            self._count(self.task.reranker._backend, "logits")

    def _count(self, backend, name):
        forward = getattr(backend, name)
        setattr(
            backend, name, lambda inputs, *rest: self.passes.append(len(inputs.layout.slots)) or forward(inputs, *rest)
        )

    def send(self, turns=("Hi!",), n=1, **decoding):
        options = dataclasses.replace(self.task.options.decoding, **decoding)
        choices = [Request(chat_dialogue(turns, ""), options, data_id=choice) for choice in range(n)]
        events = []
        request = ScheduledRequest(
            GenerationRequest(choices, wants_candidates=True), Usage(self.scheduler.metrics), events.append
        )
        self.scheduler.submit(request)
        return Client(request, events)

    def steps(self, count):
        for _ in range(count):
            self.scheduler.step()

    def work_until_done(self, *clients):
        first = len(self.passes)
        for _ in range(20_000):
            if all(client.is_done for client in clients):
                return sum(PASS + tokens for tokens in self.passes[first:])
            self.scheduler.step()
        raise AssertionError("It is never served.")


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    """A model with long contexts, and wide enough that attention is not all its work."""
    folder = tmp_path_factory.mktemp("causal")
    keys = {"position_type": "rotary", "max_position_embeddings": 4096, "type_vocab_size": 0, "hidden_size": 96}
    shape = write_architecture(folder / "a.json", **keys, num_hidden_layers=1, context_attention="causal")
    files = {"train_file": EXAMPLE / "test.tsv", "config_path": shape, "save_path": folder}
    run("train", model="UnifiedTransformer", **TOKENIZER, **files, do_eval=False, max_steps=1).ok()
    return {"init_params": folder / "latest", "max_src_len": 1000, "max_tgt_len": 1000}


def check_fairness(service, **large):
    """Small requests follow each other through the whole life of a large one. Returns that one."""
    alone = service.send(**SMALL)
    work_alone = service.work_until_done(alone)
    client, works = service.send(**large), []
    while not client.is_done:
        service.steps(3)
        under_way = PASS + service.passes[-1]  # a real arrival waits for this pass
        small = service.send(**SMALL)
        works.append(under_way + service.work_until_done(small))
        assert small.replies == alone.replies
    assert len(works) > 3 and not client.error
    assert max(works) <= 4 * work_alone
    assert max(service.passes) <= 128
    return client


def test_beside_a_long_prompt(causal):
    service = Service(**causal, num_blocks=0)
    large = check_fairness(service, turns=[LONG_TEXT], max_dec_len=4)
    assert large.request.usage.prompt_tokens > 990


@pytest.mark.parametrize(("n", "num_samples"), [(8, 80), (1, 300), (8, 3)])
def test_beside_many_sequences(causal, n, num_samples):
    large = check_fairness(Service(**causal), n=n, num_samples=num_samples, max_dec_len=4 if num_samples > 3 else 60)
    assert [len(candidates) for candidates in large.replies] == [num_samples] * n


def test_beside_latent_values_and_reranking(trained):
    service = Service(init_params=trained["Plato"], nsp_init_params=trained["NSPModel"], ranking_score="nsp_score")
    check_fairness(service, turns=["is it raining in the park today ? " * 5], n=2, num_samples=10, max_dec_len=6)


def test_a_long_prompt_with_many_samples_is_copied_and_decoded_in_small_pieces(causal, monkeypatch):
    service, copied = Service(**causal, num_blocks=0), []
    cache_type = type(service.task.backend.cache(1, 1, 0))
    copy = cache_type.copy
    monkeypatch.setattr(cache_type, "copy", lambda *given: copied.append(len(given[1].slots)) or copy(*given))
    client = service.send([LONG_TEXT], num_samples=64, max_dec_len=2)
    while not client.is_done:
        before = len(copied) + len(service.passes)
        service.steps(1)
        assert len(copied) + len(service.passes) <= before + 1
    assert sum(copied) > 2900 and max(copied) < 200
    assert service.passes[-1] < 32  # each of them attends to 1,000 tokens


def test_pieces_and_neighbours_change_no_reply(causal):
    requests = [
        {"turns": [LONG_TEXT[:300], "Yes.", "Why?"], "n": 3, "num_samples": 2},
        {"turns": [LONG_TEXT[:300], "Yes.", "Where?"], "num_samples": 20},
        {"turns": ["Tea?"], "decoding_strategy": "beam_search", "beam_size": 3},
        {"turns": [LONG_TEXT[:300]], "n": 2},
    ]
    found = []
    for limits, are_together in (({"num_blocks": 0, "max_batch_tokens": 9999}, False), ({"max_batch_tokens": 7}, True)):
        service, clients = Service(**causal, **limits, block_size=4), []
        for request in requests:
            clients.append(service.send(**request, max_dec_len=9))
            service.steps(5) if are_together else service.work_until_done(clients[-1])
        service.work_until_done(*clients)
        found.append([client.replies for client in clients])
    assert found[0] == found[1] and all(found[0])
    assert max(service.passes) == 7 and sum(client.request.usage.cached_tokens for client in clients) > 50


def test_small_requests_share_their_steps_and_choices_their_prompt(causal):
    service = Service(**causal, num_blocks=0)
    service.work_until_done(*(service.send(max_dec_len=40) for _ in range(8)))
    assert len(service.passes) < 8 + 1.25 * 40

    service.passes.clear()
    client = service.send([LONG_TEXT[:400]], n=8, max_dec_len=1)
    service.work_until_done(client)
    assert sum(service.passes) == client.request.usage.prompt_tokens


def test_a_request_that_shares_steps_with_cheaper_ones_keeps_its_own_turns(causal):
    service = Service(**causal)
    for _ in range(4):
        service.send()
    service.steps(60)
    before = len(service.passes)
    client = service.send([LONG_TEXT[:120]], n=3, max_dec_len=30)
    while client.request.usage.first_token_seconds is None:
        service.steps(1)
    assert len(service.passes) - before <= 5  # it joins as soon as its prompt is encoded
    service.work_until_done(client)
    assert service.passes.count(4 + 3) > 20  # and its choices are written together


@pytest.mark.parametrize(("controls", "shares_steps"), [({}, True), ({"response_format": "json_object"}, False)])
def test_many_sequences_under_a_grammar_do_not_slow_the_steps_of_others(causal, controls, shares_steps):
    service = Service(**causal)
    large = service.send(num_samples=10, **controls)
    while not large.request.usage.generated_tokens:
        assert not large.error
        service.steps(1)
    service.work_until_done(service.send(**SMALL))
    assert (11 in service.passes, 1 in service.passes) == (shares_steps, not shares_steps)


def test_a_stream_of_small_requests_does_not_starve_a_large_one(causal):
    service = Service(**causal, max_cache_tokens=200)
    blocker = service.send([LONG_TEXT])
    service.steps(5)
    large, smalls = service.send([LONG_TEXT[3:]], max_dec_len=2), []
    service.steps(50)
    assert service.scheduler.status() == {"active": 1, "waiting": 1}  # two large ones do not fit
    service.work_until_done(service.send(**SMALL))  # a small one may pass
    blocker.leave()
    for _ in range(5000):
        smalls = [small for small in smalls if not small.is_done]
        if large.is_done:
            break
        if len(smalls) < 8:
            smalls.append(service.send(**SMALL))
        service.steps(1)
    assert large.replies


def test_one_request_takes_at_most_half_of_the_places(causal):
    service = Service(**causal, max_concurrent=4)
    large = service.send(n=8)
    service.steps(40)
    assert service.passes[-1] == 2
    service.work_until_done(service.send(**SMALL))
    assert not large.is_done


def test_others_are_served_while_a_long_text_is_tokenized(causal, monkeypatch):
    may_go_on, live = threading.Event(), Preparer.live

    def held_up(self, request):
        if len(request.dialogue.context) > 1:
            assert may_go_on.wait(60)
        return live(self, request)

    monkeypatch.setattr(Preparer, "live", held_up)
    service = Service(**causal | {"max_src_len": 40})
    large, leaver = (service.send([LONG_TEXT * 20, "Yes.", "Why?"], **SMALL) for _ in range(2))
    service.work_until_done(service.send(**SMALL))
    leaver.leave()
    assert not large.events
    may_go_on.set()
    service.work_until_done(large)
    assert "oldest turns" in large.events[0].notes[0] and not leaver.events
    assert service.task.engine.builder.tally.total() == 1


def test_the_dry_run_counts_the_prefix_cache(causal):
    assert "prefix cache" in run("run_server", **causal, dry_run=True).ok().out
    assert "prefix cache" not in run("run_server", **causal, num_blocks=0, dry_run=True).ok().out


@pytest.mark.slow
def test_two_ranks_stay_in_step(causal, tmp_path):
    """Through chunks, the prefix cache, the background thread, divided steps, a refusal and a client that leaves."""
    options = causal | {"max_src_len": 100, "max_dec_len": 5, "generate_seed": 3}
    chats = [["Hi!"], [LONG_TEXT[:200]], [LONG_TEXT[:200], "Yes.", "Why?"], [LONG_TEXT * 2, "Yes.", "Why?"]]
    bot = knover.load(options["init_params"], **options, num_samples=10)
    split = {"nproc_per_node": 2, "mp_degree": 2, "max_batch_tokens": 8, "block_size": 4}
    with serving(tmp_path, "distributed", **options, **split, num_samples=10) as server, ThreadPoolExecutor() as pool:
        with server.connect(raw_request(max_tokens=900, n=8)):
            server.wait_for(active=1)
            refused = pool.submit(server.post, json={"messages": messages(LONG_TEXT * 2)})
            answers = list(pool.map(lambda turns: server.post(json={"messages": messages(*turns)}).json(), chats))
        assert refused.result().status_code == 400
        server.wait_for(active=0)
    assert [answer["choices"][0]["message"]["content"] for answer in answers] == list(map(bot.reply, chats))
    assert server.process.returncode == 0 and "cached_tokens=" in server.log.read_text()


def test_a_failure_ends_only_the_requests_that_it_touches(causal, monkeypatch):
    service = Service(**causal)
    forward = service.task.backend.next_token_logits

    def faulty(inputs, cache):
        if len(inputs.layout.slots) == 50:
            raise MemoryError
        logits = forward(inputs, cache)
        return logits * np.nan if inputs.layout.visible is None and inputs.layout.width > 20 else logits

    monkeypatch.setattr(service.task.backend, "next_token_logits", faulty)
    sound, too_many, not_finite = (
        service.send(max_dec_len=30),
        service.send(num_samples=50),
        service.send([LONG_TEXT[:90]]),
    )
    service.work_until_done(sound, too_many, not_finite)
    assert (sound.error, too_many.error.status, not_finite.error.status) == (None, 500, 500)
    again = service.send(max_dec_len=30)
    service.work_until_done(again)
    assert again.replies == sound.replies
    assert service.scheduler.status() == {"active": 0, "waiting": 0}


def test_prompt_lookup_saves_passes_beside_other_requests_and_keeps_to_their_size(causal):
    repeating = {"logit_bias": '{"50": 100, "51": 100}', "frequency_penalty": 2.0, "temperature": 0.0}
    service, found, counts = Service(**causal, max_batch_tokens=9, block_size=4), [], []
    for prompt_lookup in (False, True):
        service.passes.clear()
        clients = [service.send(**repeating, max_dec_len=40, prompt_lookup=prompt_lookup)]
        for _ in range(2):
            service.steps(8)
            clients.append(service.send(["Tea?"], max_dec_len=3, prompt_lookup=prompt_lookup))
        service.work_until_done(*clients)
        assert [client.request.usage.generated_tokens for client in clients] == [40, 3, 3]
        found.append([client.replies for client in clients])
        counts.append(len(service.passes))
    assert found[0] == found[1]
    assert counts[1] < 0.7 * counts[0] and max(service.passes) <= 9
