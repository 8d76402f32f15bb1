"""The page in real Chromium. Set RWKV_JAX_SCREENSHOTS to a folder to keep a picture from each test."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

MARKUP = '<img src="x" onerror="window.ran = 1"><b>é</b>'
FLAGS = """--disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        names = ("chromium", "chromium-browser", "google-chrome", playwright.chromium.executable_path)
        if not (path := next(filter(None, map(shutil.which, names)), None)):
            if os.environ.get("RWKV_JAX_REQUIRE_BROWSER"):
                pytest.fail("The page must be tested, but there is no Chromium.")
            pytest.skip("needs Chromium on the PATH, or from `playwright install chromium`")
        expect.set_options(timeout=30_000)
        yield playwright.chromium.launch(executable_path=path, args=FLAGS.split())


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


def rewrite(page, **changes):
    page.unroute_all()
    page.route("**/completions", lambda r: r.continue_(post_data=r.request.post_data_json | changes))


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def send(page, text):
    page.get_by_role("textbox", name="Message").fill(text)
    with page.expect_request("**/completions"):
        button(page, "Send").click()
    expect(page.get_by_role("log")).to_have_attribute("aria-busy", "false")


def save(page, name):
    page.get_by_label("Name of the new state").fill(name)
    button(page, "Save").click()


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
    page.get_by_role("button", name="Go on from it").click()
    page.get_by_role("button", name=f"Fork {MARKUP}").press("Enter")
    page.get_by_role("radio", name=f"{MARKUP} 2").check()
    page.get_by_role("button", name=f"Delete {MARKUP}", exact=True).press("Enter")
    expect(page.get_by_role("radio")).to_have_count(2)
    prompt.fill(" more")
    prompt.press("Control+Enter")
    expect(prompt).to_have_value(" more" + shown(lm.generate("Once more", temperature=0, max_tokens=12).text))
    expect(page.locator("img, b")).to_have_count(0)


def test_chatting_and_stopping_from_the_keyboard(page, server, lm, until):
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
    rewrite(page, grammar='start: "<b>x</b>" /y+/', max_tokens=30000, end_ids=[])
    page.keyboard.type(f"{MARKUP}\n")
    expect(page.locator("#log p").nth(3)).to_contain_text("<b>x</b>yyy")
    page.keyboard.press("Escape")
    expect(page.get_by_role("status")).to_have_text("Stopped")
    until(lambda: server.dispatcher.slots_used == 0)
    expect(page.locator("img, b")).to_have_count(0)

    rewrite(page, top_p=2)
    page.keyboard.type("Again\n")
    expect(page.get_by_role("alert")).to_contain_text("top_p")
    expect(page.get_by_role("textbox", name="Message")).to_have_value("Again")


def test_surprise_on_a_narrow_screen_behind_a_key(page, launch, lm):
    page.set_viewport_size({"width": 340, "height": 700})
    with launch(api_key="sesame") as server:
        page.goto(f"{server.url}/docs")
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("ключ\n")
        expect(page.get_by_role("alert")).to_have_text("That key is wrong.")
        page.keyboard.type("sesame\n")
        page.get_by_role("tab", name="Surprise").click()
        expect(page.get_by_role("heading", level=1)).to_contain_text("random.pth")
        page.get_by_label("Text to colour").fill(MARKUP)
        page.keyboard.press("Control+Enter")
        expect(page.locator("#coloured")).to_have_text(MARKUP)
        page.locator("#coloured").press("ArrowRight")
        bits = -lm.score(MARKUP).token_logprobs[0][0] / 0.693147
        expect(page.locator("#token")).to_have_text(f'"<": {bits:.1f} bits')
        expect(page.locator("#token")).to_be_in_viewport(ratio=1)
        expect(page.get_by_role("status")).to_be_in_viewport(ratio=1)
        for name in ("a", "a"):
            save(page, name)
            expect(page.locator("#saver")).to_have_attribute("aria-disabled", "false")
        expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
        sizes = page.locator("button:visible").evaluate_all("all => all.map(b => b.offsetHeight)")
        assert min(sizes) >= 44
        colours = "spans => new Set(spans.map(span => getComputedStyle(span).backgroundColor)).size"
        assert page.locator("#coloured span").evaluate_all(colours) > 5
        for name in ("API", "Chat", "Complete", "Surprise"):
            page.get_by_role("tab", name=name).click()
            assert page.evaluate("document.documentElement.scrollWidth") <= 340
        expect(page.locator("#routes")).to_contain_text("POST /v1/score")
        expect(page.locator("img, b")).to_have_count(0)


def test_a_restart_and_a_reload_lose_nothing_and_the_list_stays_true(page, launch, tmp_path):
    prompt, alert = page.get_by_label("Text to continue"), page.get_by_role("alert")
    with launch(dumps=tmp_path, is_warmed=False) as server:
        for name in ("kept", "gone"):
            server.http.post("/v1/states", json={"id": name, "text": name})
        page.goto(f"{server.url}/#chat")
        page.get_by_label("Most tokens").fill("5")
        send(page, "Hello")
        page.get_by_role("tab", name="Complete").click()
        prompt.fill("Mine")
        page.get_by_role("radio", name="gone").check()
        page.reload()
        expect(prompt).to_have_value("Mine")
        expect(page.get_by_label("Most tokens")).to_have_value("5")
        expect(page.locator("#log .user")).to_have_text("Hello")
        expect(page.get_by_role("radio", name="gone")).to_be_checked()
    button(page, "Continue").click()
    expect(alert).to_contain_text("connection to the server was lost")
    with launch(dumps=tmp_path, is_warmed=False, port=server.http.base_url.port) as server:
        server.http.delete("/v1/states/gone")
        expect(alert).to_contain_text("“gone” is gone")
        expect(page.get_by_role("radio")).to_have_count(2)
        page.get_by_role("radio", name="kept").check()
        button(page, "Continue").click()
        expect(page.get_by_role("status")).to_contain_text("a second")


def test_typed_text_outlasts_a_slow_save_and_an_undo(page, server):
    page.goto(server.url)
    prompt, held = page.get_by_label("Text to continue"), []
    prompt.fill("One")
    page.route("**/states", lambda r: held.append(r) if r.request.method == "POST" else r.continue_())
    save(page, "s")
    expect(page.get_by_role("status")).to_contain_text("Saving")
    prompt.fill("One two")
    held.pop().continue_()
    button(page, "Go on from it").click()
    expect(prompt).to_have_value(" two")
    expect(page.locator("#to-save")).to_contain_text("“s”")
    button(page, "Bring it back").click()
    expect(page.locator("#origin-name")).to_have_text("nothing")
    rewrite(page, grammar='start: " three"')
    button(page, "Continue").click()
    expect(page.get_by_role("status")).to_contain_text("a second")
    prompt.fill("Nought One two three four")
    button(page, "Undo").click()
    expect(prompt).to_have_value("Nought One two four")


def test_one_state_goes_at_a_time_whatever_its_name_and_can_come_back(page, server):
    for name in ("..", ".", "c"):
        server.http.post("/v1/states", json={"id": name, "text": name})
    page.goto(server.url)
    button(page, "Delete ..").dblclick(delay=100)
    expect(page.get_by_role("status")).to_have_text("Deleted “..”.")
    assert list(server.service.states.listing()) == [".", "c"]
    button(page, "Undo delete").click()
    button(page, "Fork ..").click()
    expect(page.get_by_role("radio")).to_have_count(5)
    button(page, "Delete .").click()
    expect(page.get_by_role("radio")).to_have_count(4)
    assert {k: v.tail for k, v in server.service.states.listing().items()} == {
        "c": b"c",
        "..": b"..",
        ".. 2": b"..",
    }


def test_a_saved_chat_goes_on_as_the_unbroken_one_does(page, server):
    page.goto(f"{server.url}/#chat")
    page.get_by_label("Seed").fill("1")
    page.get_by_label("Most tokens").fill("12")
    send(page, "Hello")
    page.get_by_role("textbox", name="Message").fill("Unsent")
    save(page, "s")
    expect(page.get_by_role("radio")).to_have_count(2)
    expect(page.get_by_role("textbox", name="Message")).to_have_value("Unsent")
    send(page, "More")
    unbroken = page.locator("#log p").all_text_contents()
    button(page, "New chat").click()
    page.get_by_role("radio").last.check()
    send(page, "More")
    assert page.locator("#log p").all_text_contents() == unbroken[2:]
    button(page, "New chat").click()
    expect(page.locator("#origin-name")).to_have_text("nothing")


def test_thoughts_are_folded_and_every_end_and_bad_setting_is_explained(page, server):
    page.goto(f"{server.url}/#chat")
    rewrite(page, logit_bias={"0": 100})
    send(page, "Hello")
    expect(page.get_by_role("log")).to_contain_text("The model ended without a word.")
    rewrite(page, template="g1", thinking_budget=4, logit_bias={"97": 100}, grammar='start: "Yes."')
    send(page, "Well?")
    expect(page.locator("#log p").last).to_have_text("Yes.")
    expect(page.get_by_text("aaaa")).to_be_hidden()
    page.locator("#log summary").click()
    expect(page.get_by_text("aaaa")).to_be_visible()
    page.get_by_role("textbox", name="Message").fill("Kept")
    for label, bad, good in (("Most tokens", "", "5"), ("Seed", "1e", "1")):
        page.get_by_label(label).fill(bad)
        button(page, "Send").click()
        expect(page.get_by_role("alert")).to_contain_text(f"{label}: ")
        expect(page.get_by_role("textbox", name="Message")).to_have_value("Kept")
        page.get_by_label(label).fill(good)
