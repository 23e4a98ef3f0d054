"""The metrics that follow single requests: their latencies and how they end."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram

from surefoot.scheduler.request import Update

_FINISH_REASONS = ("stop", "length", "abort", "error")
_BUCKETS = [float(f"{digits}e{power}") for power in range(-3, 4) for digits in (1, 1.5, 2.5, 4, 5, 7.5)]
_TOKEN_BUCKETS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]


class RequestMetrics:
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

    def record(self, update: Update, previous_at: float | None, now: float) -> None:
        request = update.request
        if update.error:
            self._ends["error"].inc()
            return
        if previous_at is None:
            assert request.first_scheduled_at is not None
            self._queue.observe(request.first_scheduled_at - request.arrived_at)
            self._first_token.observe(now - request.arrived_at)
        else:
            self._between_tokens.observe(now - previous_at)
        if update.delta.finish_reason:
            self._end_to_end.observe(now - request.arrived_at)
            self._prompt_tokens.observe(len(request.prompt_token_ids))
            self._reply_tokens.observe(len(request.token_ids) - len(request.prompt_token_ids))
            self._ends[update.delta.finish_reason].inc()

    def count_aborts(self, count: int) -> None:
        self._ends["abort"].inc(count)

    def count_refusal(self) -> None:
        self._refusals.inc()
