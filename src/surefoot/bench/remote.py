"""An OpenAI-compatible server, asked for streamed replies."""

import json
import logging
import time
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from http.client import HTTPResponse
from threading import Event
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from surefoot.bench.endpoint import MOST_BYTES, Endpoint
from surefoot.bench.figures import Drafts, Trace
from surefoot.bench.subject import Asking
from surefoot.bulk.encoding import as_messages, as_raw_text
from surefoot.bulk.prompt_file import Prompt, blaming
from surefoot.errors import ConfigError

_log = logging.getLogger(__name__)

_DRAFT_METRICS = ("vllm:spec_decode_num_drafts_total", "vllm:spec_decode_num_accepted_tokens_total")


class RemoteServer:
    def __init__(self, url: str, model: str, api_key: str | None) -> None:
        self._endpoint = Endpoint(url, api_key)
        self._model = model
        self._metrics_refused = False
        self.description = url

    def run(self, prompts: Sequence[Prompt], asking: Asking, concurrency: int) -> Generator[Trace, None, None]:
        bodies = [self._body(prompt, asking, position) for position, prompt in enumerate(prompts)]
        route = "/v1/completions" if asking.raw else "/v1/chat/completions"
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
            text = response.read(MOST_BYTES).decode(errors="replace") if response.status == 200 else ""
            lines = "\n".join(line for line in text.split("\n") if line.startswith(_DRAFT_METRICS))
            samples = [sample for family in text_string_to_metric_families(lines) for sample in family.samples]
        totals = (sum(sample.value for sample in samples if sample.name == name) for name in _DRAFT_METRICS)
        return Drafts(*totals) if samples else None

    def close(self) -> None:
        """No connection outlasts its request."""

    def _body(self, prompt: Prompt, asking: Asking, position: int) -> bytes:
        with blaming(prompt.place):
            text = {"prompt": as_raw_text(prompt)} if asking.raw else {"messages": as_messages(prompt)}
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        fields = {"model": self._model, **text, **prompt.chat_fields, **asking.sampling(position), **streaming}
        return json.dumps(fields).encode()

    def _ask(self, route: str, body: bytes, abandoned: Event) -> Trace:
        trace, usage = Trace(time.perf_counter()), None
        with self._endpoint.response("POST", route, body) as response:
            if response.status != 200:
                refusal = response.read(MOST_BYTES)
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
    while line := response.readline(MOST_BYTES):
        name, _, data = line.partition(b":")
        if name == b"data" and data.strip() != b"[DONE]":
            yield data


def _has_text(choice: dict[str, Any]) -> bool:
    """Content, reasoning and tool calls all count. The chunk that only names the role does not."""
    delta = choice.get("delta") or {}
    return bool(choice.get("text")) or any(value for name, value in delta.items() if name != "role")
