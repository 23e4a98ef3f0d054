"""An OpenAI-compatible server, asked for streamed replies."""

import json
import logging
import time
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from threading import Event
from typing import Any
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from surefoot.bench.figures import Drafts, Trace
from surefoot.bench.workloads import RequestOptions
from surefoot.bulk.encoding import as_messages, as_raw_text
from surefoot.bulk.prompt_file import Prompt, blaming
from surefoot.errors import ConfigError

_log = logging.getLogger(__name__)

_MOST_BYTES = 16 << 20  # Of an event, an error or the metrics.
_CONNECT_SECONDS = 10
_SILENCE_SECONDS = 600
_DRAFT_METRICS = ("vllm:spec_decode_num_drafts_total", "vllm:spec_decode_num_accepted_tokens_total")


class RemoteServer:
    def __init__(self, url: str, model: str, api_key: str | None) -> None:
        self._endpoint = _Endpoint(url, api_key)
        self._model = model
        self._metrics_refused = False
        self.description = url

    def run(self, prompts: Sequence[Prompt], options: RequestOptions, concurrency: int) -> Generator[Trace, None, None]:
        bodies = [self._body(prompt, options, position) for position, prompt in enumerate(prompts)]
        route = "/v1/completions" if options.raw else "/v1/chat/completions"
        abandoned = Event()
        with ThreadPoolExecutor(concurrency) as clients:
            try:
                for reply in as_completed([clients.submit(self._ask, route, body, abandoned) for body in bodies]):
                    yield reply.result()
            finally:
                abandoned.set()
                clients.shutdown(cancel_futures=True)

    def drafts(self) -> Drafts | None:
        """From vLLM's metrics, if the server has them."""
        with self._endpoint.response("GET", "/metrics") as response:
            if response.status in (401, 403) and not self._metrics_refused:
                self._metrics_refused = True
                _log.warning("There is no acceptance length, as the server refused /metrics. Give its first key.")
            text = response.read(_MOST_BYTES).decode(errors="replace") if response.status == 200 else ""
            lines = "\n".join(line for line in text.split("\n") if line.startswith(_DRAFT_METRICS))
            samples = [sample for family in text_string_to_metric_families(lines) for sample in family.samples]
        totals = (sum(sample.value for sample in samples if sample.name == name) for name in _DRAFT_METRICS)
        return Drafts(*totals) if samples else None

    def close(self) -> None:
        """No connection outlasts its request."""

    def _body(self, prompt: Prompt, options: RequestOptions, position: int) -> bytes:
        with blaming(prompt.place):
            text = {"prompt": as_raw_text(prompt)} if options.raw else {"messages": as_messages(prompt)}
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        fields = {"model": self._model, **text, **prompt.chat_fields, **options.sampling(position), **streaming}
        return json.dumps(fields).encode()

    def _ask(self, route: str, body: bytes, abandoned: Event) -> Trace:
        trace, usage = Trace(time.perf_counter()), None
        with self._endpoint.response("POST", route, body) as response:
            if response.status != 200:
                refusal = response.read(_MOST_BYTES)
                raise self._endpoint.failure(f"answered {route} with status {response.status}", refusal)
            for data in _event_data(response):
                now, event = time.perf_counter(), json.loads(data)
                if abandoned.is_set():
                    return trace
                if event.get("error"):
                    raise self._endpoint.failure("ended a reply with an error", data)
                usage = event.get("usage") or usage
                if any(map(_has_text, event.get("choices") or ())):
                    trace.arrivals.append(now)
            if not usage:
                raise ConfigError(
                    f"{self.description} streamed no token counts, so no figure would be true. "
                    "The server must honour stream and stream_options.include_usage."
                )
            trace.ended_at = now
            trace.arrivals = trace.arrivals or [now]  # The reply was only an end of sequence.
            trace.prompt_tokens, trace.output_tokens = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
            trace.cached_tokens = None if cached is None else int(cached)
        return trace


def _event_data(response: HTTPResponse) -> Iterator[bytes]:
    while line := response.readline(_MOST_BYTES):
        name, _, data = line.partition(b":")
        if name == b"data" and data.strip() != b"[DONE]":
            yield data


def _has_text(choice: dict[str, Any]) -> bool:
    """Content, reasoning and tool calls all count. The chunk that only names the role does not."""
    delta = choice.get("delta") or {}
    return bool(choice.get("text")) or any(value for name, value in delta.items() if name != "role")


class _Endpoint:
    """Talks only to the host that it is given: it uses no proxy and follows no redirect.

    The client is `http.client`, which takes little from cores that the server may need.
    """

    def __init__(self, url: str, api_key: str | None) -> None:
        self._secure, self._host, self._port, self._root = _split(url)
        self._headers = {"Content-Type": "application/json"}
        if api_key is not None:
            if not (api_key.isascii() and api_key.isprintable()):
                raise ConfigError("--api-key must be printable ASCII. Check it for a stray line end.")
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._url = url

    @contextmanager
    def response(self, method: str, route: str, body: bytes | None = None) -> Iterator[HTTPResponse]:
        """Whatever the block cannot make sense of is blamed on the server."""
        kind = HTTPSConnection if self._secure else HTTPConnection
        try:
            with closing(kind(self._host, self._port, timeout=_CONNECT_SECONDS)) as connection:
                connection.request(method, self._root + route, body, self._headers)
                connection.sock.settimeout(_SILENCE_SECONDS)
                with connection.getresponse() as response:
                    yield response
        except ConfigError:
            raise
        except (OSError, HTTPException) as error:
            raise ConfigError(
                f"The request to {self._url} failed: {_printable(str(error))}. Check --url and the server."
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise ConfigError(f"{self._url} answered {route} in an unknown form. Check --url.") from None

    def failure(self, what: str, body: bytes) -> ConfigError:
        try:
            message = str(json.loads(body)["error"]["message"])
        except (ValueError, LookupError, TypeError, RecursionError):
            message = body.decode(errors="replace") or "it gave no reason"
        return ConfigError(f"{self._url} {what}: {_printable(message)}")


def _split(url: str) -> tuple[bool, str, int, str]:
    """Whether it is HTTPS, the host, the port, and the path that comes before /v1."""
    refusal = ConfigError("--url must have the form http://HOST:PORT or https://HOST/PATH/v1, with no login or query.")
    try:
        parts = urlsplit(url)
        secure = parts.scheme == "https"
        port = parts.port or (443 if secure else 80)
        host = (parts.hostname or "").encode("idna").decode()
    except ValueError:
        raise refusal from None
    if parts.scheme not in ("http", "https") or not host or "@" in parts.netloc or parts.query:
        raise refusal
    return secure, host, port, parts.path.rstrip("/").removesuffix("/v1")


def _printable(text: str) -> str:
    """Another machine's words may not steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in text[:400])
