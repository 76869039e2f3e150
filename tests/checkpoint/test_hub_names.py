"""A mistyped path is reported as one. The hub is a server on loopback that has nothing."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from knover.checkpoint.hugging_face import hub
from tests.support import job_command, shell, write, write_conf


@pytest.fixture
def empty_hub(tmp_path):
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

        do_HEAD = do_GET

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()

    def chat(name, **variables):
        conf = write_conf(tmp_path / "a.conf", "interact", init_params=name)
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "cache"),
            "NO_PROXY": "127.0.0.1",
        }
        return shell(*job_command(conf), **settings | {"HF_HUB_OFFLINE": "0"} | variables), requests

    yield chat
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("name", ["./models/mine", "output/best", "runs/step_10", "here/mine", "a/b/c", "mine"])
def test_a_path_never_reaches_the_hub(name, empty_hub, tmp_path):
    (tmp_path / "here").mkdir()
    outcome, requests = empty_hub(name)
    assert len(outcome.refused("does not exist. Check the path").err.splitlines()) == 1
    assert requests == []


@pytest.mark.parametrize("offline", ["0", "1"])
def test_a_name_that_could_be_either_says_both(offline, empty_hub):
    outcome, requests = empty_hub("modles/mine", HF_HUB_OFFLINE=offline)
    outcome.refused("init_params: modles/mine does not exist as a local folder", "hub", "Check the path")
    assert len(outcome.err.splitlines()) == 1
    assert bool(requests) == (offline == "0")


def test_a_cache_with_only_the_tokenizer_is_completed(tmp_path, monkeypatch):
    cached, asked = tmp_path / "models--a--b", []
    write(cached / "refs" / "main", "c" * 40)
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        write(cached / "snapshots" / ("c" * 40) / name, "{}")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub, "_download", lambda *request: asked.append(request))
    write(hub.find_on_hub("a/b").folder / "model.safetensors.index.json", "{}")
    hub.find_on_hub("a/b")
    assert [(commit, "model.safetensors.index.json" in names) for _, commit, names in asked] == [("c" * 40, True)]
