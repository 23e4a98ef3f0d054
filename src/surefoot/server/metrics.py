"""Prometheus metrics: those that follow single requests, and those read from the engine at each scrape."""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Awaitable, Iterable, Iterator, Mapping, Sequence
from http import HTTPMethod
from itertools import accumulate, chain
from typing import Any
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, GCCollector, PlatformCollector, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from surefoot.config.options import EngineOptions
from surefoot.engine.messages import ChoiceStats, EngineCoreOutput, Stats
from surefoot.frontend.async_client import OpenChoice, OutputListener
from surefoot.frontend.output_processor import RequestState
from surefoot.frontend.replicas.client import ReplicaClient
from surefoot.frontend.replicas.replica import ReplicaStatus, State
from surefoot.server.http import CLIENT_LEFT
from surefoot.server.lora import ServedModels
from surefoot.spec_decode.acceptance import Idle

# The buckets are vLLM's, so that a quantile may be taken over servers of both kinds.
_REQUEST_SECONDS = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_FIRST_TOKEN_SECONDS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_TOKEN_SECONDS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_TOKENS = [digit * 10**power for power in range(10) for digit in (1, 2, 5)]  # As far as the context reaches.
_STEP_TOKENS = (1, *(2**power for power in range(3, 15)))
_CHOICES = (1, 2, 5, 10, 20)
_PREEMPTIONS = (1, 2, 3, 4, 5, 10, 20)
_ROUTE_SECONDS = (0.1, 0.5, 1)
_HTTP_SECONDS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5, 7.5, 10, 30, 60)

_FINISH_REASONS = ("stop", "length", "abort", "error")
_REJECTION_REASONS = ("max_num_queued_reqs", "max_num_queued_tokens")
_UNCOUNTED_ROUTES = frozenset(("/metrics", "/graphs", "/health", "/load", "/ping", "/version"))
_METHODS = frozenset(HTTPMethod)
# One value, or one for each combination of labels.
_Values = float | Mapping[tuple[object, ...], float]


class Metrics(Collector):
    def __init__(self, engine: ReplicaClient, models: ServedModels) -> None:
        self._engine, self._models, self._name = engine, models, models.find(None).name
        self.requests = RequestMetrics(self._name, engine.info.max_model_len, engine.options.data_parallel_size)
        self.http = HttpMetrics()
        self._registry = registry = CollectorRegistry()
        for collector in (self, self.http):
            registry.register(collector)
        for standard in (ProcessCollector, PlatformCollector, GCCollector):
            standard(registry=registry)

    def collect(self) -> Iterable[Metric]:
        """The format wants all the series of a name together."""
        families: dict[str, Metric] = {}
        for status, requests in zip(self._engine.pool.statuses(), self.requests.by_engine, strict=True):
            own = EngineMetrics(self._name, status, self._engine.options, self._models)
            for metric in chain(own.collect(), requests.collect()):
                if (family := families.setdefault(metric.name, metric)) is not metric:
                    family.samples += metric.samples
        return families.values()

    def text(self) -> bytes:
        """Keep it off the event loop: it asks the cores, and lists the open files, of which each client is one."""
        return generate_latest(self._registry)


class _Histogram:
    """One thread fills it, so it needs no lock. prometheus_client's takes several times as long, for each token."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value

    def add_to(self, metric: Metric, labels: dict[str, str]) -> Metric:
        totals = list(accumulate(self.counts.copy()))
        for bound, total in zip((*self.bounds, float("inf")), totals, strict=True):
            le = floatToGoString(bound)  # type: ignore[no-untyped-call]
            metric.add_sample(f"{metric.name}_bucket", {**labels, "le": le}, total)
        metric.add_sample(f"{metric.name}_count", labels, totals[-1])
        metric.add_sample(f"{metric.name}_sum", labels, self.sum)
        return metric


class _ModelCollector:
    def __init__(self, model_name: str, engine: int) -> None:
        self._labels = {"model_name": model_name, "engine": str(engine)}

    def _metric(self, name: str, description: str, values: _Values, labels: Sequence[str] = ()) -> Metric:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        metric = kind(name, description, labels=[*self._labels, *labels])
        for label_values, value in values.items() if isinstance(values, Mapping) else [((), values)]:
            metric.add_metric([*self._labels.values(), *map(str, label_values)], value)
        return metric

    def _by(self, label: str, name: str, description: str, values: Iterable[tuple[object, float]]) -> Metric:
        return self._metric(name, description, {(key,): value for key, value in values}, [label])

    def _info(self, name: str, description: str, value: float, **labels: object) -> Metric:
        return self._metric(name, description, {tuple(labels.values()): value}, list(labels))


class RequestMetrics(OutputListener):
    """Listens to the client's outputs. A refused request has no engine, and counts for the first."""

    def __init__(self, model_name: str, max_model_len: int, engines: int) -> None:
        lengths: WeakKeyDictionary[RequestState, list[int]] = WeakKeyDictionary()
        self.by_engine = [_RequestsOfEngine(model_name, engine, max_model_len, lengths) for engine in range(engines)]

    def record(self, choice: OpenChoice, output: EngineCoreOutput, now: float) -> None:
        self.by_engine[choice.request.engine].record(choice, output, now)

    def count_end(self, choice: OpenChoice, reason: str) -> None:
        self.by_engine[choice.request.engine].ends_on_loop[reason] += 1

    def count_refusal(self, reason: str | None = None) -> None:
        """`reason` is vLLM's name for the limit, if it has that limit."""
        self.by_engine[0].refusals += 1
        if reason:
            self.by_engine[0].rejections[reason] += 1


class _RequestsOfEngine(_ModelCollector):
    def __init__(
        self, model_name: str, engine: int, max_model_len: int, lengths: WeakKeyDictionary[RequestState, list[int]]
    ) -> None:
        """`lengths` are those of the replies that have ended, on any engine."""
        super().__init__(model_name, engine)
        self._created_at = time.time()
        self._histograms: list[tuple[str, str, _Histogram]] = []

        def new(name: str, bounds: Sequence[float], description: str) -> _Histogram:
            self._histograms.append((f"vllm:{name}", description, histogram := _Histogram(bounds)))
            return histogram

        tokens = [bound for bound in _TOKENS if bound <= max_model_len]
        self._first_token = new("time_to_first_token_seconds", _FIRST_TOKEN_SECONDS, "From arrival to the first token.")
        self._between_tokens = new("inter_token_latency_seconds", _TOKEN_SECONDS, "Between two steps that give tokens.")
        self._per_token = new("request_time_per_output_token_seconds", _TOKEN_SECONDS, "A choice's mean, in decode.")
        self._end_to_end = new("e2e_request_latency_seconds", _REQUEST_SECONDS, "From arrival to the last token.")
        self._queue = new("request_queue_time_seconds", _REQUEST_SECONDS, "The wait for the first step.")
        self._prefill = new("request_prefill_time_seconds", _REQUEST_SECONDS, "From the first step to the first token.")
        self._decode = new("request_decode_time_seconds", _REQUEST_SECONDS, "From the first token to the last.")
        self._inference = new("request_inference_time_seconds", _REQUEST_SECONDS, "Prefill and decode together.")
        self._preemptions = new("request_num_preemptions", _PREEMPTIONS, "Times that a choice was sent back to wait.")
        self._prompt_tokens = new("request_prompt_tokens", tokens, "Of a choice's prompt.")
        self._computed_tokens = new("request_prefill_kv_computed_tokens", tokens, "Those that were not cached.")
        self._reply_tokens = new("request_generation_tokens", tokens, "Of a choice's reply.")
        self._max_tokens = new("request_params_max_tokens", tokens, "The most that a choice's reply may have.")
        self._longest_reply = new("request_max_num_generation_tokens", tokens, "Of a request's longest reply.")
        self._choices = new("request_params_n", _CHOICES, "The choices of a request.")
        self._reply_lengths = lengths
        self._ends = dict.fromkeys(_FINISH_REASONS, 0)  # The pool's thread's own.
        self.ends_on_loop = dict.fromkeys(_FINISH_REASONS, 0)
        self.refusals = 0
        self.rejections = dict.fromkeys(_REJECTION_REASONS, 0)

    def record(self, choice: OpenChoice, output: EngineCoreOutput, now: float) -> None:
        if output.error:
            self._ends["error"] += 1
            return
        if output.finish_reason == "abort":
            self._ends["abort"] += 1
            return
        if choice.last_output_at is None:
            self._first_token.observe(now - choice.state.arrived_at)
        else:
            self._between_tokens.observe(now - choice.last_output_at)
        if output.finish_reason and output.stats:
            self._ends[output.finish_reason] += 1
            self._record_times(output.stats, now - choice.state.arrived_at, choice.num_tokens)
            self._record_lengths(choice.state, output.num_cached_tokens, choice.num_tokens)

    def collect(self) -> Iterator[Metric]:
        for name, description, histogram in self._histograms:
            yield self._dated(histogram.add_to(Metric(name, description, "histogram"), self._labels), [self._labels])
        ends = [(reason, count + self.ends_on_loop[reason]) for reason, count in self._ends.items()]
        for counter in (
            self._by("finished_reason", "vllm:request_success_total", "Choices that have ended.", ends),
            self._by("reason", "vllm:admission_rejections_total", "Refusals, by limit.", self.rejections.items()),
            self._metric("surefoot:refused_requests_total", "Requests that found the server full.", self.refusals),
        ):
            yield self._dated(counter, [sample.labels for sample in counter.samples])

    def _record_times(self, stats: ChoiceStats, seconds: float, reply_tokens: int) -> None:
        self._end_to_end.observe(seconds)
        self._queue.observe(stats.queued_seconds)
        self._prefill.observe(stats.prefill_seconds)
        self._decode.observe(stats.decode_seconds)
        self._inference.observe(stats.prefill_seconds + stats.decode_seconds)
        self._per_token.observe(stats.decode_seconds / (reply_tokens - 1) if reply_tokens > 1 else 0)
        self._preemptions.observe(stats.preemptions)

    def _record_lengths(self, state: RequestState, cached_tokens: int, reply_tokens: int) -> None:
        request = state.request
        self._prompt_tokens.observe(len(request.prompt_token_ids))
        self._computed_tokens.observe(len(request.prompt_token_ids) - cached_tokens)
        self._reply_tokens.observe(reply_tokens)
        self._max_tokens.observe(request.max_tokens)
        lengths = self._reply_lengths.setdefault(state, []) if len(request.choices) > 1 else []
        lengths.append(reply_tokens)
        if len(lengths) == len(request.choices):
            self._longest_reply.observe(max(lengths))
            self._choices.observe(len(lengths))

    def _dated(self, metric: Metric, series: list[dict[str, str]]) -> Metric:
        for labels in series:
            metric.add_sample(f"{metric.name}_created", labels, self._created_at)
        return metric


class EngineMetrics(_ModelCollector):
    """Of one replica, at one scrape. What its core counts starts from 0 with each core."""

    def __init__(self, model_name: str, status: ReplicaStatus, options: EngineOptions, models: ServedModels) -> None:
        super().__init__(model_name, status.engine)
        self._status = status
        self._options = options
        self._models = models

    def collect(self) -> Iterator[Metric]:
        status = self._status
        yield self._metric("surefoot:engine_ready", "1 while its core takes requests.", status.state is State.READY)
        yield self._metric("surefoot:engine_restarts_total", "Times that its core was started again.", status.restarts)
        yield self._metric("surefoot:moved_requests_total", "Requests that its lost cores left.", status.moved_requests)
        if status.core is None:
            return
        stats, graph_report = status.core
        yield from self._load(stats)
        yield from self._tokens(stats)
        yield from self._cache(stats)
        yield from self._loras(stats)
        yield from self._speculation(stats)
        yield from self._drafting(stats)
        yield from self._drafters(stats)
        yield from self._graphs(graph_report)

    def _load(self, stats: Stats) -> Iterator[Metric]:
        yield self._metric("vllm:num_requests_running", "Choices that hold a row.", stats.running)
        yield self._metric("vllm:num_requests_waiting", "Choices that wait for one.", stats.waiting)
        reasons = ("capacity", stats.waiting - stats.deferred), ("deferred", stats.deferred)
        yield self._by("reason", "vllm:num_requests_waiting_by_reason", "The same, by what they wait for.", reasons)
        yield self._metric("vllm:num_preemptions_total", "Choices sent back to wait.", stats.counters.preemptions)
        states = ("awake", 1), ("weights_offloaded", 0), ("discard_all", 0)
        yield self._by("sleep_state", "vllm:engine_sleep_state", "The engine is always awake.", states)
        yield self._metric("surefoot:current_step_seconds", "The age of the running step.", stats.current_step_seconds)
        yield self._metric("surefoot:failed_steps_total", "Steps that raised an error.", stats.counters.failed_steps)

    def _tokens(self, stats: Stats) -> Iterator[Metric]:
        counters = stats.counters
        computed, cached = counters.computed_prompt_tokens, counters.prefix_cache_hits
        yield self._metric("vllm:prompt_tokens_total", "Prompt tokens, cached or not.", counters.prompt_tokens)
        sources = ("local_compute", computed), ("local_cache_hit", cached)
        yield self._by("source", "vllm:prompt_tokens_by_source_total", "The same, computed or cached.", sources)
        yield self._metric("vllm:prompt_tokens_cached_total", "Prompt tokens that were cached.", cached)
        yield self._by("source", "vllm:prompt_tokens_cached_by_source_total", "The same.", [("device", cached)])
        yield self._metric("surefoot:pending_prompt_tokens", "Of running choices.", stats.pending_prompt_tokens)
        yield self._metric("vllm:generation_tokens_total", "Tokens of replies.", counters.generation_tokens)
        steps = _Histogram(_STEP_TOKENS)
        for tokens, count in stats.steps_by_tokens.items():
            steps.counts[bisect_left(_STEP_TOKENS, tokens)] += count
        steps.sum = computed + counters.generation_tokens
        description = "A step's computed prompt tokens and tokens of replies."
        yield steps.add_to(Metric("vllm:iteration_tokens_total", description, "histogram"), self._labels)

    def _cache(self, stats: Stats) -> Iterator[Metric]:
        counters, options, window = stats.counters, self._options, stats.window
        yield self._metric("vllm:kv_cache_usage_perc", "The share of blocks in use, from 0 to 1.", stats.kv_cache_usage)
        tokens = stats.used_blocks * options.block_size
        yield self._metric("surefoot:kv_cache_used_tokens", "The slots in the blocks that requests hold.", tokens)
        yield self._metric("surefoot:kv_cache_used_bytes", "The memory of those blocks.", stats.kv_cache_bytes)
        if window:
            share = window.used_blocks / window.total_blocks
            yield self._metric("surefoot:window_usage_perc", "The share of sliding-window blocks in use.", share)
            yield self._metric(
                "surefoot:window_released_blocks_total", "Blocks that a window has passed.", window.released_blocks
            )
        yield self._metric("vllm:prefix_cache_queries_total", "Tokens looked up.", counters.prefix_cache_queries)
        yield self._metric("vllm:prefix_cache_hits_total", "Tokens found.", counters.prefix_cache_hits)
        yield self._info(
            "vllm:cache_config_info",
            "Always 1. The labels give the KV cache's settings.",
            1,
            block_size=options.block_size,
            num_gpu_blocks=stats.total_blocks,
            **({"sliding_window": window.tokens, "num_window_blocks": window.total_blocks} if window else {}),
            cache_dtype=options.kv_cache_dtype,
            enable_prefix_caching=options.enable_prefix_caching,
            gpu_memory_utilization=options.gpu_memory_utilization,
            kv_cache_memory_bytes=options.kv_cache_memory_bytes,
            num_gpu_blocks_override=options.num_gpu_blocks_override,
        )

    def _loras(self, stats: Stats) -> Iterator[Metric]:
        if not self._options.enable_lora:
            return
        names = {served.lora.id: name for name, served in self._models if served.lora}
        yield self._info(
            "vllm:lora_requests_info",
            "The time now. The labels name the adapters in use.",
            time.time(),
            max_lora=self._options.max_loras,
            running_lora_adapters=",".join(names[each] for each in stats.running_loras if each in names),
            waiting_lora_adapters=",".join(names[each] for each in stats.waiting_loras if each in names),
        )

    def _speculation(self, all_stats: Stats) -> Iterator[Metric]:
        if (stats := all_stats.acceptance) is None:
            return
        yield self._metric("vllm:spec_decode_num_drafts_total", "Verifications of drafts.", stats.drafts)
        yield self._metric("vllm:spec_decode_num_draft_tokens_total", "Tokens drafted.", stats.draft_tokens)
        yield self._metric("vllm:spec_decode_num_accepted_tokens_total", "Tokens accepted.", stats.accepted_tokens)
        yield self._by(
            "position",
            "vllm:spec_decode_num_accepted_tokens_per_pos_total",
            "Tokens accepted, by their place among the drafts.",
            enumerate(stats.accepted_per_position),
        )
        yield self._metric(
            "surefoot:drafter_acceptance_alarm", "1 while a model drafter's acceptance is near zero.", stats.alarm
        )

    def _drafting(self, all_stats: Stats) -> Iterator[Metric]:
        if (stats := all_stats.drafting) is None:
            return
        yield self._metric(
            "surefoot:drafts_chosen", "The most drafts a request, after the latest step.", stats.latest_drafts
        )
        yield self._by(
            "drafts",
            "surefoot:drafting_steps_total",
            "Steps that sampled, by the most drafts a request that were chosen after them.",
            enumerate(stats.steps_by_drafts),
        )
        for name, description in (
            ("forced_drafts", "Tokens that a grammar forced, and that no drafter had proposed."),
            ("draft_masks", "Masks of grammars that were made for a model drafter."),
            ("grammar_waits", "Steps that waited for the device, for either of those."),
        ):
            yield self._metric(f"surefoot:{name}_total", description, getattr(all_stats.counters, name))

    def _drafters(self, stats: Stats) -> Iterator[Metric]:
        if stats.drafting is None:
            return
        drafters = stats.drafting.drafters.items()
        yield self._metric(
            "surefoot:drafter_in_use",
            "1 while it is in use.",
            {(kind, drafter.method): drafter.in_use for kind, drafter in drafters},
            ["drafter", "method"],
        )
        yield self._metric(
            "surefoot:drafter_idle",
            "1 for the reason why it is not.",
            {(kind, reason.value): drafter.reason is reason for kind, drafter in drafters for reason in Idle},
            ["drafter", "reason"],
        )
        speedups = ((kind, each.estimated_speedup) for kind, each in drafters if each.estimated_speedup is not None)
        yield self._by("drafter", "surefoot:drafter_estimated_speedup", "That it gives, or would give.", speedups)
        for name, description in (
            ("drafts", "Verifications of its drafts."),
            ("draft_tokens", "Tokens that it drafted."),
            ("accepted_tokens", "Those that were accepted."),
        ):
            counts = ((kind, getattr(drafter, name)) for kind, drafter in drafters)
            yield self._by("drafter", f"surefoot:drafter_{name}_total", description, counts)

    def _graphs(self, report: Mapping[str, Any]) -> Iterator[Metric]:
        runners = report["runners"].items()
        for key, description in (
            ("graphs", "Graphs that exist."),
            ("breaks_per_graph", "Breaks in a piecewise graph."),
            ("capture_seconds", "Time spent on capture and the self-check."),
        ):
            yield self._by("runner", f"surefoot:{key}", description, ((name, runner[key]) for name, runner in runners))
        yield self._metric(
            "surefoot:graph_mode",
            "Always 1. The labels give the mode.",
            {(name, runner["requested_mode"], runner["mode"]): 1 for name, runner in runners},
            ["runner", "requested_mode", "mode"],
        )
        yield self._metric(
            "surefoot:steps_total",
            "Steps, by the path that ran them.",
            {(name, path): count for name, runner in runners for path, count in runner["steps"].items()},
            ["runner", "path"],
        )
        if encoders := report.get("audio_encoders"):
            windows = ((name, encoder["windows"]) for name, encoder in encoders.items())
            yield self._by("runner", "surefoot:audio_windows_total", "Windows encoded, outside graphs.", windows)
        if encoders := report.get("image_encoders"):
            images = ((name, encoder["images"]) for name, encoder in encoders.items())
            yield self._by(
                "runner", "surefoot:encoded_images_total", "Images or tiles encoded, outside graphs.", images
            )
        yield self._metric("surefoot:async_depth", "The most steps in flight.", report["async_depth"])
        yield self._metric(
            "surefoot:overlapped_steps_total", "Steps queued before the one ahead ended.", report["overlapped_steps"]
        )


class HttpMetrics(Collector):
    """The event loop fills it. No label has a client's text, so clients cannot add series without end."""

    def __init__(self) -> None:
        self._requests = defaultdict[tuple[str, str, int], int](int)
        self._sizes = defaultdict[str, tuple[int, int, int]](lambda: (0, 0, 0))  # Requests, bytes in, bytes out.
        self._seconds_by_route = defaultdict[tuple[str, str], _Histogram](lambda: _Histogram(_ROUTE_SECONDS))
        self._seconds = _Histogram(_HTTP_SECONDS)

    def record(self, handler: str, method: str, status: int, seconds: float, bytes_in: int, bytes_out: int) -> None:
        method = method if method in _METHODS else "other"
        self._requests[handler, method, status // 100] += 1
        count, all_in, all_out = self._sizes[handler]
        self._sizes[handler] = count + 1, all_in + bytes_in, all_out + bytes_out
        self._seconds_by_route[handler, method].observe(seconds)
        self._seconds.observe(seconds)

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily("http_requests", "Requests that ended.", labels=["handler", "method", "status"])
        for (handler, method, hundreds), count in self._requests.copy().items():
            requests.add_metric([handler, method, f"{hundreds}xx"], count)
        sizes_in = SummaryMetricFamily("http_request_size_bytes", "Of requests' bodies.", labels=["handler"])
        sizes_out = SummaryMetricFamily("http_response_size_bytes", "Of replies' bodies.", labels=["handler"])
        for handler, (count, bytes_in, bytes_out) in self._sizes.copy().items():
            sizes_in.add_metric([handler], count, bytes_in)
            sizes_out.add_metric([handler], count, bytes_out)
        by_route = Metric("http_request_duration_seconds", "From the headers to the reply's end.", "histogram")
        for (handler, method), seconds in self._seconds_by_route.copy().items():
            seconds.add_to(by_route, {"handler": handler, "method": method})
        of_all = Metric("http_request_duration_highr_seconds", "The same, in finer buckets.", "histogram")
        yield from (requests, sizes_in, sizes_out, by_route, self._seconds.add_to(of_all, {}))


class CountRequests:
    """The middleware that fills `HttpMetrics`."""

    def __init__(self, app: ASGIApp, metrics: HttpMetrics, routes: Sequence[BaseRoute]) -> None:
        self._app = app
        self._metrics = metrics
        self._routes = [route for route in routes if isinstance(route, Route)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (path := scope["path"]) in _UNCOUNTED_ROUTES:
            return await self._app(scope, receive, send)
        began, status, bytes_in, bytes_out = time.monotonic(), 0, 0, 0

        async def counted_receive() -> Message:
            nonlocal bytes_in
            bytes_in += len((message := await receive()).get("body", b""))
            return message

        def counted_send(message: Message) -> Awaitable[None]:
            nonlocal status, bytes_out
            status = status or message["status"]
            bytes_out += len(message.get("body", b""))
            return send(message)

        try:
            await self._app(scope, counted_receive, counted_send)
            status = status or CLIENT_LEFT  # It is no fault of the server's.
        finally:
            # By the path, as a request that is refused for its key never reaches the router.
            handler = next((route.path_format for route in self._routes if route.path_regex.match(path)), "none")
            self._metrics.record(handler, scope["method"], status or 500, time.monotonic() - began, bytes_in, bytes_out)
