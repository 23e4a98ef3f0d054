"""Prometheus metrics: those that follow single requests, and those read from the engine at each scrape."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from surefoot.engine.messages import EngineCoreOutput, Stats
from surefoot.frontend.async_client import OpenChoice
from surefoot.frontend.client import EngineClient

_FINISH_REASONS = ("stop", "length", "abort", "error")
_BUCKETS = [float(f"{digits}e{power}") for power in range(-3, 4) for digits in (1, 1.5, 2.5, 4, 5, 7.5)]
_TOKEN_BUCKETS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]
# One value, or one for each combination of labels.
_Values = float | Mapping[tuple[str, ...], float]


class RequestMetrics:
    """Listens to the client's outputs."""

    def __init__(self, registry: CollectorRegistry, model_name: str) -> None:
        def histogram(name: str, description: str, buckets: Sequence[float] = _BUCKETS) -> Histogram:
            return Histogram(name, description, ["model_name"], registry=registry, buckets=buckets).labels(model_name)

        self._queue = histogram("vllm:request_queue_time_seconds", "From arrival to the first step.")
        self._first_token = histogram("vllm:time_to_first_token_seconds", "From arrival to the first token.")
        self._between_tokens = histogram("vllm:inter_token_latency_seconds", "Between two steps that give tokens.")
        self._end_to_end = histogram("vllm:e2e_request_latency_seconds", "From arrival to the last token.")
        self._prompt_tokens = histogram("vllm:request_prompt_tokens", "Of a choice's prompt.", _TOKEN_BUCKETS)
        self._reply_tokens = histogram("vllm:request_generation_tokens", "Of a choice's reply.", _TOKEN_BUCKETS)
        ends = Counter(
            "vllm:request_success", "Choices that have ended.", ["model_name", "finished_reason"], registry=registry
        )
        self._ends = {reason: ends.labels(model_name, reason) for reason in _FINISH_REASONS}
        self._refusals = Counter(
            "surefoot:refused_requests", "Requests that found the queue full.", ["model_name"], registry=registry
        ).labels(model_name)

    def record(self, choice: OpenChoice, output: EngineCoreOutput, now: float) -> None:
        if output.error:
            self._ends["error"].inc()
            return
        if choice.last_output_at is None:
            self._first_token.observe(now - choice.state.arrived_at)
        else:
            self._between_tokens.observe(now - choice.last_output_at)
        if output.finish_reason and output.stats:
            self._queue.observe(output.stats.queued_seconds)
            self._end_to_end.observe(now - choice.state.arrived_at)
            self._prompt_tokens.observe(len(choice.state.request.prompt_token_ids))
            self._reply_tokens.observe(choice.num_tokens)
            self._ends[output.finish_reason].inc()

    def count_ends(self, reason: str, count: int) -> None:
        self._ends[reason].inc(count)

    def count_refusal(self) -> None:
        self._refusals.inc()


class EngineMetrics(Collector):
    def __init__(self, engine: EngineClient, model_name: str) -> None:
        self._engine = engine
        self._model_name = model_name

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        yield from self._load(stats)
        yield from self._speculation(stats)
        yield from self._drafting(stats)
        yield from self._graphs(self._engine.graph_report())

    def _load(self, stats: Stats) -> Iterator[Metric]:
        counters, cache_use = stats.counters, stats.used_blocks / stats.total_blocks
        yield self._metric("vllm:num_requests_running", "Choices that hold a row.", stats.running)
        yield self._metric("vllm:num_requests_waiting", "Choices that wait for one.", stats.waiting)
        yield self._metric("vllm:kv_cache_usage_perc", "The share of blocks in use, from 0 to 1.", cache_use)
        yield self._metric("vllm:prompt_tokens_total", "Prompt tokens, cached or not.", counters.prompt_tokens)
        yield self._metric("vllm:generation_tokens_total", "Tokens of replies.", counters.generation_tokens)
        yield self._metric("vllm:num_preemptions_total", "Choices sent back to wait.", counters.preemptions)
        yield self._metric("vllm:prefix_cache_queries_total", "Tokens looked up.", counters.prefix_cache_queries)
        yield self._metric("vllm:prefix_cache_hits_total", "Tokens found.", counters.prefix_cache_hits)
        yield self._metric("surefoot:failed_steps_total", "Steps that raised an error.", counters.failed_steps)

    def _speculation(self, all_stats: Stats) -> Iterator[Metric]:
        if (stats := all_stats.acceptance) is None:
            return
        yield self._metric("vllm:spec_decode_num_drafts_total", "Verifications of drafts.", stats.drafts)
        yield self._metric("vllm:spec_decode_num_draft_tokens_total", "Tokens drafted.", stats.draft_tokens)
        yield self._metric("vllm:spec_decode_num_accepted_tokens_total", "Tokens accepted.", stats.accepted_tokens)
        yield self._metric(
            "vllm:spec_decode_num_accepted_tokens_per_pos_total",
            "Tokens accepted, by their place among the drafts.",
            {(str(position),): count for position, count in enumerate(stats.accepted_per_position)},
            ["position"],
        )
        yield self._metric("surefoot:drafter_acceptance_alarm", "1 while acceptance is near zero.", stats.alarm)

    def _drafting(self, all_stats: Stats) -> Iterator[Metric]:
        if (stats := all_stats.drafting) is None:
            return
        yield self._metric("surefoot:drafts_chosen", "Drafts a request, after the latest step.", stats.latest_drafts)
        yield self._metric(
            "surefoot:drafting_steps_total",
            "Steps that sampled, by the drafts a request that were chosen after them.",
            {(str(drafts),): count for drafts, count in enumerate(stats.steps_by_drafts)},
            ["drafts"],
        )

    def _graphs(self, report: Mapping[str, Any]) -> Iterator[Metric]:
        runners = report["runners"].items()
        for key, description in (
            ("graphs", "Graphs that exist."),
            ("breaks_per_graph", "Breaks in a piecewise graph."),
            ("capture_seconds", "Time spent on capture and the self-check."),
        ):
            yield self._metric(
                f"surefoot:{key}", description, {(name,): runner[key] for name, runner in runners}, ["runner"]
            )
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
            windows: _Values = {(name,): encoder["windows"] for name, encoder in encoders.items()}
            yield self._metric("surefoot:audio_windows_total", "Windows encoded, outside graphs.", windows, ["runner"])
        yield self._metric("surefoot:async_depth", "The most steps in flight.", report["async_depth"])
        yield self._metric(
            "surefoot:overlapped_steps_total", "Steps queued before the one ahead ended.", report["overlapped_steps"]
        )

    def _metric(self, name: str, description: str, values: _Values, labels: Sequence[str] = ()) -> Metric:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        metric = kind(name, description, labels=["model_name", *labels])
        for label_values, value in values.items() if isinstance(values, Mapping) else [((), values)]:
            metric.add_metric([self._model_name, *map(str, label_values)], value)
        return metric
