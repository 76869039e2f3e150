"""The chat page in a real browser: talking, keeping conversations, and what goes wrong."""

import re

import pytest
from playwright.sync_api import expect

import knover
from tests.serving.pages import (
    CHAT,
    box,
    button,
    chunk,
    downloaded,
    lines_of,
    retry,
    say,
    script,
    send,
    turns,
    visit,
)
from tests.serving.servers import serving_in_process
from tests.support import until

pytestmark = pytest.mark.slow

HOSTILE = """<img src=x onerror="document.title='hacked'"> &amp; **bold**"""
RANKED = {"ranking_score": "nsp_score", "max_dec_len": 20, "generate_seed": 11}
FLOOD = r"""() => {
    const event = new TextEncoder().encode('data: {"choices": [{"delta": {}}]}\n\n');
    const pull = (stream, signal) => {
        window.pieces = (window.pieces ?? 0) + 1;
        signal.aborted ? stream.error(signal.reason) : stream.enqueue(event);
    };
    const realFetch = window.fetch;
    const headers = { "Content-Type": "text/event-stream" };
    window.fetch = async (path, { signal }) => path.startsWith("page/")
        ? realFetch(path)
        : new Response(new ReadableStream({ pull: (stream) => pull(stream, signal) }), { headers });
}"""
DISTANCE_TO_THE_END = "(view) => view.scrollHeight - view.clientHeight - view.scrollTop"


@pytest.fixture(scope="module")
def server(trained):
    options = {"init_params": trained["Plato"], "nsp_init_params": trained["NSPModel"], **RANKED}
    with serving_in_process(**options, bot_name="<i>Bot</i>", max_request_turns=6) as running:
        yield running


@pytest.fixture(scope="module")
def slow_server(endless):
    with serving_in_process(**endless) as running:
        yield running


def test_a_conversation_under_a_path_prefix(trained, server, page):
    expected = knover.load(trained["Plato"], nsp_init_params=trained["NSPModel"], **RANKED).candidates(HOSTILE)
    requested = []

    def as_a_proxy(route):
        requested.append(route.request.url)
        route.continue_(url=route.request.url.replace("/team/bot/", "/"))

    page.route("**/*", as_a_proxy)
    page.goto(f"{server.url}/team/bot/")
    say(page, HOSTILE)
    assert turns(page) == [HOSTILE, expected[0].text]
    page.get_by_text("3 candidates").click()
    assert page.locator("td .plain").all_text_contents() == [candidate.text for candidate in expected]
    assert page.locator("td.deciding").all_text_contents() == [f"{item.nsp_score:.3f}" for item in expected]
    expect(page.locator("caption")).to_contain_text("Chosen by the highest nsp_score")
    assert [row.get_by_text("Chosen").count() for row in page.locator("tbody tr").all()] == [1, 0, 0]
    assert (page.title(), page.locator("img, i").count()) == ("<i>Bot</i>", 0)
    assert all(url.startswith(f"{server.url}/team/bot/") for url in requested)
    assert page.get_by_role("button", name=re.compile("Good|better|Compare")).count() == 0  # no feedback_file

    retry(page)  # though the conf fixes the seed
    assert page.locator("td .plain").all_text_contents() != [candidate.text for candidate in expected]
    button(page, "Previous reply").click()
    assert turns(page) == [HOSTILE, expected[0].text]
    visit(page, server)  # another prefix is another server
    expect(page.get_by_role("link")).to_have_count(0)


def test_conversations_are_kept_listed_downloaded_and_deleted(server, page):
    script(page, chunk(content="Hello."))
    visit(page, server)
    say(page, "First")
    box(page).fill("a draft")
    page.reload()
    expect(box(page)).to_have_value("a draft")
    assert turns(page) == ["First", "Hello."]
    button(page, "New chat").click()
    expect(box(page)).to_have_value("")
    say(page, "Second")
    page.go_back()
    expect(page.locator(".user")).to_contain_text("First")
    page.goto(f"{server.url}/health")
    page.go_back()
    expect(page.get_by_role("link")).to_have_text(["Second", "First"])
    assert turns(page) == ["First", "Hello."]

    first = {"messages": [{"role": "user", "content": "First"}, {"role": "assistant", "content": "Hello."}]}
    assert lines_of(downloaded(page, button(page, "Download: First"))) == [first]
    assert lines_of(downloaded(page, button(page, "Download all")))[1:] == [first]
    button(page, "Delete: First").click()
    assert turns(page) == []
    page.keyboard.press("Enter")  # Restore has the focus
    assert turns(page) == ["First", "Hello."]

    other_tab = page.context.new_page()
    visit(other_tab, server)
    button(other_tab, "Delete: Second").click()
    expect(page.get_by_role("link")).to_have_text(["First"])
    button(page, "Delete all").click()
    assert page.evaluate("localStorage.length") == 0


def test_a_full_storage_is_reported_and_loses_nothing(server, page):
    script(page, chunk(content="Hello."))
    visit(page, server)
    page.evaluate("""() => {
        for (let size = 1 << 22, key = 0; size >= 1; key += 1) {
            try { localStorage.setItem(key, "x".repeat(size)); } catch { size /= 2; }
        }
    }""")
    say(page, "Hi")
    expect(page.locator("#banner")).to_contain_text("could not be saved")
    assert len(lines_of(downloaded(page, button(page, "Download")))[0]["messages"]) == 2


def test_settings_and_limits_shape_the_request(server, page):
    visit(page, server)
    button(page, "Settings").click()
    expect(page.get_by_label("Max tokens")).to_have_attribute("placeholder", "default 20")
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Candidates").fill("2")
    for name, value in {"Temperature": 0.5, "Top p": 0.8, "Top k": 4, "Max tokens": 3, "Repetition": 1.2}.items():
        page.get_by_label(name).fill(str(value))
    button(page, "Save").click()
    page.reload()
    for text in ("one", "two", "three"):
        say(page, text)
    with page.expect_request(CHAT) as sent:
        say(page, "four")
    body = sent.value.post_data_json
    assert [message["content"] for message in body.pop("messages")] == ["Be brief.", *turns(page)[2:7]]
    settings = {"temperature": 0.5, "top_p": 0.8, "top_k": 4, "max_tokens": 3, "repetition_penalty": 1.2}
    assert body == {**settings, "num_samples": 2, "stream": True, "candidates": True}
    expect(page.get_by_text("The oldest messages were not sent")).to_have_count(1)
    expect(page.locator(".assistant .error")).to_have_count(0)


def test_stop_keeps_the_message_the_partial_reply_and_the_draft(slow_server, page):
    visit(page, slow_server)
    box(page).fill("Hi!")
    button(page, "Send").dblclick()  # which used to stop the reply
    expect(page.locator(".markdown")).to_have_text(re.compile(".{300}"))
    box(page).fill("a draft")
    button(page, "Stop").click()
    slow_server.wait_for(active=0)
    expect(page.locator(".assistant .note")).to_have_text("Stopped.")
    expect(box(page)).to_be_focused()
    message, partial = turns(page)
    assert (message, box(page).input_value()) == ("Hi!", "a draft") and len(partial) >= 300
    assert lines_of(downloaded(page, button(page, "Download all")))[0]["messages"][1]["weight"] == 0

    button(page, "Undo").click()
    assert (turns(page), box(page).input_value()) == ([], "Hi!\n\na draft")


def test_one_can_scroll_up_during_a_reply_and_reload_in_it(slow_server, page):
    page.set_viewport_size({"width": 320, "height": 300})
    visit(page, slow_server)
    send(page, "Hi!")
    view = page.locator("#scroller")
    until(lambda: view.evaluate("(view) => view.scrollTop") > 200)
    view.hover()
    page.mouse.wheel(0, -100)
    until(lambda: view.evaluate(DISTANCE_TO_THE_END) > 300)
    button(page, "Scroll to the end").click()
    until(lambda: view.evaluate(DISTANCE_TO_THE_END) < 2)
    page.keyboard.press("Home")
    until(lambda: view.evaluate("(view) => view.scrollTop") == 0 and view.evaluate(DISTANCE_TO_THE_END) > 600)
    seen = turns(page)[1]
    page.reload()
    expect(page.locator(".assistant .note")).to_have_text("Stopped.")
    assert len(turns(page)[1]) >= len(seen)
    slow_server.wait_for(active=0)


def test_failures_are_explained_and_lose_nothing(server, page):
    proxy_page = {"body": "<html><h1>nginx</h1></html>", "content_type": "text/html"}
    half = {"body": chunk(content="Half a"), "content_type": "text/event-stream"}
    visit(page, server)
    held = []
    page.route(CHAT, lambda route: held.append(route))
    with page.expect_request(CHAT):
        send(page, "Hi!")
    box(page).fill("a draft")
    until(lambda: page.evaluate("true") and held)
    held[0].abort("connectionrefused")
    expect(page.locator(".assistant .error")).to_contain_text("The server cannot be reached")
    for answer, words in [
        ({"status": 502, **proxy_page}, "The server is not answering (status 502)"),
        ({"status": 403, **proxy_page}, "refused before it reached the chat server"),
        (proxy_page, "did not come from the chat server"),
        (half, "The connection was lost"),
    ]:
        page.route(CHAT, lambda route, _, answer=answer: route.fulfill(**answer))
        retry(page)
        expect(page.locator(".assistant .error")).to_contain_text(words)
        expect(page.get_by_role("status")).to_contain_text(words)
    assert (turns(page), box(page).input_value()) == (["Hi!", "Half a"], "a draft")

    page.unroute(CHAT)
    say(page, "a " * 500)
    expect(page.locator(".assistant .error").last).to_contain_text("max_src_len")
    say(page, "Shorter")  # the refused message does not spoil the conversation
    expect(page.locator(".assistant .error")).to_have_count(2)


def test_a_server_that_is_away_when_the_page_opens(server, page):
    page.route("**/page/settings", lambda route: route.abort("connectionrefused"), times=1)
    page.goto(server.url)
    expect(page.locator("#banner")).to_contain_text("The server cannot be reached. Check that it is running")
    button(page, "Try again").click()
    expect(page.locator("h1")).to_have_text("<i>Bot</i>")


def test_keys(trained, page):
    key = "clé 钥 voilà"
    with serving_in_process(init_params=trained["UnifiedTransformer"], api_key=key, max_dec_len=3) as locked:
        page.goto(locked.url)
        field = page.get_by_label("API key")
        expect(field).to_be_focused()
        field.fill("wrong")
        field.press("Enter")
        expect(page.get_by_role("alert")).to_have_text(re.compile("That key is not right"))
        expect(field).to_have_attribute("aria-invalid", "true")
        field.fill(key)
        button(page, "Use key").click()
        expect(field).to_be_hidden()
        expect(box(page)).to_be_focused()
        page.reload()
        say(page, "Hi!")
        expect(page.locator(".assistant .error")).to_have_count(0)
    assert "voil" not in page.evaluate("JSON.stringify(localStorage)")


def test_the_focus_is_never_lost(server, page):
    def press(name):
        button(page, name).last.focus()
        page.keyboard.press("Enter")

    script(page, chunk(content="Hello."))
    visit(page, server)
    say(page, "Zero")
    box(page).fill("Hi!")
    for name in ("Send", "Retry"):
        press(name)
        expect(button(page, "Undo")).to_be_visible()
        expect(box(page)).to_be_focused()
    press("Next reply")
    expect(button(page, "Next reply")).to_be_focused()
    press("Settings")
    page.keyboard.press("Escape")
    expect(button(page, "Settings")).to_be_focused()
    for name in ("Undo", "New chat"):
        press(name)
        expect(box(page)).to_be_focused()
    press("Delete: Zero")
    expect(button(page, "Restore")).to_be_focused()
    press("Dismiss")
    expect(box(page)).to_be_focused()


def test_a_burst_of_pieces_is_laid_out_by_the_frame_and_not_by_the_piece(server, page):
    pieces = [f"w{number} " for number in range(2000)]
    script(page, *(chunk(content=piece) for piece in pieces))
    visit(page, server)
    tools = page.context.new_cdp_session(page)
    tools.send("Performance.enable")
    say(page, "Hi!")
    assert turns(page)[1] == "".join(pieces)
    assert page.locator("#scroller").evaluate(DISTANCE_TO_THE_END) < 2
    counts = {metric["name"]: metric["value"] for metric in tools.send("Performance.getMetrics")["metrics"]}
    assert counts["LayoutCount"] < 100


def test_a_stream_that_is_never_empty_can_be_stopped(server, page):
    visit(page, server)
    page.evaluate(FLOOD)
    send(page, "Hi!")
    until(lambda: page.evaluate("window.pieces > 1000"))
    page.keyboard.press("Escape")
    expect(page.locator(".assistant .note")).to_have_text("Stopped.")
