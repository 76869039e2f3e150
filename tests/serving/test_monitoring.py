"""The log line of each request, and /metrics."""

import logging
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.serving.servers import messages, raw_request, serving_in_process
from tests.support import until

SECRET = "marmalade"


@pytest.fixture
def lines(caplog):
    logger = logging.getLogger("knover.serving.request_log")
    handler, found = logging.Handler(), []
    handler.emit = lambda record: found.append(record.getMessage())
    logger.addHandler(handler)
    with caplog.at_level(logging.INFO, logger.name):
        yield found
    logger.removeHandler(handler)


def samples(server):
    families = text_string_to_metric_families(server.get("/metrics").text)
    return {(item.name, *item.labels.values()): item.value for family in families for item in family.samples}


def test_each_request_has_one_line_without_its_text(endless, lines):
    with serving_in_process(**endless) as server:
        answer = server.post(json={"messages": messages(SECRET), "max_tokens": 3, "n": 2}, params={"q": SECRET})
        server.post(json={"messages": messages("Hi!"), "n": SECRET})
        server.get("/a%0Ab")
        with server.connect(raw_request(stream=True)) as leaver:
            leaver.recv(1)
        server.wait_for(active=0)
        until(lambda: len(lines) == 4)
    prompt_tokens = answer.json()["usage"]["prompt_tokens"]
    assert re.fullmatch(
        rf"\S+Z 127.0.0.1 POST /v1/chat/completions 200 id={answer.headers['x-request-id']} seconds=[\d.]+ "
        rf"queue_seconds=[\d.]+ first_token_seconds=[\d.]+ prompt_tokens={prompt_tokens} generated_tokens=6",
        lines[0],
    )
    assert " 400 " in lines[1] and lines[1].endswith("error=invalid_value")
    assert " GET /a%0Ab 404 " in lines[2]
    assert " 499 " in lines[3] and "error=client_disconnected" in lines[3]
    assert SECRET not in "".join(lines)


def test_embedded_tokens_are_counted(trained):
    models = {"init_params": trained["UnifiedTransformer"], "embedding_model": trained["NSPModel"]}
    with serving_in_process(**models) as server:
        usage = server.post("/v1/embeddings", json={"input": ["Hi!", "Tea?"]}).json()["usage"]
        assert samples(server)["knover_prompt_tokens_total",] == usage["prompt_tokens"] > 0


def test_metrics(endless, lines):
    with serving_in_process(**endless, max_concurrent=1, log_requests=False) as server:
        usage = server.post(json={"messages": messages("Hi!"), "max_tokens": 5}).json()["usage"]
        for number in range(3):
            server.get(f"/{number}")
            server.get(f"/v1/models/{number}")
        found = samples(server)
        assert found["knover_requests_total", "/v1/chat/completions", "200"] == 1
        assert (
            found["knover_requests_total", "other", "404"]
            == found["knover_requests_total", "/v1/models/{asked}", "404"]
            == 3
        )
        assert found["knover_prompt_tokens_total",] == usage["prompt_tokens"]
        assert found["knover_generated_tokens_total",] == 5
        assert found["knover_time_to_first_token_seconds_count",] == found["knover_queue_duration_seconds_count",] == 1

        with server.connect(raw_request()), server.connect(raw_request()), server.connect(raw_request()):
            server.wait_for(active=1, waiting=2)
            found = samples(server)
        assert (found["knover_requests_active",], found["knover_requests_waiting",]) == (1, 2)
    assert not lines
