"""The status page, in a real browser against a real server. The tests share one page."""

import json
import os
import re
import shutil
import signal
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from support.families.vision import QWEN3_VL
from support.images import as_file, data_url, noise, tiny_vision
from support.serving import NO_START, PLANTED_FAULT, connect_and_send, serving
from support.tiny import write_tiny_llama

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(
    not CHROMIUM and "SUREFOOT_REQUIRE_BROWSER" not in os.environ,
    reason="There is no chromium on the PATH. On Debian, install chromium.",
)

KEY = "open-sesame"
MARKUP = '<img src=x onerror="alert(1)"><b>bold</b>'
WIDE, PHONE = {"width": 1280, "height": 640}, {"width": 340, "height": 700}
SMALL = ("--enforce-eager", "--max-num-seqs=1", "--max-num-batched-tokens=64")
CHUNK_SECONDS = 2.2
COSTLY_ROWS = "from surefoot.spec_decode.costs import RowCurve; RowCurve.profile = lambda *_: RowCurve((1,), (1.0,))"
SLOW_STEPS = f"""
import time
from surefoot.runner.model_runner import ModelRunner

def execute_model(*arguments, real=ModelRunner.execute_model):
    time.sleep({CHUNK_SECONDS})
    return real(*arguments)

ModelRunner.execute_model = execute_model
"""
RECORD_READINGS = """() => {
    window.readings = [];
    const text = id => document.getElementById(id).textContent;
    const read = () => readings.push(["prefilled", "prefill", "cache"].map(text));
    new MutationObserver(read).observe(document.body, {childList: true, subtree: true});
}"""
LINGERING = """
import surefoot.server.lifecycle as lifecycle, surefoot.frontend.replicas.pool as pool
lifecycle._SECONDS_TO_REPORT_DEATH, pool.MOST_FAILED_STARTS = 100, 1
"""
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
    browser_page.set_viewport_size(WIDE)
    browser_page.goto(server.url)
    expect_state(browser_page, "Needs a key")
    yield browser_page
    assert browser_page.page_errors() == []


def enter_key(page, key=KEY):
    page.get_by_placeholder("API key").fill(key)
    page.get_by_role("button", name="Unlock").click()


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def expect_state(page, text):
    expect(page.get_by_role("status")).to_have_text(text)


@contextmanager
def paused(server):
    """So that no reply can end meanwhile."""
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


@contextmanager
def requests_to(page, route):
    seen = []

    def note(request):
        if request.url.endswith(route):
            seen.append(request)

    page.on("request", note)
    yield seen
    page.remove_listener("request", note)


def test_it_asks_for_the_key_and_then_shows_the_report(page, server):
    expect(page.locator("#generated")).to_be_empty()
    expect(page.locator("#graphs")).to_be_hidden()
    key = page.get_by_placeholder("API key")
    expect(key).to_be_focused()
    with requests_to(page, "/v1/models") as tries:
        for _ in range(2):
            enter_key(page, "wrong")
            expect(page.get_by_text("refused that key")).to_be_visible()
            expect(key).to_be_focused()
        for _ in range(2):
            page.wait_for_event("request")
    assert len(tries) == 2
    page.keyboard.type(f"{KEY}\n")  # Over the wrong one, which is selected.
    expect_state(page, "Live")
    expect(page.get_by_label("Message")).to_be_focused()
    expect(page.locator("#model")).to_have_text(MARKUP)

    runners = server.http.get("/graphs").json()["runners"]
    target, drafter = page.locator("#runners > *").all()
    expect(target).to_contain_text(f"{runners['target']['graphs']} graphs")
    expect(drafter).to_contain_text("Nothing is captured")
    expect(drafter).to_contain_text(runners["drafter"]["reasons"][0])


def test_the_chat_and_stop_are_in_reach_at_any_size(page, server):
    box, send, stop = page.get_by_label("Message"), page.locator("#send"), page.get_by_role("button", name="Stop")
    for size in (WIDE, PHONE):  # Under the form for the key.
        page.set_viewport_size(size)
        expect(send).to_be_in_viewport(ratio=1)
    enter_key(page)
    expect(page.locator("#graphs")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    assert box.bounding_box()["y"] < page.locator("#generation").bounding_box()["y"] < PHONE["height"]
    with paused(server):
        say(page, "A line\n" * 60)
        for size in (PHONE, WIDE, {"width": 800, "height": 280}):
            page.set_viewport_size(size)
            for place in ("h1", "#acceptance"):
                page.locator(place).evaluate("element => element.scrollIntoView()")
                expect(stop).to_be_in_viewport(ratio=1)
        stop.click()
    expect(page.locator(".note")).to_have_text("Stopped")


def test_a_double_click_does_one_thing(page, server):
    box, send, stop = page.get_by_label("Message"), page.locator("#send"), page.get_by_role("button", name="Stop")
    with requests_to(page, "/chat/completions") as sent:
        box.fill("Hello")
        send.dblclick(delay=100)  # It fails for want of a key between the clicks.
        expect(page.locator(".note.bad")).to_contain_text("Enter it above")
        expect(box).to_have_value("Hello")
        enter_key(page)
        expect_state(page, "Live")
        with paused(server):
            send.dblclick()
            expect(stop).to_be_visible()
        expect(page.locator(".note")).to_contain_text("60 tokens")
        with paused(server):
            say(page, "Again")
            box.fill("A draft")
            stop.dblclick(delay=50)
            expect(page.locator(".note").last).to_have_text("Stopped")
    assert [len(request.post_data_json["messages"]) for request in sent] == [1, 1, 3]
    expect(box).to_have_value("Again\n\nA draft")
    expect(box).to_be_focused()


def test_a_chat_shows_text_as_text_and_moves_the_figures(page, server):
    enter_key(page)
    expect_state(page, "Live")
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
    drafted = server.metric("surefoot:drafter_draft_tokens_total", drafter="model")
    expect(page.locator("#drafters > *")).to_have_text(
        re.compile(rf"draft_modelIn use.* of {drafted:.0f} drafted tokens")
    )
    steps = server.metric("surefoot:steps_total", runner="target", path="full")
    expect(page.locator(".legend .full").first).to_have_text(f"{steps:,.0f} full steps")

    with page.expect_request("**/chat/completions") as sent:
        say(page, "z" * 600)
    assert sent.value.post_data_json["messages"][:2] == [*messages, {"role": "assistant", "content": expected}]
    expect(page.locator(".note.bad")).to_contain_text(re.compile("maximum context length.*New chat"))
    expect(page.get_by_label("Message")).to_have_value("z" * 600)

    with paused(server):
        with page.expect_request("**/chat/completions") as sent:
            say(page, "Again")
        assert len(sent.value.post_data_json["messages"]) == 3
        expect(page.locator(".user")).to_have_text([MARKUP, "Again"])
        page.get_by_role("button", name="New chat").click()
        expect(page.get_by_role("button", name="Stop")).to_be_hidden()
    expect(page.get_by_role("log")).to_be_empty()
    expect(page.get_by_label("Message")).to_be_empty()


def test_a_further_key_only_chats(page):
    enter_key(page, "second")
    expect_state(page, "Chat only")
    say(page, "Hello")
    expect(page.locator(".note")).to_contain_text("60 tokens")
    expect(page.locator("#generated")).to_be_empty()
    enter_key(page)
    expect_state(page, "Live")


def test_with_no_key_the_page_chats_and_a_page_of_another_origin_cannot(browser_page, agent):
    browser_page.goto(agent.url)
    say(browser_page, "Hello")
    expect(browser_page.locator(".note")).to_contain_text("tokens/s")
    browser_page.goto(agent.url.replace("127.0.0.1", "localhost") + "/version")
    prompts = agent.metric("vllm:prompt_tokens_total")
    post = """async url => (await fetch(url, {method: "POST", mode: "no-cors", body: '{"prompt": "a"}'})).type"""
    assert browser_page.evaluate(post, f"{agent.url}/v1/completions") == "opaque"
    assert agent.metric("vllm:prompt_tokens_total") == prompts


def test_it_works_under_a_prefix_with_or_without_a_last_slash(browser_page, long_model):
    with serving(long_model, *SMALL, "--root-path=/llm") as server:
        for path in ("/llm", "/llm/?a=b"):
            with browser_page.expect_request(f"{server.url}/llm/metrics"):
                browser_page.goto(server.url + path)
            expect_state(browser_page, "Live")


def test_the_policy_lets_no_string_become_markup(page, server):
    policy = server.http.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    assert page.evaluate("() => { try { document.body.innerHTML = '<b>' } catch (e) { return e.name } }") == "TypeError"


def test_a_drafter_that_is_not_in_use_has_its_reason(browser_page, long_model):
    with serving(long_model, *SMALL, "--spec-model", long_model, "--enforce-eager", core_prelude=COSTLY_ROWS) as server:
        browser_page.goto(server.url)
        model, lookup = (browser_page.locator("#drafters > *").nth(index) for index in (0, 1))
        expect(model).to_contain_text(f"Not in use{long_model}Reason: its passes take longer than the steps")
        expect(lookup).to_have_text("lookupIn useNothing drafted yet.")


def test_it_shows_each_replica_and_their_sum(browser_page, long_model):
    page = browser_page
    with serving(long_model, *SMALL, "-dp", 2) as server:
        server.ask(prompt=["a", "b"], max_tokens=7, ignore_eos=True)
        page.goto(server.url)
        expect(page.locator("#generated")).to_have_text("14 in all")
        expect(page.locator("#ready")).to_have_text("2 of 2 ready")
        os.kill(server.cores()[0], signal.SIGKILL)
        first, second = (page.locator("#cores > *").nth(index) for index in (0, 1))
        expect(first).to_contain_text("1 restart, 0 requests moved.Last failure: It was ended by signal 9")
        expect(second).to_contain_text(f"engine 1ReadyProcess {server.cores()[1]} on")
    assert page.page_errors() == []


def test_a_prompt_s_speed_is_right_when_a_chunk_outlasts_a_poll(browser_page, long_model):
    page = browser_page
    with serving(long_model, *SMALL, "--no-async-scheduling", core_prelude=SLOW_STEPS) as server:
        page.goto(server.url)
        expect(page.locator("#prefill")).to_have_text("0")
        page.evaluate(RECORD_READINGS)
        with connect_and_send(server, {"prompt": [5] * 1000}):
            expect(page.locator("#prefilled")).to_have_text(re.compile(r"^[1-8]\d\d to go"))  # After two chunks.
        readings = [reading for reading in page.evaluate("readings") if reading[0].endswith("to go")]
    speeds = [float(speed) for left, speed, _ in readings if left != "1,000 to go"]
    assert min(speeds) > 0 and max(speeds) < 1.2 * 64 / CHUNK_SECONDS
    assert {speed for left, speed, _ in readings if left == "1,000 to go"} <= {"\N{EN DASH}"}
    assert {cache for *_, cache in readings} == {"1,008"}


def test_an_engine_that_fails_and_servers_that_take_its_place(browser_page, long_model, agent_model, tmp_path):
    page, switch = browser_page, tmp_path / "failing"
    box, note, problem = page.get_by_label("Message"), page.locator(".note.bad"), page.locator("#problem")
    faults = PLANTED_FAULT.format(switch=str(switch)) + NO_START.format(switch=str(switch))
    with serving(agent_model, *SMALL, "--api-key=old", prelude=LINGERING, core_prelude=faults) as server:
        port = ("--port", server.http.base_url.port)
        page.goto(server.url)
        enter_key(page, "old")
        expect_state(page, "Live")
        switch.touch()
        box.fill("Hello")
        for failures in ("1 step failed", "2 steps failed"):
            box.press("Enter")
            expect(page.locator("#failures")).to_contain_text(failures)
            expect(note).to_contain_text(re.compile("A step of this request failed.*Send the message again"))
            expect(box).to_have_value("Hello")
        box.press("Enter")
        expect_state(page, "Starting")
        expect_state(page, "Failing")
        expect(note).to_contain_text("No engine core could be started")
    expect_state(page, "Unreachable")
    expect(problem).to_contain_text("No engine core could be started")
    box.press("Enter")
    expect(note).to_contain_text("Check that it is running")
    expect(box).to_have_value("Hello")

    with serving(long_model, *SMALL, *port, "--api-key=new"):
        expect_state(page, "Needs a key")
        expect(page.get_by_text("needs another API key")).to_be_visible()
        expect(box).to_be_focused()  # It has text, so its user may be typing.
        for old in ("#graphs", "#problem", "#refused", "#model", "#machine", "#generated", "#peak"):
            expect(page.locator(old)).to_be_hidden()
        assert (page.title(), page.locator("#curve").get_attribute("points")) == ("Surefoot", None)
    expect_state(page, "Unreachable")
    expect(problem).to_have_text("The server does not answer.")

    with serving(agent_model, *SMALL, *port, "--served-model-name=open"):
        expect_state(page, "Live")
        expect(page.locator("#unlock")).to_be_hidden()
        expect(page.locator("#model")).to_have_text("open")
        box.press("Enter")
        expect(page.locator(".note")).to_contain_text("tokens/s")
    assert page.page_errors() == []


def test_images_can_be_attached_if_the_model_takes_them(page):
    enter_key(page)
    expect_state(page, "Live")
    expect(page.get_by_role("button", name="Image", exact=True)).to_be_hidden()
    pictures = [noise(20, 20, seed) for seed in range(2)]
    files = [{"name": "a.png", "mimeType": "image/png", "buffer": as_file(each)} for each in pictures]
    with serving(tiny_vision(QWEN3_VL), *SMALL) as server, requests_to(page, "chat/completions") as sent:
        page.goto(server.url)
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Image", exact=True).click()
        chooser.value.set_files([*files, files[0] | {"buffer": b"broken"}])
        expect(attached := page.get_by_title("Remove this image")).to_have_count(3)
        say(page, "What?")
        expect(page.locator(".note")).to_contain_text("is not a JPEG")
        attached.nth(2).click()
        attached.nth(0).click()
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".note")).to_contain_text("tokens/s")
        expect(page.locator(".turn img")).to_have_count(1)
        expect(attached).to_have_count(0)
        image, text = sent[-1].post_data_json["messages"][0]["content"]
        assert (image["image_url"]["url"], text["text"]) == (data_url(pictures[1]), "What?")
