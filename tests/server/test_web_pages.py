"""A server with no key keeps web pages out, and lets everything else in."""

import asyncio

import httpx
import pytest
from fastapi import Response

from support.serving import serving
from surefoot.server.auth import RefuseWebPages
from surefoot.server.options import ServerOptions


def status(server, headers):
    return server.http.post("/tokenize", content='{"prompt": "a"}', headers={"Content-Type": "text/plain", **headers})


def status_off_loopback(headers):
    guard = RefuseWebPages(Response(), ServerOptions(), on_loopback=False)
    client = httpx.AsyncClient(transport=httpx.ASGITransport(guard))
    return asyncio.run(client.post("http://localhost/", headers=headers)).status_code


@pytest.mark.parametrize(
    ("host", "origin", "site", "on_loopback", "elsewhere"),
    [
        ("localhost:8000", None, None, 200, 200),
        ("[::1]:8000", "http://[::1]:8000", None, 200, 200),
        ("localhost:9999", "http://localhost:9999", None, 200, 200),  # The status page, through a tunnel.
        ("10.0.0.7:8000", "http://10.0.0.7:8000", None, 200, 200),
        ("gpu-box:8000", "http://gpu-box:8000", None, 200, 200),
        ("host.docker.internal:8000", None, None, 200, 200),
        ("llm.default.svc.cluster.local.", None, None, 200, 200),
        ("127.0.0.1:8000", "https://llm.example", "same-origin", 200, 200),  # A proxy that rewrites Host.
        ("llm.example", "https://llm.example", "same-origin", 403, 200),  # One that does not.
        ("other.example", None, None, 403, 200),
        ("localhost.other.example", None, None, 403, 200),
        ("127.0.0.1.other.example.:8000", None, None, 403, 200),
        ("other.example:8000", "http://other.example:8000", None, 403, 403),  # DNS rebinding.
        ("localhost:8000", "https://other.example", "cross-site", 403, 403),
        ("10.0.0.7:8000", "http://other.example", None, 403, 403),
        ("localhost:8000", "http://localhost:3000", "same-site", 403, 403),
        ("localhost:8000", "null", None, 403, 403),
        ("", "null", None, 403, 403),
        ("[other.example", None, None, 403, 200),
    ],
)
def test_hosts_and_origins(server, host, origin, site, on_loopback, elsewhere):
    given = {"Host": host, "Origin": origin, "Sec-Fetch-Site": site}
    headers = {name: value for name, value in given.items() if value is not None}
    assert (status(server, headers).status_code, status_off_loopback(headers)) == (on_loopback, elsewhere)


def test_the_flags_allow_what_they_list(long_model):
    flags = ["--allowed-hosts", '["LLM.example"]', "--allowed-origins", '["https://chat.example"]']
    with serving(long_model, "--enforce-eager", *flags) as server:
        assert status(server, {"Host": "llm.example:81", "Origin": "http://llm.example:81"}).status_code == 200
        allowed = {"Origin": "https://chat.example"}
        preflight = server.http.options("/tokenize", headers=allowed | {"Access-Control-Request-Method": "POST"})
        for reply in (preflight, status(server, allowed)):
            assert (reply.status_code, reply.headers["Access-Control-Allow-Origin"]) == (200, allowed["Origin"])
        assert "--allowed-hosts" in status(server, {"Host": "other.example"}).json()["error"]["message"]
        assert "--allowed-origins" in status(server, {"Origin": "http://chat.example"}).json()["error"]["message"]
