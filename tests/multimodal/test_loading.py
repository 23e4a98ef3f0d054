"""A URL is read only from the hosts and the folder that were allowed. Every host here is this test's own server."""

import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import pytest

from surefoot import ConfigError, RequestError
from surefoot.config.options import EngineOptions
from surefoot.multimodal import loading
from surefoot.multimodal.inputs import ImagePart


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        kind, _, rest = self.path[1:].partition("/")
        self.send_response({"to": 302, "loop": 307, "gone": 404}.get(kind, 200))
        if kind in ("to", "loop"):
            self.send_header("Location", unquote(rest, "latin-1") or self.path)
        for _ in range(40 if kind == "slow-headers" else 0):
            self.flush_headers()
            time.sleep(0.1)
            self.send_header("More", "to come")
        if kind == "stated":
            self.send_header("Content-Length", rest)
        self.end_headers()
        for _ in range(40 if kind == "slow" else 1):
            time.sleep(0.02 * (kind == "slow"))
            self.wfile.write(b"picture")

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.handle_error = [], lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def site(host, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    host.asked.clear()
    return f"http://127.0.0.1:{host.server_port}"


def load(*urls, domains=("127.0.0.1",), folder=None, cancelled=None):
    parts = [ImagePart(url, "the part") for url in urls]
    return [
        each.source for each in loading.MediaLoader(domains, folder and str(folder)).load(parts, "messages", cancelled)
    ]


def test_an_allowed_host_and_its_redirects(site, host):
    urls = f"{site}/a b/é.png?x=%20#top", f"{site}/to/{quote('/ö', safe='')}"
    assert load(*urls, b"sent") == [b"picture", b"picture", b"sent"]
    assert host.asked == ["/a%20b/%C3%A9.png?x=%20", "/to/%2F%C3%B6", "/%C3%B6"]


def test_no_other_host_is_asked(site, host):
    other = site.replace("127.0.0.1", "localhost")
    for url, domains in [(site, ()), (other, ["127.0.0.1"]), (site.replace("//", "//localhost@"), ["localhost"])]:
        with pytest.raises(RequestError, match="names a host that is not among --allowed-media-domains"):
            load(url, domains=domains)
    with pytest.raises(RequestError, match="not among"):
        load(site.replace("//", "//localhost\\@"))
    assert host.asked == []


def test_a_port_out_of_range_is_not_wrapped_around(site, host):
    for port in (host.server_port + (1 << 16), host.server_port + (1 << 64)):
        with pytest.raises(RequestError, match="a port that is no number up to 65535"):
            load(f"http://127.0.0.1:{port}/a")
    assert host.asked == []


def test_no_other_host_is_asked_after_a_redirect(site, host, tmp_path):
    (tmp_path / "a").write_text("secret")
    for target in (site.replace("127.0.0.1", "localhost"), (tmp_path / "a").as_uri()):
        with pytest.raises(RequestError, match="redirects to a host that is not among"):
            load(f"{site}/to/{quote(target, safe='')}", folder=tmp_path)
    assert len(host.asked) == 2


@pytest.mark.parametrize(
    ("paths", "words"),
    [
        (["gone"], "status 404"),
        (["loop"], "redirects more than 5 times"),
        (["stated/9"], "cut off"),
        (["stated/11"], "past the limit"),
        (["a", "b"], "past the limit"),
    ],
)
def test_a_host_that_fails(site, monkeypatch, paths, words):
    monkeypatch.setattr(loading, "MAX_BYTES", 10)
    with pytest.raises(RequestError, match=f"The URL in the part .*{words}"):
        load(*(f"{site}/{path}" for path in paths))


@pytest.mark.parametrize(("path", "ending"), [("slow", "time"), ("slow-headers", "time"), ("slow-headers", "client")])
def test_a_reply_that_trickles_in_is_not_waited_for(site, monkeypatch, path, ending):
    left, began = threading.Event(), time.monotonic()
    if ending == "time":
        monkeypatch.setattr(loading, "MAX_SECONDS", 0.3)
    else:
        threading.Timer(0.1, left.set).start()
    with pytest.raises(RequestError, match="takes longer than"):
        load(f"{site}/{path}", cancelled=left)
    assert time.monotonic() - began < 3


def test_a_client_that_has_left_is_not_fetched_for(site, host):
    (left := threading.Event()).set()
    with pytest.raises(RequestError):
        load(site, cancelled=left)
    assert host.asked == []


@pytest.mark.parametrize("url", ["photo.png", "ftp://127.0.0.1/a", "iVBORw0KGgo", "http://[", "file://elsewhere/a", ""])
def test_other_urls(url):
    with pytest.raises(RequestError, match="The URL in the part"):
        load(url)


def test_only_regular_files_inside_the_folder(tmp_path):
    (folder := tmp_path / "media").mkdir()
    (folder / "é 1.png").write_text("picture")
    (tmp_path / "media-secret").write_text("secret")
    (folder / "link").symlink_to(tmp_path / "media-secret")
    (folder / "loop").symlink_to(folder / "loop")
    os.mkfifo(folder / "pipe")
    assert load((folder / "é 1.png").as_uri(), f"file://{folder}/é 1.png", folder=folder) == [b"picture"] * 2
    with pytest.raises(RequestError, match="outside --allowed-local-media-path"):
        load((folder / "é 1.png").as_uri())
    for path in ("link", "../media-secret", "%2e%2e/media-secret", "../absent"):
        with pytest.raises(RequestError, match="outside --allowed-local-media-path"):
            load(f"file://{folder}/{path}", folder=folder)
    for path, words in {
        "pipe": "not a regular file",
        "": "directory",
        "absent": "No such file",
        "loop": "",
        "%00": "",
    }.items():
        with pytest.raises(RequestError, match=words or "cannot be read"):
            load(f"file://{folder}/{path}", folder=folder)


@pytest.mark.parametrize("domain", ["*", "*.example.com", "https://example.com", "example.com:8080"])
def test_a_domain_is_a_whole_host(domain):
    with pytest.raises(ConfigError, match="a whole host name"):
        EngineOptions(model="m", allowed_media_domains=["Example.com", "::1", domain])
