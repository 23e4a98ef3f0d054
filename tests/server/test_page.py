"""The status page, in a real browser against a real server. The tests share one page, and the last stops the server."""

import json
import os
import re
import shutil
import signal

import pytest
from playwright.sync_api import expect, sync_playwright

from support.serving import serving
from support.tiny import write_tiny_llama

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(
    not CHROMIUM and "SUREFOOT_REQUIRE_BROWSER" not in os.environ,
    reason="There is no chromium on the PATH. On Debian, install chromium.",
)

KEY = "open-sesame"
MARKUP = '<img src=x onerror="alert(1)"><b>bold</b>'
OFFLINE_FLAGS = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The model drafts for itself, and many of its tokens are markup."""
    model = write_tiny_llama(tmp_path_factory.mktemp("page"), eos_token_id=None)
    (model / "generation_config.json").write_text('{"temperature": 0, "max_new_tokens": 60}')
    (model / "tokenizer_config.json").write_text(
        '{"chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}"}'
    )
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    tokenizer["model"]["merges"] = []
    tokenizer["model"]["vocab"] = {  # The merged tokens are those past the special ones and the bytes.
        token if token_id < 260 else f"<b>{token_id}</b>": token_id
        for token, token_id in tokenizer["model"]["vocab"].items()
    }
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    flags = [
        "--api-key",
        KEY,
        "second",
        f"--served-model-name={MARKUP}",
        "--max-num-seqs=2",
        "--max-num-batched-tokens=64",
    ]
    drafter = {
        "model": str(model),
        "num_speculative_tokens": 2,
        "enforce_eager": True,
        "enable_adaptive_verification": False,
    }
    with serving(model, *flags, "--speculative-config", json.dumps(drafter)) as server:
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        yield server


@pytest.fixture(scope="module")
def browser_page():
    assert CHROMIUM, "SUREFOOT_REQUIRE_BROWSER is set, and there is no chromium on the PATH."
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE_FLAGS)
        yield browser.new_page()
        browser.close()


@pytest.fixture
def page(browser_page, server):
    """Freshly loaded, and still locked."""
    browser_page.goto(server.url)
    expect(browser_page.get_by_role("status")).to_have_text("Needs a key")
    yield browser_page
    assert browser_page.page_errors() == []


def enter_key(page, key=KEY):
    page.get_by_placeholder("API key").fill(key)
    page.get_by_role("button", name="Unlock").click()


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_it_asks_for_the_key_and_then_shows_the_report(page, server):
    expect(page.locator("#generated")).to_be_empty()
    expect(page.locator("#graphs")).to_be_hidden()
    enter_key(page, "wrong")
    expect(page.get_by_text("refused that key")).to_be_visible()
    enter_key(page)
    expect(page.get_by_role("status")).to_have_text("Live")
    expect(page.locator("#model")).to_have_text(MARKUP)

    runners = server.http.get("/graphs").json()["runners"]
    target, drafter = page.locator("#runners > *").all()
    expect(target).to_contain_text(f"{runners['target']['graphs']} graphs")
    expect(drafter).to_contain_text("Nothing is captured")
    expect(drafter).to_contain_text(runners["drafter"]["reasons"][0])

    page.set_viewport_size({"width": 340, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_a_chat_shows_text_as_text_and_moves_the_figures(page, server):
    enter_key(page)
    expect(page.get_by_role("status")).to_have_text("Live")
    messages = [{"role": "user", "content": MARKUP}]
    expected = server.ask(messages=messages)["choices"][0]["message"]["content"]
    assert "<b>" in expected
    say(page, MARKUP)
    expect(page.locator(".note")).to_have_text(re.compile(r"60 tokens \(the limit\), [\d,]+ tokens/s"))
    assert page.locator(".user").text_content() == MARKUP
    assert page.locator(".reply").text_content() == expected
    assert page.locator("b, img").count() == 0

    expect(page.locator("#generated")).to_have_text(f"{server.metric('vllm:generation_tokens_total'):,.0f} in all")
    expect(page.locator("#peak")).to_have_text(re.compile(r"Peak [1-9]"))
    drafts = server.metric("vllm:spec_decode_num_drafts_total")
    second = server.metric("vllm:spec_decode_num_accepted_tokens_per_pos_total", position="1") / drafts
    expect(page.locator(".position > :last-child")).to_have_text(["100%", f"{second:.0%}"])
    steps = server.metric("surefoot:steps_total", runner="target", path="full")
    expect(page.locator(".legend .full").first).to_have_text(f"{steps:,.0f} full steps")

    with page.expect_request("**/chat/completions") as sent:
        say(page, "z" * 600)
    assert sent.value.post_data_json["messages"][:2] == [*messages, {"role": "assistant", "content": expected}]
    expect(page.locator(".note.bad")).to_contain_text("maximum context length")

    server.process.send_signal(signal.SIGSTOP)  # So that the reply cannot end before the click.
    try:
        with page.expect_request("**/chat/completions") as sent:
            say(page, "Again")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".note").last).to_have_text("Stopped")
    finally:
        server.process.send_signal(signal.SIGCONT)
    assert len(sent.value.post_data_json["messages"]) == 3
    page.get_by_role("button", name="New chat").click()
    expect(page.get_by_role("log")).to_be_empty()


def test_a_further_key_only_chats(page):
    enter_key(page, "second")
    expect(page.get_by_role("status")).to_have_text("Chat only")
    say(page, "Hello")
    expect(page.locator(".note")).to_contain_text("60 tokens")
    expect(page.locator("#generated")).to_be_empty()


def test_with_no_key_the_page_chats_and_a_page_of_another_origin_cannot(browser_page, agent):
    browser_page.goto(agent.url)
    say(browser_page, "Hello")
    expect(browser_page.locator(".note")).to_contain_text("tokens/s")
    browser_page.goto(agent.url.replace("127.0.0.1", "localhost") + "/version")
    prompts = agent.metric("vllm:prompt_tokens_total")
    post = """async url => (await fetch(url, {method: "POST", mode: "no-cors", body: '{"prompt": "a"}'})).type"""
    assert browser_page.evaluate(post, f"{agent.url}/v1/completions") == "opaque"
    assert agent.metric("vllm:prompt_tokens_total") == prompts


def test_the_policy_lets_no_string_become_markup(page, server):
    policy = server.http.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    assert page.evaluate("() => { try { document.body.innerHTML = '<b>' } catch (e) { return e.name } }") == "TypeError"


def test_a_server_that_is_gone_is_not_shown_as_live(page, server):
    server.process.kill()
    expect(page.get_by_role("status")).to_have_text("Unreachable")
