"""The page in real Chromium. Set RWKV_JAX_SCREENSHOTS to a folder to keep a picture from each test."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

MARKUP = '<img src="x" onerror="window.ran = 1"><b>é</b>'


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        names = ("chromium", "chromium-browser", "google-chrome", playwright.chromium.executable_path)
        if not (path := next(filter(None, map(shutil.which, names)), None)):
            if os.environ.get("RWKV_JAX_REQUIRE_BROWSER"):
                pytest.fail("The page must be tested, but there is no Chromium.")
            pytest.skip("needs Chromium on the PATH, or from `playwright install chromium`")
        expect.set_options(timeout=30_000)
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser, request):
    with browser.new_context() as context:
        page, errors, addresses = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: addresses.append(request.url))
        yield page
        if folder := os.environ.get("RWKV_JAX_SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{request.node.name}.png"), full_page=True)
        assert errors == []
        assert all(address.startswith("http://127.0.0.1:") for address in addresses)


def shown(text):
    """A text box makes every line end the same."""
    return text.replace("\r", "\n")


def test_completing_saving_and_forking(page, server, lm):
    page.goto(server.url)
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Most tokens").fill("12")
    prompt = page.get_by_label("Text to continue")
    prompt.fill("Once")
    prompt.press("Control+Enter")
    expect(page.get_by_role("status")).to_contain_text("a second")
    expect(prompt).to_have_value("Once" + shown(lm.generate("Once", temperature=0, max_tokens=12).text))
    page.get_by_role("button", name="Undo").click()

    page.get_by_label("Name of the new state").fill(MARKUP)
    page.keyboard.press("Enter")
    page.get_by_role("button", name=f"Fork {MARKUP}").press("Enter")
    expect(page.get_by_role("radio", name=f"{MARKUP} 2")).to_be_checked()
    page.get_by_role("button", name=f"Delete {MARKUP}", exact=True).press("Enter")
    expect(page.get_by_role("radio")).to_have_count(2)
    prompt.fill(" more")
    prompt.press("Control+Enter")
    expect(prompt).to_have_value(" more" + shown(lm.generate("Once more", temperature=0, max_tokens=12).text))
    expect(page.locator("img, b")).to_have_count(0)


def test_chatting_and_stopping_from_the_keyboard(page, server, lm, until):
    def rewrite(**changes):
        page.unroute_all()
        page.route("**/completions", lambda r: r.continue_(post_data=r.request.post_data_json | changes))

    page.goto(server.url)
    page.get_by_label("Seed").fill("1")
    page.get_by_label("Most tokens").fill("12")
    page.get_by_role("tab", name="Complete").focus()
    for key in ("ArrowRight", "Tab", "Tab"):
        page.keyboard.press(key)
    page.keyboard.type("Hello\n")
    expect(page.get_by_role("status")).to_contain_text("a second")
    wanted = lm.chat(
        [{"role": "user", "content": "Hello"}], seed=1, max_tokens=12, temperature=0.9, top_p=0.9
    )
    assert page.locator("#log p").all_text_contents() == ["Hello", wanted.text]

    # The model writes markup, and then goes on until it is stopped.
    rewrite(grammar='start: "<b>x</b>" /y+/', max_tokens=30000, end_ids=[])
    page.keyboard.type(f"{MARKUP}\n")
    expect(page.locator("#log p").nth(3)).to_contain_text("<b>x</b>yyy")
    page.keyboard.press("Escape")
    expect(page.get_by_role("status")).to_have_text("Stopped")
    until(lambda: server.dispatcher.slots_used == 0)
    expect(page.locator("img, b")).to_have_count(0)

    rewrite(top_p=2)
    page.keyboard.type("Again\n")
    expect(page.get_by_role("alert")).to_contain_text("top_p")
    expect(page.get_by_role("textbox", name="Message")).to_have_value("Again")


def test_surprise_on_a_narrow_screen_behind_a_key(page, launch, lm):
    page.set_viewport_size({"width": 340, "height": 700})
    with launch(api_key="sesame") as server:
        page.goto(f"{server.url}/#surprise")
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("sesame\n")
        expect(page.get_by_role("heading", level=1)).to_contain_text("random.pth")
        page.get_by_label("Text to colour").fill(MARKUP)
        page.keyboard.press("Control+Enter")
        expect(page.locator("#coloured")).to_have_text(MARKUP)
        page.locator("#coloured").press("ArrowRight")
        bits = -lm.score(MARKUP).token_logprobs[0][0] / 0.693147
        expect(page.locator("#token")).to_have_text(f'"<": {bits:.1f} bits')
        colours = "spans => new Set(spans.map(span => getComputedStyle(span).backgroundColor)).size"
        assert page.locator("#coloured span").evaluate_all(colours) > 5
        for name in ("API", "Chat", "Complete", "Surprise"):
            page.get_by_role("tab", name=name).click()
            assert page.evaluate("document.documentElement.scrollWidth") <= 340
        expect(page.locator("#routes")).to_contain_text("POST /v1/score")
        expect(page.locator("img, b")).to_have_count(0)
