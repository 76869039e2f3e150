"""The server behind a real nginx on loopback, with the settings that the docs give."""

import os
import re
import shutil
import socket
import subprocess
from contextlib import contextmanager

import openai
import pytest

from tests.serving.servers import Server, messages, serving_in_process
from tests.support import ROOT, until

NGINX = shutil.which("nginx", path=os.environ["PATH"] + os.pathsep + "/usr/sbin")
FRAME = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    server {
        listen 127.0.0.1:PORT;
        LOCATION
    }
}
"""

pytestmark = pytest.mark.skipif(not NGINX, reason="nginx is not installed")


@contextmanager
def nginx_before(server, folder):
    (location,) = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs" / "server.md").read_text(), re.DOTALL)
    assert "http://127.0.0.1:8088" in location
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = FRAME.replace("PORT", str(port)).replace(
        "LOCATION", location.replace("http://127.0.0.1:8088", server.url)
    )
    (folder / "nginx.conf").write_text(settings)
    with subprocess.Popen([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            until(lambda: (folder / "nginx.pid").exists() or process.poll() is not None)
            assert process.poll() is None
            yield Server(f"http://127.0.0.1:{port}/bot")
        finally:
            process.terminate()


def test_streaming_through_nginx(endless, tmp_path):
    # The name is only ever a header. Every connection is to loopback.
    browser = {"Host": "chat.example.com:8443", "Origin": "https://chat.example.com:8443"}
    with (
        serving_in_process(**endless, allowed_hosts="chat.example.com") as server,
        nginx_before(server, tmp_path) as proxy,
    ):

        def ask(through, headers, **request):
            create = through.client().chat.completions.create
            return create(model="any", messages=messages("Hi!"), seed=1, extra_headers=headers, **request)

        chunks = [chunk.choices[0].delta.content or "" for chunk in ask(proxy, browser, max_tokens=20, stream=True)]
        assert len(chunks) > 10 and "".join(chunks) == ask(server, {}, max_tokens=20).choices[0].message.content

        with ask(proxy, browser, stream=True) as stream:
            assert next(chunk for chunk in stream if chunk.choices[0].delta.content)
            assert server.scheduler.status()["active"] == 1
        server.wait_for(active=0)  # nginx passes it on that the client has left

        assert "<title>" in proxy.get("/", headers=browser).text
        with pytest.raises(openai.PermissionDeniedError, match="allowed_hosts"):
            ask(proxy, {"Host": "other.example.com"})


def test_nginx_holds_nothing_back(endless, tmp_path, monkeypatch):
    """The reply is held up after its first events, which are far too few to fill a buffer."""
    with serving_in_process(**endless) as server, nginx_before(server, tmp_path) as proxy:
        backend, received = server.scheduler.task.backend, []
        forward = backend.next_token_logits

        def held_up(inputs, cache):
            if inputs.layout.visible is not None and inputs.layout.width > 12:
                until(lambda: any(received))
            return forward(inputs, cache)

        monkeypatch.setattr(backend, "next_token_logits", held_up)
        create = proxy.client().chat.completions.create
        for chunk in create(model="any", messages=messages("Hi!"), max_tokens=16, stream=True):
            received.append(chunk.choices[0].delta.content)
        assert chunk.choices[0].finish_reason == "length"
