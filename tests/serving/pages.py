"""Using the chat page as a person does: by what its controls are called."""

import json

from playwright.sync_api import expect

CHAT = "**/v1/chat/completions"


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def box(page):
    return page.get_by_label("Message", exact=True)


def visit(page, server):
    page.goto(server.url)
    expect(page.locator("h1")).not_to_have_text("knover")  # the server has said its name


def send(page, text):
    box(page).fill(text)
    box(page).press("Enter")


def say(page, text):
    """Send a message, and wait until its reply has ended."""
    count = page.locator(".assistant").count()
    send(page, text)
    expect(page.locator(".assistant[aria-busy=false]")).to_have_count(count + 1)


def retry(page):
    button(page, "Retry").click()  # it is gone until the reply has ended
    expect(button(page, "Retry")).to_be_visible()


def turns(page):
    return page.locator(".user > .plain, .assistant > .markdown").all_text_contents()


def chunk(finish_reason=None, candidates=None, sources=None, **delta):
    choice = {"delta": delta, "finish_reason": finish_reason, "candidates": candidates}
    return f"data: {json.dumps({'choices': [choice], 'sources': sources})}\n\n"


def script(page, *chunks, is_whole=True):
    """Answer in the model's place, with what a tiny model cannot be made to write."""
    body = "".join(chunks) + (chunk("stop") + "data: [DONE]\n\n" if is_whole else "")
    page.route(CHAT, lambda route: route.fulfill(body=body, content_type="text/event-stream"))


def downloaded(page, control):
    with page.expect_download() as download:
        control.click()
    return download.value.path()


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
