"""The Host and Origin headers. Other names appear only in headers, which go to the test's own server."""

import pytest

from knover.serving.errors import APIError
from knover.serving.options import ServerOptions
from knover.serving.origins import OriginPolicy
from tests.serving.servers import messages, serving_in_process
from tests.support import run

HELLO = {"messages": messages("Hi!"), "max_tokens": 2}
APP = "https://app.example"


def refusal(host="localhost:8088", origin=None, listening="127.0.0.1", local="127.0.0.1", **options):
    try:
        OriginPolicy(ServerOptions(**options), listening).check(host, origin, local)
    except APIError as error:
        return error.code
    return None


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:1", "127.0.0.2:8088", "[::1]:8088", "a.localhost", None])
def test_loopbacks_own_names(host):
    assert refusal(host) is None


@pytest.mark.parametrize(
    "host",
    ["a.example", "localhost.example", "127.0.0.1.example", "localhost:1@a.example", "a/.localhost", "", "[::2]"],
)
def test_foreign_hosts(host):
    assert refusal(host) == "host_not_allowed"
    assert (
        refusal(host, api_key="key") is refusal(host, listening="0.0.0.0") is refusal(host, allowed_hosts="*") is None
    )


def test_allowed_hosts():
    listed = {"allowed_hosts": "Chat.example, *.team.example [fd00::1]", "api_key": "key"}
    for host in ("chat.example:8443", "a.team.example", "[fd00::1]:80", "localhost"):
        assert refusal(host, **listed) is None
    for host in ("a.chat.example", "myteam.example", "f", "192.0.2.2"):
        assert refusal(host, **listed) == "host_not_allowed"
    assert refusal("192.0.2.2:8088", listening="0.0.0.0", local="192.0.2.2", **listed) is None  # a health probe


@pytest.mark.parametrize("origin", [APP, "null", "http://localhost:3000", "http://localhost:8088.example"])
def test_foreign_origins(origin):
    assert (
        refusal(origin=origin) == refusal(origin=origin, api_key="k", allowed_origins="app://a") == "origin_not_allowed"
    )
    assert refusal(origin=origin, api_key="key") is refusal(origin=origin, allowed_origins="*") is None


def test_the_servers_own_page_and_listed_origins():
    assert refusal(origin="http://localhost:8088") is None
    assert refusal("chat.example", "https://chat.example", allowed_hosts="chat.example") is None
    assert refusal(origin=APP, allowed_origins="http://localhost:3000, HTTPS://App.example:443/") is None


def test_mistakes_in_the_options(trained):
    job = {"init_params": trained["UnifiedTransformer"], "dry_run": True}
    result = run("run_server", **job, allowed_hosts="a.example:80", allowed_origins="a.example")
    result.refused("allowed_hosts: expected names without a scheme or a port", "allowed_origins: expected origins")


def test_refusals_and_cors_over_http(trained):
    with serving_in_process(init_params=trained["UnifiedTransformer"], allowed_origins=APP) as server:
        for path in ("/", "/health", "/metrics", "/v1/models"):
            refused = server.get(path, headers={"Host": "a.example"})
            assert refused.status_code == 403 and "allowed_hosts" in refused.json()["error"]["message"]
        refused = server.post("/api/chitchat", json={"context": ["Hi!"]}, headers={"Origin": "https://a.example"})
        assert refused.status_code == 403 and "allowed_origins" in refused.json()["error_msg"]
        assert "access-control-allow-origin" not in refused.headers

        for body, status in ((HELLO, 200), ({}, 400)):  # an app can read errors too
            answer = server.post(json=body, headers={"Origin": APP})
            assert (answer.status_code, answer.headers["access-control-allow-origin"]) == (status, APP)
        assert server.post(json=HELLO, headers={"Origin": server.url}).status_code == 200


def test_a_preflight_needs_no_key(trained):
    with serving_in_process(init_params=trained["UnifiedTransformer"], allowed_origins=APP, api_key="clé à") as server:
        preflight = (
            f"OPTIONS /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nOrigin: {APP}\r\n"
            "Access-Control-Request-Method: POST\r\n"
            "Access-Control-Request-Headers: authorization,x-stainless-os\r\n\r\n"
        )
        with server.connect(preflight.encode()) as connection:
            answer = connection.recv(4096).decode()
        assert answer.startswith("HTTP/1.1 200") and "allow-headers: authorization,x-stainless-os" in answer
        assert server.get("/metrics").status_code == server.post(json=HELLO, headers={"Origin": APP}).status_code == 401
        for key in ("clé à", "cle\u0301 a\u0300"):
            assert server.get("/metrics", headers={"Authorization": f"Bearer {key}".encode()}).status_code == 200
