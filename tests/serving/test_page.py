"""The chat page in a real browser."""

import json
import re

from playwright.sync_api import expect

import knover
from tests.serving.servers import serving

HOSTILE = """<img src=x onerror="document.title='hacked'"> &amp;"""
COUNT_CHANGES = """() => {
    window.changes = 0;
    const observer = new MutationObserver((found) => (changes += found.length));
    observer.observe(document.body, { childList: true, subtree: true });
}"""
FLOOD = r"""() => {
    const event = new TextEncoder().encode('data: {"choices": [{"delta": {}}]}\n\n');
    window.fetch = async (_, { signal }) => new Response(new ReadableStream({
        pull: (stream) => (signal.aborted ? stream.error(signal.reason) : stream.enqueue(event)),
    }));
}"""


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_conversation(trained, page, tmp_path):
    options = {"nsp_init_params": trained["NSPModel"], "ranking_score": "nsp_score", "max_dec_len": 20}
    expected = knover.load(trained["Plato"], **options).candidates(HOSTILE)
    requested, errors = [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    with serving(tmp_path, init_params=trained["Plato"], **options, api_key="open", bot_name="<i>Bot</i>") as server:
        page.goto(server.url)
        page.get_by_label("API key").fill("open")
        page.get_by_role("button", name="Use key").click()
        expect(page.locator("h1")).to_have_text("<i>Bot</i>")
        say(page, HOSTILE)
        page.get_by_text("3 candidates").click()
        assert page.locator("article > .text").all_text_contents() == [HOSTILE, expected[0].text]
        assert page.locator("td.text").all_text_contents() == [candidate.text for candidate in expected]
        expect(page.locator("td").nth(1)).to_have_text(f"{expected[0].nsp_score:.3f}")

        page.get_by_role("button", name="Retry").click()
        expect(page.get_by_role("button", name="Undo")).to_be_enabled()
        assert page.locator("td.text").all_text_contents() != [candidate.text for candidate in expected]
        say(page, "a " * 500)
        expect(page.get_by_role("alert")).to_contain_text("max_src_len")
        expect(page.get_by_label("Message")).to_have_value(("a " * 500).strip())
        expect(page.locator("article")).to_have_count(2)
        page.get_by_role("button", name="Undo").click()
        expect(page.locator("article")).to_have_count(0)
    assert (page.title(), page.locator("img, i").count(), errors) == ("<i>Bot</i>", 0, [])
    assert all(url.startswith(server.url) for url in requested)


def test_a_reply_streams_until_it_is_stopped(endless, page, tmp_path):
    with serving(tmp_path, **endless) as server:
        page.goto(server.url)
        say(page, "Hi!")
        expect(page.locator(".assistant .text")).to_have_text(re.compile(".{2000}"))
        page.get_by_role("button", name="Stop").click()
        expect(page.get_by_label("Message")).to_have_value("Hi!")
        server.wait_for(active=0)


def test_a_burst_of_pieces_is_laid_out_by_the_frame_and_not_by_the_piece(trained, page, tmp_path):
    pieces = [f"{number} " for number in range(2000)]
    events = [json.dumps({"choices": [{"delta": {"content": piece}}]}) for piece in pieces] + ["[DONE]"]
    body = "".join(f"data: {event}\n\n" for event in events)
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=body, content_type="text/event-stream"))
    tools = page.context.new_cdp_session(page)
    tools.send("Performance.enable")
    with serving(tmp_path, init_params=trained["UnifiedTransformer"]) as server:
        page.goto(server.url)
        page.evaluate(COUNT_CHANGES)
        say(page, "Hi!")
        expect(page.get_by_role("button", name="Undo")).to_be_enabled()
    assert page.locator(".assistant .text").text_content() == "".join(pieces)
    page.wait_for_function("(chat => chat.scrollTop > 0)(document.getElementById('chat'))")
    counts = {metric["name"]: metric["value"] for metric in tools.send("Performance.getMetrics")["metrics"]}
    assert counts["LayoutCount"] < 100
    assert 0 < page.evaluate("changes") < 100


def test_a_stream_that_is_never_empty_can_be_stopped(trained, page, tmp_path):
    with serving(tmp_path, init_params=trained["UnifiedTransformer"]) as server:
        page.goto(server.url)
        page.evaluate(FLOOD)
        say(page, "Hi!")
        page.get_by_role("button", name="Stop").click()
        expect(page.get_by_label("Message")).to_have_value("Hi!")
