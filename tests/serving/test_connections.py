"""Clients that are idle, slow or too many."""

import resource
import socket
from contextlib import ExitStack

import pytest

from knover.serving import connections
from tests.serving.servers import messages, raw_request, serving, serving_in_process
from tests.support import until

HELLO = {"messages": messages("Hi!"), "max_tokens": 2}


def read_to_end(connection):
    received = b""
    with connection:
        try:
            while data := connection.recv(65536):
                received += data
        except ConnectionResetError:
            pass
    return received.decode()


def metric(server, name, **labels):
    return server.scheduler.metrics.registry.get_sample_value(f"knover_{name}", labels)


@pytest.fixture(scope="module")
def impatient(endless):
    with serving_in_process(**endless, client_timeout_seconds=1) as server:
        yield server


def test_a_request_that_never_arrives_times_out(impatient):
    whole = raw_request(max_tokens=2)
    stalled = [impatient.connect(part) for part in (b"", whole[:20], whole[:-5], raw_request("/api/chitchat")[:-5])]
    answers = list(map(read_to_end, stalled))
    assert all(text.startswith("HTTP/1.1 408") and "client_timeout_seconds" in text for text in answers)
    assert '"code": "client_timeout"' in answers[2] and '"error_code": 1' in answers[3]
    until(lambda: metric(impatient, "requests_total", route="/v1/chat/completions", status="408") == 1)


@pytest.mark.parametrize("start", [b"GET / HTTP/1.1\r\nA: ", b"POST /nowhere HTTP/1.1\r\nHost: localhost\r\n"])
def test_a_trickle_does_not_keep_a_connection_open(impatient, start):
    """The second is answered before its body has come."""
    if start.startswith(b"POST"):
        start += b"Content-Length: 200000\r\n\r\n"
    with impatient.connect(start) as connection, pytest.raises(ConnectionError):
        until(lambda: connection.sendall(b"a"))


def test_a_long_reply_is_not_timed_out(impatient):
    with impatient.connect(raw_request()):
        impatient.wait_for(active=1)
        assert read_to_end(impatient.connect()).startswith("HTTP/1.1 408")  # so the time has passed
        assert impatient.get("/health").json()["active"] == 1
    impatient.wait_for(active=0)


def test_a_client_that_stops_reading_is_dropped(impatient, monkeypatch):
    connection_made = connections._Connection.connection_made

    def with_small_buffers(self, transport):
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
        transport.set_write_buffer_limits(100)
        connection_made(self, transport)

    monkeypatch.setattr(connections._Connection, "connection_made", with_small_buffers)
    with socket.socket() as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        deaf.connect(("127.0.0.1", int(impatient.url.rpartition(":")[2])))
        deaf.sendall(raw_request(stream=True))
        impatient.wait_for(active=1)
        impatient.wait_for(active=0)


def test_at_the_limit_idle_connections_go_and_busy_ones_stay(endless):
    with serving_in_process(**endless, max_connections=2) as server, server.connect(raw_request()):
        until(lambda: server.scheduler.status()["active"] == 1)
        idle = server.connect()
        assert server.post(json=HELLO).status_code == 200
        assert "max_connections" in read_to_end(idle)
        until(lambda: metric(server, "connections") == 1)
        with server.connect(raw_request()):
            until(lambda: server.scheduler.status()["active"] == 2)
            assert read_to_end(server.connect()).startswith("HTTP/1.1 503")
            assert server.scheduler.status()["active"] == 2
        assert metric(server, "dropped_connections_total", reason="too_many_connections") == 2


@pytest.mark.parametrize(
    ("limits", "fitting", "raised_to"), [((1024, 4096), 512, None), ((256, 4096), 512, 704), ((256, 300), 108, 300)]
)
def test_the_limit_on_open_files_is_raised_or_respected(limits, fitting, raised_to, monkeypatch):
    changes = []
    monkeypatch.setattr(resource, "getrlimit", lambda kind: limits)
    monkeypatch.setattr(resource, "setrlimit", lambda kind, new: changes.append(new))
    assert connections._connections_that_fit(512) == fitting
    assert changes == ([(raised_to, limits[1])] if raised_to else [])


@pytest.mark.slow
def test_more_idle_connections_than_descriptors_and_a_stalled_body_at_the_exit(endless, tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    patient = {"client_timeout_seconds": 600, "drain_seconds": 600}
    with ExitStack() as stack, serving(tmp_path, **endless, **patient) as server:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (1024, 1024))
        for _ in range(1500):
            stack.enter_context(server.connect())
        stalled = server.connect(raw_request()[:-5])
        assert server.post(json=HELLO).status_code == 200
        server.process.terminate()
        assert "shutting_down" in read_to_end(stalled)
        assert server.process.wait(120) == 0
    assert server.log.read_text().count("warning:") == 1
