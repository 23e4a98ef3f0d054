"""The metrics that are read from the engine at each scrape. No copy is kept, so they cannot differ from its report."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from surefoot.engine.core import Engine
from surefoot.scheduler.drafting import DraftingStats
from surefoot.scheduler.stats import Stats
from surefoot.spec_decode.acceptance import AcceptanceStats

# One value, or one for each combination of labels.
_Values = float | Mapping[tuple[str, ...], float]


class EngineMetrics(Collector):
    def __init__(self, engine: Engine, model_name: str) -> None:
        self._engine = engine
        self._model_name = model_name

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        yield from self._load(stats)
        if stats.acceptance:
            yield from self._speculation(stats.acceptance)
        if stats.drafting:
            yield from self._drafting(stats.drafting)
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

    def _speculation(self, stats: AcceptanceStats) -> Iterator[Metric]:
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

    def _drafting(self, stats: DraftingStats) -> Iterator[Metric]:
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
