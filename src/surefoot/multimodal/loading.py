"""Fetches the media that a prompt names by URL, only from the domains and the folder that the operator has allowed."""

import os
import stat
import string
import threading
import time
import urllib.request
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import wait
from dataclasses import replace
from http.client import HTTPException
from io import BufferedIOBase
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, unquote, urljoin, urlsplit

from surefoot.errors import RequestError
from surefoot.host.threads import in_daemon_thread
from surefoot.multimodal.inputs import Media
from surefoot.version import __version__

# For all the URLs of one prompt.
MAX_BYTES = 128 << 20
MAX_SECONDS = 30
MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_PIECE_BYTES = 1 << 20
_POLL_SECONDS = 0.05
_SEND_IT = "Send the file itself, as a data: URL in base64"
_Media = TypeVar("_Media", bound=Media)


class _Refusal(Exception):
    """It ends a sentence that begins with the URL's place. The URL itself may hold a secret."""


class _Budget:
    def __init__(self, cancelled: threading.Event | None) -> None:
        self._bytes = MAX_BYTES
        self._deadline = time.monotonic() + MAX_SECONDS
        self._cancelled = cancelled

    def seconds(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0 or (self._cancelled and self._cancelled.is_set()):
            raise TimeoutError
        return left

    def in_time(self, work: Callable[[], bytes]) -> bytes:
        """A socket's timeout is for one read. It bounds neither a look-up of the host nor a reply that trickles in."""
        self.seconds()
        outcome = in_daemon_thread(work)
        while wait([outcome], min(_POLL_SECONDS, self.seconds())).not_done:
            pass
        return outcome.result()

    def read(self, file: BufferedIOBase, stated_size: int | None) -> bytes:
        pieces, room = list[bytes](), self._bytes
        while (stated_size or 0) <= room and self._bytes >= 0:
            if not (piece := file.read1(_PIECE_BYTES)):
                return b"".join(pieces)
            self.seconds()
            self._bytes -= len(piece)
            pieces.append(piece)
        raise _Refusal(f"takes the prompt's files past the limit of {MAX_BYTES >> 20} MiB. Send smaller ones")


class MediaLoader:
    """Any thread may use it."""

    def __init__(self, domains: Collection[str], folder: str | None) -> None:
        self._domains = frozenset(domains)
        self._folder = None if folder is None else Path(folder).expanduser().resolve()

    def load(self, media: Sequence[_Media], param: str, cancelled: threading.Event | None = None) -> list[_Media]:
        """Each URL is replaced by its file's bytes."""
        budget, loaded = _Budget(cancelled), []
        for each in media:
            try:
                loaded.append(
                    replace(each, source=self._read(url, budget)) if isinstance(url := each.source, str) else each
                )
            except _Refusal as refusal:
                raise RequestError(f"The URL in {each.where} {refusal}.", param) from None
        return loaded

    def _read(self, url: str, budget: _Budget) -> bytes:
        try:
            parts = urlsplit(url)
            if parts.scheme in ("http", "https"):
                return budget.in_time(lambda: self._fetch(url, budget))
            if parts.scheme == "file" and parts.netloc in ("", "localhost"):
                path = Path(unquote(parts.path, errors="surrogateescape"))
                return budget.in_time(lambda: self._read_file(path, budget))
        except (OSError, HTTPException, ValueError, RuntimeError) as error:
            cause = getattr(error, "reason", error)  # urllib wraps the socket's.
            if isinstance(cause, TimeoutError):
                raise _Refusal(f"takes longer than the {MAX_SECONDS} s that a prompt's URLs have. {_SEND_IT}") from None
            raise _Refusal(
                f"cannot be read: {getattr(cause, 'strerror', None) or type(error).__name__}. Check it"
            ) from None
        raise _Refusal(f"is not a data:, http:, https: or file: URL. {_SEND_IT}")

    def _fetch(self, url: str, budget: _Budget) -> bytes:
        # With only these handlers it follows no redirect by itself, and knows no other scheme.
        opener = urllib.request.OpenerDirector()
        for handler in (urllib.request.ProxyHandler, urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
            opener.add_handler(handler())
        for redirects in range(1 + MAX_REDIRECTS):
            if not self._is_allowed(url):
                raise _Refusal(
                    f"{'redirects to' if redirects else 'names'} a host that is not among --allowed-media-domains. "
                    f"{_SEND_IT}, or start with that flag"
                )
            request = urllib.request.Request(_escaped(url), headers={"User-Agent": f"surefoot/{__version__}"})
            with opener.open(request, timeout=budget.seconds()) as response:
                if response.status == 200:
                    data = budget.read(response, response.length)
                    if response.length:
                        raise _Refusal("was cut off before its stated length. Try again")
                    return data
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    raise _Refusal(f"is answered with the status {response.status}. Check it")
                # Headers are read as Latin-1, so this gives the host its own bytes back.
                url = urljoin(url, quote(response.headers["Location"], string.punctuation, "latin-1"))
        raise _Refusal(f"redirects more than {MAX_REDIRECTS} times. Give the URL of the file itself")

    def _is_allowed(self, url: str) -> bool:
        """Parsers disagree on where a host ends if a user's name is before it, or anything but a port after it."""
        parts = urlsplit(url)
        try:
            _ = parts.port
        except ValueError:
            raise _Refusal("has or redirects to a port that is no number up to 65535. Check it") from None
        return parts.scheme in ("http", "https") and parts.hostname in self._domains and "@" not in parts.netloc

    def _read_file(self, path: Path, budget: _Budget) -> bytes:
        if self._folder is None or not (path := path.resolve()).is_relative_to(self._folder):
            raise _Refusal(f"names a file outside --allowed-local-media-path. {_SEND_IT}, or start with that flag")
        # Opening a pipe would otherwise wait for its writer.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK | os.O_NOFOLLOW)) as file:
            if not stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
                raise _Refusal("is not a regular file. Check it")
            return budget.read(file, status.st_size)


def _escaped(url: str) -> str:
    """As a browser would send a path with spaces or accents. The host stays the one that was checked."""
    parts = urlsplit(url)
    path, query = (quote(part, safe="%/?:@!$&'()*+,;=[]") for part in (parts.path, parts.query))
    return parts._replace(path=path, query=query, fragment="").geturl()
