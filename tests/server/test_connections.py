"""What a connection may cost before it has a request."""

import json
import re
import select
import time
from contextlib import ExitStack
from http.client import HTTPResponse

import pytest

from support.serving import ENDLESS, connect, connect_and_send, serving, status_of, wait_until
from surefoot.server.connections import MAX_HEAD_BYTES

HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n"
CHUNKED = (
    b'POST /tokenize HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\ne\r\n{"prompt":"a"}\r\n0\r\n'
)
MOST_CONNECTIONS = 64
CRAMPED = f"""
import resource
import surefoot.server.connections as connections
resource.setrlimit(resource.RLIMIT_NOFILE, ({2 * MOST_CONNECTIONS}, {2 * MOST_CONNECTIONS}))
connections.HEAD_SECONDS, connections.KEEP_ALIVE_SECONDS = 1, 1.5
"""


@pytest.fixture(scope="module")
def cramped(long_model):
    with serving(long_model, "--enforce-eager", "--max-num-seqs", 1, prelude=CRAMPED) as server:
        yield server


def filled(start, end, size):
    return start.ljust(size - len(end), b"a") + end


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (lambda: filled(HEALTH + b"X: ", b"\r\n\r\n", MAX_HEAD_BYTES), 200),
        (lambda: filled(HEALTH + b"X: ", b"\r\n\r\n", MAX_HEAD_BYTES + 1), 431),
        (lambda: filled(HEALTH + b"X: ", b"\r\n\r\n", 40 << 20), 431),
        (lambda: HEALTH + b"X: a\r\n" * 20_000, 431),
        (lambda: filled(b"GET /", b" HTTP/1.1\r\n\r\n", 40 << 20), 414),
        (lambda: CHUNKED + filled(b"X: ", b"\r\n\r\n", MAX_HEAD_BYTES), 200),
        (lambda: CHUNKED + filled(b"X: ", b"\r\n\r\n", MAX_HEAD_BYTES + 1), 431),
        (lambda: b"\x16\x03\x01 a handshake of TLS", 400),
    ],
)
def test_the_size_of_a_head(server, sent, status):
    with connect(server) as connection:
        connection.sendall(sent())
        assert status_of(connection) == status
    assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("start", "status"),
    [
        (b"POST %b?beta=true HTTP/1.1\r\nX: ", 431),
        (b"POST %b?a=", 414),
        (b"POST %b HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nX: ", 431),
    ],
    ids=["headers", "URL", "trailers"],
)
def test_a_long_head_is_refused_in_the_form_of_its_api(server, start, status):
    def refusal(path):
        with connect(server) as connection:
            connection.sendall(start % path + b"a" * MAX_HEAD_BYTES)
            (response := HTTPResponse(connection)).begin()
            assert response.status == status
            return json.load(response)

    message = (openais := refusal(b"/v1/completions"))["error"]["message"]
    assert openais == {"error": {"message": message, "type": "BadRequestError", "param": None, "code": status}}
    for path in (b"/v1/messages", b"/v1/messages/count_tokens"):
        assert refusal(path) == {"type": "error", "error": {"type": "invalid_request_error", "message": message}}


def test_long_trailers_after_the_reply_end_the_connection(cramped):
    with connect(cramped) as connection:
        connection.sendall(CHUNKED.replace(b"/tokenize", b"/unknown"))
        assert status_of(connection) == 404
        connection.sendall(b"X: " + b"a" * MAX_HEAD_BYTES)
        assert b"HTTP/1.1" not in connection.makefile("rb").read()
    assert "Traceback" not in cramped.log


def test_pipelined_requests_are_answered_but_not_hoarded(server):
    with connect(server) as connection:
        connection.sendall((HEALTH + b"\r\n") * 3 + HEALTH + b"Connection: close\r\n\r\n")
        assert connection.makefile("rb").read().count(b"HTTP/1.1 200") == 4
    with connect_and_send(server, ENDLESS | {"max_tokens": 1000}) as connection:
        connection.sendall((HEALTH + b"\r\n") * 2000)
        assert status_of(connection) == 200


def test_a_connection_with_no_request_is_closed_however_it_trickles(cramped):
    began = time.monotonic()
    with connect(cramped) as silent, connect(cramped) as half, connect(cramped) as reused:
        busy = connect_and_send(cramped, ENDLESS)
        half.sendall(HEALTH)
        reused.sendall(HEALTH + b"\r\n")
        assert status_of(reused) == 200
        reused.sendall(HEALTH + b"X: ")
        assert silent.recv(1) == half.recv(1) == b""
        assert time.monotonic() - began >= 1
        with pytest.raises(ConnectionError):
            wait_until(lambda: reused.send(b"a") == 0)
        assert time.monotonic() - began >= 1.5
    with busy:
        assert not select.select([busy], [], [], 0)[0]


def test_more_connections_than_files_are_one_line_and_keep_nobody_out(cramped):
    with ExitStack() as stack:
        for _ in range(6 * MOST_CONNECTIONS):
            stack.enter_context(connect(cramped))
        for _ in range(MOST_CONNECTIONS):  # Busy ones take the places of the idle.
            assert status_of(stack.enter_context(connect_and_send(cramped, ENDLESS | {"stream": True}))) == 200
        with connect(cramped) as one_more:
            head, _, body = one_more.recv(1000).partition(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 503")
        assert f"{MOST_CONNECTIONS} connections" in json.loads(body)["error"]["message"]
        assert (json.loads(body)["type"], json.loads(body)["error"]["code"]) == ("error", 503)  # For either API.

    def answers():
        with connect_and_send(cramped, {"prompt": "a"}) as connection:
            return status_of(connection) == 200

    wait_until(answers)
    assert cramped.log.count("Too many connections") == 1
    assert "Traceback" not in cramped.log


@pytest.mark.parametrize("offer", [b"Upgrade, HTTP2-Settings\r\nUpgrade: h2c", b"upgrade\r\nUpgrade: websocket"])
def test_an_offer_to_upgrade_is_ignored_however_the_body_comes(server, offer):
    def head(path, framing):
        return b"POST %b HTTP/1.1\r\nHost: localhost\r\nConnection: %b\r\n%b\r\n\r\n" % (path, offer, framing)

    def read(connection):
        response = HTTPResponse(connection)
        response.begin()
        return response.status, response.read()

    body = json.dumps({"prompt": "a", "max_tokens": 3, "stream": True}).encode().ljust(200_000)
    length = b"Content-Length: %d" % len(body)
    with connect(server) as connection:
        connection.sendall(head(b"/unknown", length))
        assert read(connection)[0] == 404  # Before its body.
        connection.sendall(body)
        for framing, content in (
            (length, body),
            (b"Transfer-Encoding: chunked", b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)),
        ):
            connection.sendall(head(b"/v1/completions", framing + b"\r\nExpect: 100-continue"))
            assert connection.recv(100).startswith(b"HTTP/1.1 100")
            connection.sendall(content)
            status, reply = read(connection)
            assert (status, reply[-14:]) == (200, b"data: [DONE]\n\n")
        endless = json.dumps(ENDLESS | {"n": 16}).encode()
        connection.sendall(
            head(b"/v1/completions", b"X-Request-Id: %b\r\nContent-Length: %d" % (offer[-3:], len(endless))) + endless
        )
        wait_until(lambda: server.metric("vllm:num_requests_running"))
    wait_until(lambda: re.search(rf"499 Client Closed Request, \d+ ms, id '{offer[-3:].decode()}'", server.log))
    assert "upgrade" not in server.log


def test_a_body_in_tiny_chunks(server):
    body = b'{"prompt": "a"}'.ljust(5000)
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in body)
    with connect(server) as connection:
        connection.sendall(CHUNKED.partition(b"e\r\n{")[0] + chunks + b"0\r\n\r\n")
        assert status_of(connection) == 200
