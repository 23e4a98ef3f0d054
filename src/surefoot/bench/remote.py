"""An OpenAI-compatible server, asked for streamed replies."""

import logging
import time
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from threading import Event
from typing import Any

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from surefoot.bench.figures import DrafterUse, Drafts, Trace
from surefoot.bench.workloads import RunOptions, Task
from surefoot.bulk.encoding import as_messages, as_raw_text
from surefoot.bulk.prompt_file import blaming
from surefoot.errors import ConfigError
from surefoot.frontend.api_client import APIClient, ServerError

_log = logging.getLogger(__name__)

_DRAFT_METRICS = ("vllm:spec_decode_num_drafts_total", "vllm:spec_decode_num_accepted_tokens_total")
_DRAFTER_PREFIX = "surefoot:drafter_"


class RemoteServer:
    def __init__(self, url: str, model: str, api_key: str | None) -> None:
        self._client = APIClient(url, api_key)
        self._model = model
        self._metrics_refused = False
        self._takes_salts = True
        self.description = url

    def run(self, tasks: Sequence[Task], options: RunOptions, concurrency: int) -> Generator[Trace, None, None]:
        bodies = [self._body(task, options, position) for position, task in enumerate(tasks)]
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
                wanted = (*_DRAFT_METRICS, _DRAFTER_PREFIX)
                lines = "\n".join(line for line in text.split("\n") if line.startswith(wanted))
                samples = [sample for family in text_string_to_metric_families(lines) for sample in family.samples]
        except ServerError as error:
            if error.status is None:
                raise
            if error.status in (401, 403) and not self._metrics_refused:
                self._metrics_refused = True
                _log.warning("There is no acceptance length, as the server refused /metrics. Give its first key.")
            return None
        drafts, accepted = (sum(sample.value for sample in samples if sample.name == name) for name in _DRAFT_METRICS)
        kinds = dict.fromkeys(sample.labels["drafter"] for sample in samples if "drafter" in sample.labels)
        return Drafts(drafts, accepted, {kind: _drafter_use(kind, samples) for kind in kinds}) if samples else None

    def close(self) -> None:
        """No connection outlasts its request."""

    def _body(self, task: Task, options: RunOptions, position: int) -> dict[str, Any]:
        prompt = task.prompt
        with blaming(prompt.place):
            text = {"prompt": as_raw_text(prompt)} if options.raw else {"messages": as_messages(prompt)}
        usage = {"stream_options": {"include_usage": True}}
        salt = {"cache_salt": task.cache_salt} if self._takes_salts else {}
        return {"model": self._model, **text, **prompt.chat_fields, **options.sampling(position), **usage, **salt}

    def _ask(self, route: str, body: dict[str, Any], abandoned: Event) -> Trace:
        try:
            return self._trace(route, body, abandoned)
        except ServerError as error:
            if error.status not in (400, 422) or "cache_salt" not in str(error) or not body.pop("cache_salt", None):
                raise
        self._takes_salts = False
        _log.warning("The server refuses cache_salt, so what it remembers of repeated tasks may flatter its figures.")
        return self._trace(route, body, abandoned)

    def _trace(self, route: str, body: dict[str, Any], abandoned: Event) -> Trace:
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


def _drafter_use(kind: str, samples: Sequence[Sample]) -> DrafterUse:
    own = [sample for sample in samples if sample.labels.get("drafter") == kind]
    values = {sample.name.removeprefix(_DRAFTER_PREFIX): sample.value for sample in own}
    reason = next((sample.labels["reason"] for sample in own if sample.value and "reason" in sample.labels), None)
    accepted = int(values.get("accepted_tokens_total", 0))
    return DrafterUse(bool(values.get("in_use")), reason, values.get("estimated_speedup"), accepted)


def _has_text(choice: dict[str, Any]) -> bool:
    """Content, reasoning and tool calls all count. The chunk that only names the role does not."""
    delta = choice.get("delta") or {}
    return bool(choice.get("text")) or any(value for name, value in delta.items() if name != "role")
