"""What the chat page shows: Markdown, sources and candidates, on a phone and in both colour schemes."""

import re

import pytest
from playwright.sync_api import expect

from tests.serving.pages import CHAT, box, button, chunk, say, script, send, visit
from tests.serving.servers import serving_in_process

pytestmark = pytest.mark.slow

RENDER = """async (texts) => {
    const { renderMarkdown } = await import("./page/static/markdown.js");
    return texts.map((text) => {
        const whole = renderMarkdown(document.createElement("div"), text);
        const grown = document.createElement("div");
        for (let end = 0; end < Math.min(text.length, 200); end += 1) renderMarkdown(grown, text.slice(0, end));
        if (renderMarkdown(grown, text).innerHTML !== whole.innerHTML) return "It depends on the pieces.";
        whole.querySelectorAll("button").forEach((copy) => copy.remove());
        return whole.innerHTML;
    });
}"""
# The lowest ratio of any visible text to its background, by WCAG's formula.
LOWEST_CONTRAST = r"""() => {
    const luminance = (colour) => {
        const [r, g, b] = colour.match(/[\d.]+/g).map((value) => value / 255)
            .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4));
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const background = (node) => {
        const colour = getComputedStyle(node).backgroundColor;
        return colour === "rgba(0, 0, 0, 0)" ? background(node.parentElement) : colour;
    };
    const hasText = (node) => [...node.childNodes].some((child) => child.nodeType === 3 && child.data.trim());
    const shown = [...document.body.querySelectorAll("*")].filter((node) => hasText(node) && node.checkVisibility());
    return Math.min(...shown.map((node) => {
        const ratio = luminance(getComputedStyle(node).color) / luminance(background(node));
        return Math.max(ratio, 1 / ratio);
    }));
}"""
HOSTILE = '<img src=x onerror="document.title=1">'
CODE = '<div class="code"><div class="bar"><span>{}</span></div><pre><code>{}</code></pre></div>'
LINK = '<span><a href="https://a.example/x_(y)">{}</a> <bdi class="host">(a.example)</bdi></span>'
MARKDOWN = {
    "a **b** *c* _d_ ~~e~~ `*f*`": "<p>a <strong>b</strong> <em>c</em> <em>d</em> <del>e</del> <code>*f*</code></p>",
    "***a*** **b *c* d**": "<p><strong><em>a</em></strong> <strong>b <em>c</em> d</strong></p>",
    "2*3*4, 2 * 3 * 4, a_b_c, __init__, #1, **open": "<p>2*3*4, 2 * 3 * 4, a_b_c, __init__, #1, **open</p>",
    r"\*a\* C:\new": r"<p>*a* C:\new</p>",
    "42.": "<p>42.</p>",
    "one\ntwo\r\n\r\nthree": "<p>one\ntwo</p><p>three</p>",
    "# Title\n---\n> said\n> > twice": "<h3>Title</h3><hr><blockquote><p>said</p><blockquote><p>twice</p>"
    "</blockquote></blockquote>",
    "So:\n- a\n  - b\n\n- c\nEnd": "<p>So:</p><ul><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ul>"
    "<p>End</p>",
    "1990. a\n2005. b": '<ol><li value="1990"><p>a</p></li><li value="2005"><p>b</p></li></ol>',
    "```py\nif a < b:\n\n    **c**\n```\nd": CODE.format("py", "if a &lt; b:\n\n    **c**") + "<p>d</p>",
    "````\n```\nopen": CODE.format("", "```\nopen"),
    "1. a\n   ```\n   b\n   ```": f'<ol><li value="1"><p>a</p>{CODE.format("", "b")}</li></ol>',
    "| a | b |\n|---|:-:|\n| `c` | d\\|e | f |": '<div class="wide"><table><thead><tr><th>a</th><th>b</th></tr></thead>'
    "<tbody><tr><td><code>c</code></td><td>d|e</td><td>f</td></tr></tbody></table></div>",
    "See https://a.example/b_c_.": '<p>See <a href="https://a.example/b_c_">https://a.example/b_c_</a>.</p>',
    "[bank.example](https://a.example/x_(y))": f"<p>{LINK.format('bank.example')}</p>",
    "![cat](https://a.example/x_(y))": f"<p>{LINK.format('cat')}</p>",
    "[a](javascript:alert(1)) [b](data:text/html,c) [d](/health) [e](//a.example)": "<p>[a](javascript:alert(1)) "
    "[b](data:text/html,c) [d](/health) [e](//a.example)</p>",
    "<script>a</script> &lt; <b>": "<p>&lt;script&gt;a&lt;/script&gt; &amp;lt; &lt;b&gt;</p>",
    "```<b>\n</pre>": CODE.format("&lt;b&gt;", "&lt;/pre&gt;"),
}


@pytest.fixture(scope="module")
def server(trained, tmp_path_factory):
    models = {"init_params": trained["UnifiedTransformer"], "nsp_init_params": trained["NSPModel"]}
    file = tmp_path_factory.mktemp("looks") / "feedback.jsonl"
    with serving_in_process(**models, ranking_score="nsp_score - 0.01*length", feedback_file=file) as running:
        yield running


def test_markdown(server, page):
    visit(page, server)
    found = page.evaluate(RENDER, list(MARKDOWN))
    plain = [re.sub(r' (dir|tabindex|target|rel)="[^"]*"', "", html) for html in found]
    assert dict(zip(MARKDOWN, plain, strict=True)) == MARKDOWN

    endless_marks = [f"{mark * 5000}z" for mark in ("> ", "- ", "*a ", "[a](", "`", "**_", "|", "~")]
    assert all("z" in html for html in page.evaluate(RENDER, endless_marks))
    with pytest.raises(Exception, match="TrustedHTML"):  # the browser would refuse a slip in the scripts
        page.evaluate("document.body.innerHTML = '<b>'")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_everything_can_be_read_on_a_phone(server, page, scheme):
    page.set_viewport_size({"width": 320, "height": 640})
    page.emulate_media(color_scheme=scheme)
    text = f"{HOSTILE} ![x](https://a.example/x.png)\n```\n{'long ' * 40}\n```"
    scores = {"decode_score": -1.25, "response_token_ids": [5] * 10}
    candidates = [
        {"response": text, "nsp_score": 0.5, **scores},
        {"response": "word " * 30, "nsp_score": 0.9, "demoted": "repeats itself", **scores},
    ]
    sources = [{"text": HOSTILE, "title": f"Title {HOSTILE}", "file": "a" * 80, "id": "faq-7", "score": 0.25}]
    sources[0]["url"] = "javascript:alert(1)"
    script(page, chunk(reasoning_content=HOSTILE, sources=sources), chunk(content=text, candidates=candidates))
    visit(page, server)
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    say(page, "x" * 200)
    for summary in ("Reasoning", "1 source", "2 candidates"):
        page.get_by_text(summary, exact=True).click()
    assert page.locator(".reasoning .plain, .sources .plain").all_inner_texts() == [HOSTILE, HOSTILE]
    expect(page.locator(".sources li")).to_contain_text("faq-7 · score 0.250")
    expect(page.locator("caption")).to_contain_text("highest score = nsp_score − 0.01 × length. Demoted candidates")
    assert page.locator("td.deciding").all_inner_texts() == ["0.400", "0.800"]
    assert (
        page.locator("img, .sources a").count() == 0
        and requested
        and all(url.startswith(server.url) for url in requested)
    )

    page.route(CHAT, lambda route: route.fulfill(status=502))
    say(page, "Again")
    expect(page.locator(".assistant .error")).to_be_visible()
    assert page.evaluate(LOWEST_CONTRAST) >= 4.5
    assert page.locator("#scroller").evaluate("(view) => view.scrollWidth") <= 320
    assert all(cell.bounding_box()["width"] > 240 for cell in page.locator("td .plain").all())
    button(page, "Conversations").click()
    assert page.evaluate(LOWEST_CONTRAST) >= 4.5
    page.get_by_role("navigation").get_by_role("link").click()
    expect(page.locator(".assistant .error")).to_be_visible()


def test_a_touch_screen(server, browser):
    with browser.new_context(viewport={"width": 375, "height": 600}, is_mobile=True, has_touch=True) as phone:
        page = phone.new_page()
        text = "word " * 400
        candidate = {"response": text, "decode_score": 0, "nsp_score": 0, "response_token_ids": []}
        script(page, chunk(content=text, candidates=[candidate, candidate]))
        visit(page, server)
        send(page, "One line")
        expect(box(page)).to_have_value("One line\n")
        button(page, "Send").tap()
        expect(button(page, "Retry")).to_be_attached()
        expect(page.locator(".user .plain")).to_be_in_viewport()  # a reply that came whole is read from its start
        button(page, "Retry").tap()
        expect(page.locator("#scroller")).to_be_focused()  # and not the box, which would raise the keyboard
