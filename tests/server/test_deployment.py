"""The flags of a server behind a proxy, its log, and the small routes."""

import asyncio
import json
import re
from urllib.parse import quote

import pytest

from support.serving import ENDLESS, connect_and_send, events, serving, wait_until
from surefoot.cli.app import build_parser
from surefoot.server.answer import MAX_REQUEST_ID_LENGTH
from surefoot.server.auth import RL_PATHS
from surefoot.server.logs import MAX_LOGGED_CHARACTERS
from surefoot.server.options import ServerOptions
from surefoot.server.streaming import _keeping_alive

KEY, PAGE = "first-secret", "https://chat.example"
SECOND = {"Authorization": "Bearer second-secret"}
NO_KEY = {"Authorization": ""}
CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 3, "ignore_eos": True, "seed": 1}
TEXT = {"prompt": "a", "max_tokens": 3, "ignore_eos": True, "seed": 1}
FLAGS = f"""--api-key {KEY} second-secret --served-model-name org/tiny --max-num-seqs 1 --root-path llm/
--allowed-origins ["{PAGE}"] --allowed-methods ["post"] --allowed-headers ["Authorization"] --allow-credentials
--enable-request-id-headers --enable-log-requests --enable-log-outputs --max-log-len 40 --log-level DEBUG
--disable-access-log-for-endpoints /version,/ping --sse-keep-alive-interval 1 --enable-tokenizer-info-endpoint
--enable-force-include-usage --return-tokens-as-token-ids --exclude-tools-when-tool-choice-none --response-role bot
"""


@pytest.fixture(scope="module")
def proxied(long_model):
    with serving(long_model, *FLAGS.split()) as server:
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        yield server


def logged(server, pattern):
    return wait_until(lambda: re.search(pattern, server.log))


def checked(line):
    problems = []
    args = build_parser().parse_args(["serve", "model", "--dry-run", *line.split()])
    return ServerOptions.from_flags(vars(args), problems.append), problems


def test_all_bad_flags_are_reported_and_no_file_is_opened():
    line = """--root-path https://a/b --uds-mode 9 --allowed-methods ["GET,POST"] --allowed-headers a --ssl-ciphers none
    --log-level loud --ssl-keyfile missing --ssl-cert-reqs 2"""
    assert {problem.split()[0] for problem in checked(line)[1]} == set(line.split()[::2])
    assert [problem.split()[0] for problem in checked("--uds= --ssl-certfile=")[1]] == ["--uds", "--ssl-certfile"]
    assert checked("--ssl-certfile missing --ssl-keyfile missing --uds /missing/s --uvicorn-log-level trace")[1] == []


def test_a_flag_that_does_nothing_alone_is_named():
    options, _ = checked("--allow-credentials --ssl-certfile a --ssl-ca-certs b --enable-ssl-refresh")
    assert [(note.name, note.text) for note in options.without_effect()] == [
        ("allow_credentials", "It needs --allowed-origins."),
        ("ssl_ca_certs", "It needs --ssl-cert-reqs."),
    ]
    assert list(checked("")[0].without_effect()) == []


@pytest.mark.parametrize("root", ["", "/llm"])
def test_a_proxy_may_remove_the_root_path_or_keep_it(proxied, root):
    def statuses(headers):
        paths = ["", "/", "/health", "/ping", "/v1/models", "/load", "/metrics", "/tokenizer_info"]
        return [proxied.http.get(root + path, headers=headers).status_code for path in paths]

    assert statuses({}) == [200] * 8
    assert statuses(NO_KEY) == [200] * 4 + [401] * 4
    assert statuses(SECOND) == [200] * 5 + [403, 403, 200]
    assert proxied.http.post(f"{root}/invocations", json=TEXT, headers=NO_KEY).status_code == 401
    assert proxied.http.get(f"{root}/openapi.json").json()["servers"] == [{"url": "/llm"}]


@pytest.mark.parametrize("path", ["/llm/llm/metrics", "/llmmetrics", "/llm//metrics", "/metrics%0A", "/llm/graphs%0A"])
def test_no_other_spelling_reaches_the_first_keys_routes(proxied, path):
    assert proxied.http.get(path, headers=SECOND).status_code in (403, 404)


def test_cors(proxied):
    def preflight(method, header):
        asked = {"Origin": PAGE, "Access-Control-Request-Method": method, "Access-Control-Request-Headers": header}
        return proxied.http.options("/llm/v1/completions", headers=asked | NO_KEY).status_code

    assert [preflight("POST", "authorization"), preflight("GET", "authorization"), preflight("POST", "x")] == [
        200,
        400,
        400,
    ]
    refused = proxied.http.post("/v1/completions", headers={"Origin": PAGE} | NO_KEY)
    assert refused.status_code == 401
    assert refused.headers["Access-Control-Allow-Origin"] == PAGE
    assert refused.headers["Access-Control-Allow-Credentials"] == "true"
    assert "X-Request-Id" in refused.headers["Access-Control-Expose-Headers"]


@pytest.mark.parametrize(
    ("header", "field", "in_body", "in_header"),
    [
        ("from gateway", "mine", "from gateway", "from gateway"),
        (None, "mine", "mine", "mine"),
        ("é".encode(), None, "é", "%C3%A9"),
        (None, " a\r\nSet-Cookie: b\u2028 ", " a\r\nSet-Cookie: b\u2028 ", "a%0D%0ASet-Cookie: b%E2%80%A8"),
        ("i" * MAX_REQUEST_ID_LENGTH, None, *["i" * MAX_REQUEST_ID_LENGTH] * 2),
    ],
)
def test_a_request_id_comes_back(proxied, header, field, in_body, in_header):
    headers = {"X-Request-Id": header} if header else {}
    whole = proxied.http.post("/v1/completions", json=TEXT | {"request_id": field}, headers=headers)
    streamed = proxied.http.post(
        "/v1/chat/completions", json=CHAT | {"request_id": field, "stream": True}, headers=headers
    )
    assert whole.json()["id"] == f"cmpl-{in_body}"
    assert {chunk["id"] for chunk in events(streamed.iter_lines())} == {f"chatcmpl-{in_body}"}
    assert whole.headers["X-Request-Id"] == streamed.headers["X-Request-Id"] == in_header
    logged(proxied, re.escape(f"ms, id {in_body!r}\n"))


def test_request_ids_that_are_drawn_repeated_or_too_long(proxied, server):
    reply = proxied.post(**TEXT)
    assert reply.json()["id"] == f"cmpl-{reply.headers['X-Request-Id']}"
    assert len(proxied.http.get("/unknown", headers=NO_KEY).headers["X-Request-Id"]) == 32
    with connect_and_send(server, ENDLESS | {"request_id": "same"}):
        reply = server.post(**TEXT, request_id="same")
        assert reply.json()["id"] == "cmpl-same"
        assert "X-Request-Id" not in reply.headers
    long = "i" * (MAX_REQUEST_ID_LENGTH + 1)
    for reply in (
        proxied.post(**TEXT, request_id=long),
        proxied.http.post("/invocations", json=TEXT, headers={"X-Request-Id": long}),
    ):
        assert reply.status_code == 400
        assert "limit of 256 characters" in reply.text


@pytest.mark.parametrize(("header", "used"), [("7", 7), ("-1", 0), ("high", 3)])
def test_the_priority_header_overrules_the_field(proxied, header, used):
    proxied.http.post(
        "/v1/completions", json=TEXT | {"priority": 3, "request_id": header}, headers={"X-Vllm-Priority": header}
    )
    assert logged(proxied, rf"Received request 'cmpl-{header}'.* priority=(-?\d+)")[1] == str(used)


@pytest.mark.parametrize("stream", [False, True])
def test_requests_and_outputs_are_logged_as_text_and_cut(proxied, stream):
    body = TEXT | {"prompt": f"a\n\x1b{KEY}" + "b" * 100, "max_tokens": 60, "n": 2, "top_k": 5}
    texts = [choice["text"] for choice in proxied.ask(**body)["choices"]]
    proxied.post(**body, stream=stream, request_id=f"s{stream}")
    name = repr(f"cmpl-s{stream}")
    logged(proxied, rf"INFO Received request {name}: model='org/tiny', .*max_tokens=60, .*n=2, top_k=5")
    prompt = logged(proxied, rf"DEBUG Request {name}: prompt (.*), token ids (.*)")
    assert re.search(r"a\\n\\x1b\*\*\*b{1,40}\.\.\.'$", prompt[1])
    assert len(json.loads(prompt[2])) == 40
    for index, text in enumerate(texts):
        cut = text[:40] + "..." * (len(text) > 40)
        logged(
            proxied, re.escape(f"INFO Generated response {name}, choice {index}: output {cut!r}, finish_reason length")
        )


def test_the_logged_seed_gives_the_reply_again(proxied):
    body = TEXT | {"max_tokens": 30, "temperature": 1}
    first = proxied.ask(**body | {"seed": None, "request_id": "drawn"})
    seed = int(logged(proxied, r"'cmpl-drawn'.* drawn_seed=(\d+)")[1])
    assert first["choices"][0].pop("seed") == seed
    assert proxied.ask(**body | {"seed": seed})["choices"] == first["choices"]


def test_the_access_log(proxied):
    proxied.http.get("/llm/version")
    proxied.http.get("/graphs", headers={"Referer": proxied.url})
    proxied.http.get("/graphs", headers={"Referer": proxied.url} | NO_KEY)
    proxied.http.get(f"/{KEY}/%0A%22%1B?api_key=query", headers={"X-Request-Id": KEY, "X-Forwarded-For": 'a" b'})
    proxied.http.get("/" + "p" * (MAX_LOGGED_CHARACTERS - 6) + KEY + "p" * 1000)
    logged(proxied, r'DEBUG 127\.0\.0\.1:\d+ - "GET /graphs HTTP/1.1" 200 OK, \d+ ms')
    logged(proxied, r'INFO 127\.0\.0\.1:\d+ - "GET /graphs HTTP/1.1" 401 Unauthorized')
    logged(proxied, re.escape('a%22%20b:0 - "GET /***/%0A%22%1B HTTP/1.1" 404 Not Found, ') + r"\d+ ms, id '\*\*\*'")
    assert len(logged(proxied, r'"GET (/ppp\S+)\.\.\. ')[1]) == MAX_LOGGED_CHARACTERS
    assert not re.search("/version|first-|secret|query", proxied.log.partition("Serving")[2])


def test_by_default_a_request_is_one_line_without_its_text(server):
    assert server.post(prompt=[["private"]]).status_code == 400
    assert server.http.get("/asked?prompt=private").status_code == 404
    server.ask(**TEXT | {"prompt": "private", "request_id": "default"})
    logged(server, r'INFO 127\.0\.0\.1:\d+ - "POST /v1/completions HTTP/1.1" 200 OK, \d+ ms, id \'default\'')
    assert not re.search("private|Received request|Generated response|Traceback", server.log)


def test_a_quiet_server(long_model):
    flags = ["--enforce-eager", "--disable-uvicorn-access-log", "--disable-log-stats", "--disable-fastapi-docs"]
    prelude = "import surefoot.server.logs as logs; logs.STATUS_SECONDS, logs._SECONDS_TO_GATHER = 0.001, 0"
    with serving(long_model, *flags, prelude=prelude) as server:
        server.ask(**TEXT | {"max_tokens": 30})
        assert server.http.get("/openapi.json").status_code == 404
        assert "Serving" in server.log.splitlines()[-1]
    assert not checked("--uvicorn-log-level warning")[0].logs_access


def test_a_stream_that_waits_gets_comments_and_counts_as_load(proxied):
    busy = connect_and_send(proxied, ENDLESS | {"n": 8, "stream": True})
    assert busy.recv(1)
    with busy, proxied.http.stream("POST", "/v1/completions", json=TEXT | {"stream": True, "priority": 1}) as waiting:
        lines = waiting.iter_lines()
        assert next(lines) == ": keep-alive"
        assert proxied.http.get("/load").json() == {"server_load": 2}
        busy.close()
        chunks = events(line for line in lines if not line.startswith(":"))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks[:-1]) == proxied.ask(**TEXT)["choices"][0]["text"]
    wait_until(lambda: proxied.http.get("/load").json() == {"server_load": 0})


def test_no_comment_comes_inside_an_event_or_after_the_end():
    sent = []

    async def send(message):
        sent.append(message["body"])

    async def stream():
        with _keeping_alive(send, 0.001) as write:
            for body, more in ((b"data: {", True), (b"}\n\n", True), (b"data: [DONE]\n\n", False)):
                await write({"body": body, "more_body": more})
                for _ in range(3):
                    await asyncio.sleep(0.005)

    asyncio.run(stream())
    assert re.fullmatch(rb"data: {}\n\n(: keep-alive\n\n)+data: \[DONE]\n\n", b"".join(sent))


@pytest.mark.parametrize("body", [TEXT, CHAT])
def test_forced_usage(proxied, body):
    *chunks, last = proxied.stream(**body, stream_options={"include_usage": False})
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 3)
    assert [chunk["usage"]["prompt_tokens"] for chunk in chunks] == [last["usage"]["prompt_tokens"]] * len(chunks)


def test_tokens_are_spelled_as_ids_unless_the_request_says_no(proxied, server):
    body = TEXT | {"logprobs": 0, "return_token_ids": True}
    (choice,) = proxied.ask(**body, return_tokens_as_token_ids=None)["choices"]
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]
    assert proxied.ask(**body, return_tokens_as_token_ids=False)["choices"] == server.ask(**body)["choices"]


def test_tools_that_may_not_be_called_are_left_out(proxied, server):
    def prompt(to, **more):
        return to.ask(**CHAT, return_token_ids=True, **more)["prompt_token_ids"]

    tools = [{"type": "function", "function": {"name": "f"}}]
    assert prompt(proxied, tools=tools, tool_choice="none") == prompt(server)
    assert prompt(proxied, tools=tools) == prompt(server, tools=tools, tool_choice="none") != prompt(server)


@pytest.mark.parametrize(("more", "role"), [({}, "bot"), ({"add_generation_prompt": False}, "user")])
def test_the_role_of_a_reply(proxied, more, role):
    assert proxied.ask(**CHAT | more)["choices"][0]["message"]["role"] == role
    assert proxied.stream(**CHAT | more)[0]["choices"][0]["delta"]["role"] == role


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", TEXT),
        ("/v1/completions", TEXT | {"echo": True}),  # Written in pieces.
        ("/v1/chat/completions", CHAT),
        ("/v1/responses", {"input": "a", "max_output_tokens": 3}),
        ("/v1/messages", {"messages": CHAT["messages"], "max_tokens": 3}),
    ],
)
def test_every_api_has_the_id_and_the_logs_and_escapes_what_may_end_a_line(proxied, route, body):
    name = f"\u2028\u2029\x85{route}{len(body)}"
    reply = proxied.http.post(f"/llm{route}", json=body | {"stream": True}, headers={"X-Request-Id": name.encode()})
    assert reply.content.isascii()
    assert json.dumps(name)[1:] in reply.text
    for line in ("Received request", "Generated response"):
        logged(proxied, rf"{line} '[\w-]+{re.escape(repr(name)[1:])}")


def test_sagemakers_routes(server):
    assert server.http.get("/ping").status_code == server.http.post("/ping").status_code == 200
    for body in (CHAT, TEXT):
        assert server.http.post("/invocations", json=body).json()["choices"] == server.ask(**body)["choices"]
    assert server.http.post("/invocations", json={"inputs": "a"}).status_code == 400


def test_one_models_entry(proxied):
    (entry,) = proxied.http.get("/v1/models").json()["data"]
    for name in ("org/tiny", quote("org/tiny", safe="")):
        assert proxied.http.get(f"/v1/models/{name}").json() == entry
    for name in ("org", "org/tiny/", "", "%FF"):
        reply = proxied.http.get(f"/v1/models/{name}")
        assert (reply.status_code, reply.json()["error"]["type"]) == (404, "NotFoundError")


def test_tokenizer_info(proxied, server, long_model):
    stored = json.loads((long_model / "tokenizer_config.json").read_text())
    info = proxied.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == (stored["eos_token"], stored["chat_template"])
    assert info["tokenizer_class"]
    assert "--enable-tokenizer-info-endpoint" in server.http.get("/tokenizer_info").json()["error"]["message"]


def test_the_trainers_routes_are_off_by_default(server):
    for response in map(server.http.post, RL_PATHS):
        assert (response.status_code, "VLLM_SERVER_DEV_MODE" in response.text) == (404, True)
    assert "weight_versions" not in server.ask(**TEXT)["choices"][0]
