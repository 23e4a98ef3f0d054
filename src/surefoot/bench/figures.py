"""From the times at which tokens arrived to the figures of a run."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from surefoot.bench.profile import Profile


@dataclass
class Trace:
    """One request, as its client saw it."""

    sent_at: float
    arrivals: list[float] = field(default_factory=list)  # With a drafter, one may bring several tokens.
    ended_at: float = 0
    prompt_tokens: int = 0
    cached_tokens: int | None = None  # None if the server does not say.
    output_tokens: int = 0


@dataclass(frozen=True)
class DrafterUse:
    in_use: bool
    reason: str | None  # Why not.
    estimated_speedup: float | None
    accepted_tokens: int


@dataclass(frozen=True)
class Drafts:
    verifications: float
    accepted_tokens: float
    drafters: dict[str, DrafterUse]  # As in the graph report. Only Surefoot tells of them.

    def drafters_since(self, before: "Drafts") -> dict[str, DrafterUse]:
        return {
            kind: replace(use, accepted_tokens=use.accepted_tokens - before.drafters[kind].accepted_tokens)
            for kind, use in self.drafters.items()
            if kind in before.drafters
        }

    def length_since(self, before: "Drafts") -> float | None:
        verifications = self.verifications - before.verifications
        return 1 + (self.accepted_tokens - before.accepted_tokens) / verifications if verifications > 0 else None


@dataclass(frozen=True)
class Latency:
    mean: float
    p50: float
    p90: float
    p99: float

    @classmethod
    def in_milliseconds(cls, seconds: Sequence[float]) -> "Latency | None":
        if not seconds:
            return None
        values = [1000 * value for value in seconds]
        cuts = statistics.quantiles(values, n=100, method="inclusive") if len(values) > 1 else values * 99
        return cls(statistics.fmean(values), cuts[49], cuts[89], cuts[98])


@dataclass(frozen=True)
class Figures:
    workload: str
    concurrency: int
    requests: int
    seconds: float
    prompt_tokens: int
    cached_tokens: int | None
    output_tokens: int
    requests_per_second: float
    prompt_tokens_per_second: float
    output_tokens_per_second: float
    first_token_ms: Latency | None
    between_tokens_ms: Latency | None
    per_token_ms: Latency | None
    acceptance_length: float | None
    drafters: dict[str, DrafterUse]  # Their use is that at the run's end.
    profile: Profile | None


def summarize(
    workload: str,
    concurrency: int,
    traces: Sequence[Trace],
    before: Drafts | None = None,
    after: Drafts | None = None,
    profile: Profile | None = None,
) -> Figures:
    seconds = max(trace.ended_at for trace in traces) - min(trace.sent_at for trace in traces)
    prompt_tokens = sum(trace.prompt_tokens for trace in traces)
    output_tokens = sum(trace.output_tokens for trace in traces)
    cached = [trace.cached_tokens for trace in traces if trace.cached_tokens is not None]
    gaps = [later - earlier for trace in traces for earlier, later in pairwise(trace.arrivals)]
    paces = [(t.ended_at - t.arrivals[0]) / (t.output_tokens - 1) for t in traces if t.output_tokens > 1]
    return Figures(
        workload=workload,
        concurrency=concurrency,
        requests=len(traces),
        seconds=seconds,
        prompt_tokens=prompt_tokens,
        cached_tokens=sum(cached) if cached else None,
        output_tokens=output_tokens,
        requests_per_second=len(traces) / seconds,
        prompt_tokens_per_second=prompt_tokens / seconds,
        output_tokens_per_second=output_tokens / seconds,
        first_token_ms=Latency.in_milliseconds([trace.arrivals[0] - trace.sent_at for trace in traces]),
        between_tokens_ms=Latency.in_milliseconds(gaps),
        per_token_ms=Latency.in_milliseconds(paces),
        acceptance_length=after.length_since(before) if before and after else None,
        drafters=after.drafters_since(before) if before and after else {},
        profile=profile,
    )
