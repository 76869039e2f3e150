import json
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pytest

import knover
from knover.commands.building import build_task
from knover.serving.server import exposure_warning
from tests.serving.servers import messages, serving
from tests.support import output_rows, run, run_conf, until, write, write_conf

CHAT = ["Is it raining?", "Not yet.", "Shall we walk?"]
KEY = "s3cret-key"


@pytest.fixture(scope="module")
def options(trained):
    return {
        "init_params": trained["UnifiedTransformer"],
        "min_dec_len": 8,
        "max_dec_len": 40,
        "topk": 50,
        "generate_seed": 11,
    }


@pytest.fixture(scope="module")
def server(options, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server"), **options) as running:
        yield running


@pytest.fixture(scope="module")
def bot(options):
    return knover.load(options["init_params"], **options)


def ask(server, turns=CHAT, **request):
    return server.client().chat.completions.create(model="any", messages=messages(*turns), **request)


def text(completion):
    return completion.choices[0].message.content


def test_every_way_in_gives_the_same_reply(server, options, bot, tmp_path):
    run(
        "infer", **options | {"generate_seed": 5}, infer_file=write(Path("a.tsv"), f"src\n{' [SEP] '.join(CHAT)}\n")
    ).ok()
    (expected,) = output_rows("output")[0]
    assert text(ask(server, seed=5)) == bot.reply(CHAT, seed=5) == expected != text(ask(server))
    assert server.post("/api/chitchat", json={"context": CHAT}).json()["reply"] == text(ask(server))
    first = text(ask(server, ["Hi!"]))
    assert f"[Bot]: {first}\n" in run_conf(write_conf(tmp_path / "a.conf", "interact", **options), stdin="Hi!\n").out
    assert json.loads(run("self_chat", **options, num_episode=1, num_turn=1).out)[0][1] == first


def test_requests_that_overlap_get_the_replies_that_they_would_alone(server, bot):
    requests = [(CHAT[: 1 + seed % 3], seed, 5 + 3 * seed) for seed in range(24)]
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda item: text(ask(server, item[0], seed=item[1], max_tokens=item[2])), requests)
        assert list(found) == [bot.reply(turns, seed=seed, max_dec_len=most) for turns, seed, most in requests]
    server.wait_for(status="ok", active=0, waiting=0)


def test_knovers_route_with_roles_knowledge_and_a_reranker(training, trained, tmp_path):
    run("train", **training | {"model": "Plato"}, use_role=True, max_knowledge_len=16).ok()
    options = {"init_params": tmp_path / "out" / "latest", "nsp_init_params": trained["NSPModel"], "max_dec_len": 6}
    options |= {"ranking_score": "nsp_score"}
    row = write(Path("a.tsv"), "src\tknowledge\nHi.\x013 [SEP] Tea?\x012\tI like tea.\x011\n")
    run("infer", **options, infer_file=row, output_name="candidates").ok()
    expected = json.loads(output_rows("output")[0][0])
    request = {"context": ["Hi.", "Tea?"], "context_role": [3, 2], "knowledge": ["I like tea."], "knowledge_role": [1]}
    with serving(tmp_path, **options, api_name="talk", bot_name="Tea") as server:
        found = server.post("/api/talk", json=request | {"extra_infos": None}).json()
        assert (found["error_code"], found["name"], found["reply"]) == (0, "Tea", expected[0]["response"])
        assert found["candidates"] == expected and len(found["extra_info"].split("\n")) == 1 + 3
        for change, words in (({"context_role": [1]}, "one role"), ({"context_role": [9, 9]}, "role_type_size")):
            refused = server.post("/api/talk", json=request | change)
            assert (refused.status_code, refused.json()["error_code"]) == (400, 1) and words in refused.json()[
                "error_msg"
            ]
        assert server.post("/api/chitchat", json=request).status_code == 404


@pytest.mark.slow
def test_a_system_message_beyond_the_context(tmp_path):
    save_tiny = pytest.importorskip("tests.pretrained.oracle").save_tiny
    turns = [{"role": "system", "content": "Be brief. " * 200}, *messages("Hi!")]
    with serving(tmp_path, init_params=save_tiny(tmp_path / "model", "llama")) as server:
        answer = server.post("/v1/chat/completions", json={"model": "any", "messages": turns})
    assert (answer.status_code, answer.json()["error"]["code"]) == (400, "context_length_exceeded")


def test_the_key_is_needed_and_never_shown(options, tmp_path):
    with serving(tmp_path, **options, api_key=KEY, debug=True, log_dir="log") as server:
        assert server.url.startswith("http://127.0.0.1:")
        with pytest.raises(openai.AuthenticationError):
            ask(server)
        assert server.post("/api/chitchat", json={"context": CHAT}).status_code == 401
        assert server.client(KEY).chat.completions.create(model="a", messages=messages("Hi!")).choices
        server.wait_for(status="ok")
    yaml = write(Path("a.yaml"), f"api_key: {KEY}\n")
    shown = run("run_server", **options, yaml_config=yaml, dry_run=True).ok().out
    assert "api_key=(hidden)" in shown
    assert KEY not in shown + server.log.read_text() + Path("log/workerlog.0").read_text()


def test_the_key_comes_from_the_environment_without_a_conf_too(options, monkeypatch):
    monkeypatch.setenv("api_key", KEY)
    assert re.search(r"api_key=\(hidden\) +the environment", run("run_server", **options, dry_run=True).ok().out)


def test_the_warning_about_exposure():
    assert "api_key" in exposure_warning("0.0.0.0", has_key=False)
    assert not any(
        (exposure_warning("0.0.0.0", True), exposure_warning("127.0.0.1", False), exposure_warning("::1", False))
    )


def test_a_port_in_use(options):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        run("run_server", **options, port=taken.getsockname()[1]).refused("Change host or port")


def test_a_port_that_is_taken_while_the_model_loads(options, monkeypatch):
    with socket.socket() as rival:
        rival.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        rival.bind(("127.0.0.1", 0))
        monkeypatch.setattr("knover.commands.building.build_task", lambda *given: rival.listen() or build_task(*given))
        run("run_server", **options, port=rival.getsockname()[1]).refused("Change host or port")


def waiting_client(server, **request):
    body = json.dumps({"messages": messages("Hi!"), **request}).encode()
    connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
    connection.sendall(
        b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    )
    return connection


def test_a_full_queue_and_clients_that_leave(endless, tmp_path):
    with serving(tmp_path, **endless, max_concurrent=2, max_queue=1) as server:
        streaming, silent = waiting_client(server, stream=True), waiting_client(server)
        server.wait_for(active=2)
        queued = waiting_client(server)
        server.wait_for(waiting=1)
        with pytest.raises(openai.RateLimitError):
            ask(server)
        queued.close()
        server.wait_for(active=2, waiting=0)
        streaming.close()
        assert ask(server, max_tokens=4).usage.completion_tokens == 4  # beside the one that goes on
        silent.close()
        server.wait_for(active=0)


def test_sigterm_drains(endless, tmp_path):
    with serving(tmp_path, **endless, max_concurrent=1, drain_seconds=600) as server, ThreadPoolExecutor() as pool:
        blocker = waiting_client(server)
        server.wait_for(active=1)
        accepted = pool.submit(ask, server, max_tokens=5)
        server.wait_for(waiting=1)
        server.process.send_signal(signal.SIGTERM)

        def is_closed():
            try:
                return server.post(json={"messages": []}).status_code == 503
            except httpx.TransportError:
                return True

        until(is_closed)
        blocker.close()
        assert accepted.result().usage.completion_tokens == 5
        assert server.process.wait(120) == 0


def test_draining_has_a_limit(endless, tmp_path):
    with serving(tmp_path, **endless, drain_seconds=0.2) as server:
        stream = ask(server, stream=True)
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait(120) == 0


@pytest.mark.slow
def test_a_model_split_over_two_ranks(options, bot, tmp_path):
    with serving(tmp_path, "distributed", **options, nproc_per_node=2, mp_degree=2) as server:
        with ThreadPoolExecutor(3) as pool:
            found = list(pool.map(lambda seed: text(ask(server, seed=seed)), range(3)))
        assert found == [bot.reply(CHAT, seed=seed) for seed in range(3)]
        waiting_client(server, max_tokens=200).close()
        assert text(ask(server, seed=0)) == found[0]
    assert server.process.returncode == 0


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_a_signal_at_any_moment_of_the_shutdown_leaves_the_status_at_0(number, ranks, options, tmp_path):
    with serving(tmp_path, "distributed", **options, nproc_per_node=ranks, mp_degree=ranks) as server:
        server.process.terminate()
        while server.process.poll() is None:
            server.process.send_signal(number)
            time.sleep(0.002)
    assert server.process.returncode == 0, server.log.read_text()
