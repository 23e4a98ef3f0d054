"""An OpenAI-compatible server, asked for streamed replies."""

import logging
import time
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from threading import Event
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from surefoot.bench.figures import Drafts, Trace
from surefoot.bench.workloads import RequestOptions
from surefoot.bulk.encoding import as_messages, as_raw_text
from surefoot.bulk.prompt_file import Prompt, blaming
from surefoot.errors import ConfigError
from surefoot.frontend.api_client import APIClient, ServerError

_log = logging.getLogger(__name__)

_DRAFT_METRICS = ("vllm:spec_decode_num_drafts_total", "vllm:spec_decode_num_accepted_tokens_total")


class RemoteServer:
    def __init__(self, url: str, model: str, api_key: str | None) -> None:
        self._client = APIClient(url, api_key)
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
        try:
            with self._client.text("/metrics") as text:
                lines = "\n".join(line for line in text.split("\n") if line.startswith(_DRAFT_METRICS))
                samples = [sample for family in text_string_to_metric_families(lines) for sample in family.samples]
        except ServerError as error:
            if error.status is None:
                raise
            if error.status in (401, 403) and not self._metrics_refused:
                self._metrics_refused = True
                _log.warning("There is no acceptance length, as the server refused /metrics. Give its first key.")
            return None
        totals = (sum(sample.value for sample in samples if sample.name == name) for name in _DRAFT_METRICS)
        return Drafts(*totals) if samples else None

    def close(self) -> None:
        """No connection outlasts its request."""

    def _body(self, prompt: Prompt, options: RequestOptions, position: int) -> dict[str, Any]:
        with blaming(prompt.place):
            text = {"prompt": as_raw_text(prompt)} if options.raw else {"messages": as_messages(prompt)}
        usage = {"stream_options": {"include_usage": True}}
        return {"model": self._model, **text, **prompt.chat_fields, **options.sampling(position), **usage}

    def _ask(self, route: str, body: dict[str, Any], abandoned: Event) -> Trace:
        trace, usage = Trace(time.perf_counter()), None
        with self._client.events(route, body) as events:
            for event in events:
                now = time.perf_counter()
                if abandoned.is_set():
                    return trace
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


def _has_text(choice: dict[str, Any]) -> bool:
    """Content, reasoning and tool calls all count. The chunk that only names the role does not."""
    delta = choice.get("delta") or {}
    return bool(choice.get("text")) or any(value for name, value in delta.items() if name != "role")
