"""The chat page's routes, without a browser."""

import json
import re
from pathlib import Path

import pytest

import knover
from knover.serving.page import comparisons
from tests.serving.pages import lines_of
from tests.serving.servers import messages, serving_in_process
from tests.support import ROOT, run, write

KEY = {"Authorization": "Bearer open"}
RATING = {"id": "r", "conversation_id": "c", "prompt": messages("Hi!"), "reply": {"content": "Hello."}, "label": True}
DECODING = {"topk": 100, "max_dec_len": 6, "min_dec_len": 5, "generate_seed": 1}


@pytest.fixture(scope="module")
def running(trained, tmp_path_factory):
    file = tmp_path_factory.mktemp("page") / "new folder" / "feedback.jsonl"
    models = {"init_params": trained["UnifiedTransformer"], "partner_init_params": trained["Plato"]}
    options = {"feedback_file": file, "api_key": "open", "persona": "I cook. [SEP] I sail.", "partner_name": "New"}
    with serving_in_process(**models, **options, **DECODING) as server:
        yield server, file


@pytest.fixture
def file(running):
    running[1].unlink(missing_ok=True)  # as when it is moved away while the server runs
    return running[1]


@pytest.fixture
def post(running):
    return lambda route, **body: running[0].post(f"/page/{route}", json=body, headers=KEY)


def test_the_files_need_no_key_and_name_nothing_elsewhere(running):
    server, _ = running
    policy = server.get("/").headers["content-security-policy"]
    assert policy.startswith("default-src 'none'") and "unsafe" not in policy and "trusted-types 'none'" in policy
    for path in (ROOT / "knover/serving/page/static").iterdir():
        assert server.get(f"/page/static/{path.name}").content == path.read_bytes()
        assert set(re.findall(r"https?://[\w.]+", path.read_text())) <= {"http://www.w3.org"}  # SVG's namespace
    assert server.get("/page/static/routes.py").status_code == 404
    assert server.get("/page/settings").status_code == 401
    assert [server.post(f"/page/{route}", json={}).status_code for route in ("feedback", "votes")] == [401, 401]


def test_a_line_has_what_the_model_was_given(running, post, file, trained):
    sources = [{"title": "Rice", "text": "It freezes well.", "score": 1}]
    checksum = running[0].get("/page/settings", headers=KEY).json()["checksum"]
    post("feedback", **RATING, sources=sources, checksum=checksum).raise_for_status()
    post("feedback", **RATING | {"label": None}, better={"content": "Hi."}, checksum="0123abcd").raise_for_status()
    rating, correction = lines_of(file)
    assert rating["knowledge"] == ["I cook.", "I sail.", "Rice: It freezes well."]
    assert re.fullmatch(rf"{trained['UnifiedTransformer']}@[0-9a-f]{{8}}", rating["reply"]["model"])
    assert (correction["reply"]["model"], correction["better"]["model"]) == ("@0123abcd", None)  # served earlier


def test_a_line_has_the_servers_system_prompt_unless_the_page_has_its_own():
    chat_model, file = ROOT / "tests/released/format_1/chat", Path("feedback.jsonl")
    own = [{"role": "system", "content": "Be long."}, *messages("Hi!")]
    with serving_in_process(init_params=chat_model, system_prompt="Be brief.", feedback_file=file) as server:
        for prompt in (messages("Hi!"), own):
            server.post("/page/feedback", json=RATING | {"prompt": prompt}).raise_for_status()
        assert "Be brief" not in server.get("/page/settings").text
    assert [line["prompt"] for line in lines_of(file)] == [[own[0] | {"content": "Be brief."}, own[1]], own]


@pytest.mark.parametrize(
    "change",
    [
        {"prompt": []},
        {"prompt": messages("Hi!", "Hello.", " ")},
        {"reply": {"content": " "}},
        {"better": {"content": "Hi."}},
        {"label": "so-so"},
        {"id": ""},
        {"id": "\ud800"},
    ],
)
def test_bad_feedback_is_refused(running, file, change):
    content = json.dumps(RATING | change)
    answer = running[0].post("/page/feedback", content=content, headers=KEY | {"Content-Type": "application/json"})
    assert (answer.status_code, file.exists()) == (400, False)


def test_feedback_that_is_too_large_or_not_json_is_refused(running, post, file):
    assert post("feedback", **RATING | {"reply": {"content": "a" * 530_000}}).status_code == 413
    assert running[0].post("/page/feedback", content="{}", headers=KEY).status_code == 415
    assert not file.exists()


def test_a_comparison_is_blind_until_its_vote_is_stored(post, file, trained):
    bots = {"Knover": trained["UnifiedTransformer"], "New": trained["Plato"]}
    persona = "I cook. [SEP] I sail."
    expected = {name: knover.load(path, persona=persona, **DECODING).reply("Hi!") for name, path in bots.items()}
    assert expected["Knover"] != expected["New"]
    partner_sides = []
    while len(set(partner_sides)) < 2:
        assert len(partner_sides) < 40
        blind = post("comparisons", messages=messages("Hi!")).json()
        assert set(blind) == {"id", "a", "b"} and set(blind["a"]) == set(blind["b"]) == {"content", "is_unfinished"}
        result = post("votes", id=blind["id"], conversation_id="c", choice="a").json()
        assert {result[side]["name"]: blind[side]["content"] for side in "ab"} == expected
        assert post("votes", id=blind["id"], conversation_id="c", choice="b").json() == result
        partner_sides.append(result["partner"])
    votes = lines_of(file)
    assert [(vote["partner"], vote["choice"]) for vote in votes] == [(side, "a") for side in partner_sides]
    assert all(vote[vote["partner"]]["content"] == expected["New"] for vote in votes)


def test_a_vote_that_cannot_be_stored_reveals_nothing_and_can_be_repeated(post, file):
    ballot = {"id": post("comparisons", messages=messages("Hi!")).json()["id"], "conversation_id": "c"}
    file.mkdir()
    refused = post("votes", **ballot, choice="a")
    file.rmdir()
    assert (refused.status_code, list(refused.json())) == (507, ["error"])
    assert post("votes", **ballot, choice="tie").json()["choice"] == "tie"


def test_old_comparisons_make_way(post, file, monkeypatch):
    monkeypatch.setattr(comparisons, "MAX_COMPARISONS", 0)
    comparison = post("comparisons", messages=messages("Hi!")).json()
    answer = post("votes", id=comparison["id"], conversation_id="c", choice="a")
    assert (answer.status_code, answer.json()["error"]["code"]) == (410, "comparison_expired")


@pytest.mark.parametrize(
    "body", [{"messages": messages("a " * 500)}, {"temperature": 9}, {"stream": True}, {"logprobs": True}]
)
def test_a_bad_comparison_is_refused(running, post, body):
    assert post("comparisons", **{"messages": messages("Hi!")} | body).status_code == 400
    running[0].wait_for(active=0, waiting=0)


def test_without_a_feedback_file_nothing_is_stored(trained, tmp_path):
    with serving_in_process(init_params=trained["UnifiedTransformer"]) as server:
        assert "feedback_file" in server.post("/page/feedback", json=RATING).json()["error"]["message"]
        assert server.post("/page/comparisons", json={"messages": messages("Hi!")}).status_code == 404
    assert not list(tmp_path.iterdir())


def test_a_file_that_cannot_take_feedback_stops_the_start(trained, tmp_path):
    def start(**options):
        return run("run_server", init_params=trained["UnifiedTransformer"], port=0, **options)

    start(partner_init_params=trained["Plato"]).refused("Set feedback_file")
    for content in ("src\ttgt\nHi\tHello", '{"messages": []}\n', '[\n{"feedback_version": 1}\n]'):
        start(feedback_file=write(tmp_path / "train.jsonl", content)).refused("holds something other than feedback")
    for path in (tmp_path, "feedback.jsonl.gz"):
        start(feedback_file=path).refused("must be a plain file")
    start(feedback_file="train.jsonl/feedback.jsonl").refused("train.jsonl is a file")
