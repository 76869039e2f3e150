"""judge_url against a stand-in for an OpenAI-compatible server, on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.support import run, write

ROWS = 12


class StandIn(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, {"data": [{"id": "stand-in"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        if self.server.failures:
            status = self.server.failures.pop()
            if status:
                self.answer(status, {"error": {"message": f"refused {self.headers['Authorization']}"}})
            return  # otherwise the connection just closes
        verdict = self.server.judge(json.loads(body["messages"][1]["content"]))
        self.answer(200, {"choices": [{"message": {"content": verdict}}]})

    def answer(self, status, content):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


def prefers_good(material):
    return "I thought of Verdict: tie.\n**Verdict:** " + ("A" if "good" in material["A"] else "B")


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as running:
        running.requests, running.failures, running.judge = [], [], prefers_good
        running.url = f"http://127.0.0.1:{running.server_port}/v1"
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture(autouse=True)
def _two_runs():
    """The new run's replies are good but for one, which is bad, and one, which both runs wrote."""
    rows = write(Path("rows.tsv"), "src\ttgt\n" + "".join(f"question {n}\tanswer {n}\n" for n in range(ROWS)))
    replies = {"old": ["good", "same", *["bad"] * (ROWS - 2)], "new": ["bad", "same", *['"good" {x}'] * (ROWS - 2)]}
    for name, lines in replies.items():
        run("score_replies", eval_file=rows, replies_file=write(Path("r.txt"), "\n".join(lines)), save_path=name).ok()


def win_rate(outcome):
    return " ".join(next(line for line in outcome.ok().out.splitlines() if "win_rate" in line).split())


def test_the_win_rate_over_both_orders(server):
    line = win_rate(run("compare", runs="old,new", judge_url=server.url, judge_api_key="k-1"))
    assert line.startswith(f"win_rate {10.5 / ROWS:.3f} [")
    assert line.endswith("] 10 1 1 better")
    assert len(server.requests) == 2 * (ROWS - 1)
    assert {(path, key, body["model"]) for path, key, body in server.requests} == {
        ("/v1/chat/completions", "Bearer k-1", "stand-in")
    }
    run("report", runs="old,new", judge_url=server.url).ok()
    assert "Does the judge prefer new to old? It is clearly better in win_rate." in Path("report.html").read_text()


def test_a_judge_that_always_picks_the_first_reply_decides_nothing(server):
    server.judge = lambda _: "verdict: a"
    outcome = run("compare", runs="old,new", judge_url=server.url)
    assert win_rate(outcome) == f"win_rate 0.500 [0.500, 0.500] 0 {ROWS} 0 no clear difference"
    assert f"changed its verdict on {ROWS - 1}" in outcome.out


def test_rows_without_a_verdict_are_counted(server):
    server.judge = lambda material: "Hmm." if material["conversation"] == ["question 0"] else prefers_good(material)
    outcome = run("compare", runs="old,new", judge_url=server.url)
    assert win_rate(outcome).endswith("] 10 1 0 better")
    assert "no verdict on 1 more" in outcome.out
    server.judge = lambda _: "Hmm."
    run("compare", runs="old,new", judge_url=server.url).refused("never ended its answer with a verdict")


def test_passing_failures_are_retried_and_lasting_ones_stop_the_job(server):
    options = {"runs": "old,new", "judge_url": server.url, "judge_concurrency": 1, "judge_api_key": "k-secret"}
    server.failures[:] = [429, None]
    assert win_rate(run("compare", **options)).endswith("] 10 1 1 better")
    for status, tries in ((503, 2), (401, 1)):
        server.requests.clear()
        server.failures[:] = [status] * 100
        outcome = run("compare", **options, judge_retries=1).refused(f"status {status}", "refused Bearer ...")
        assert tries <= len(server.requests) <= 2 * tries  # the next row may have started
        assert "k-secret" not in outcome.out + outcome.err


def test_nothing_is_sent_without_judge_url(server):
    assert "win_rate" not in run("compare", runs="old,new", judge_model="stand-in").ok().out
    run("compare", runs="old,new", judge_url="127.0.0.1/v1").refused("must start with http")
    assert not server.requests
