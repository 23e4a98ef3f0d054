"""An engine in this process, with no HTTP in between."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import cast

from surefoot.backends.interface import ProfiledBackend
from surefoot.bench.figures import DrafterUse, Drafts, Trace
from surefoot.bench.profile import Profile
from surefoot.bench.workloads import RunOptions, Task
from surefoot.bulk.encoding import as_request
from surefoot.bulk.prompt_file import blaming
from surefoot.config.options import EngineOptions
from surefoot.frontend.client import Prepared
from surefoot.frontend.inproc_client import InprocClient
from surefoot.frontend.output_processor import RequestState


class LocalEngine:
    def __init__(self, options: EngineOptions) -> None:
        self._engine = InprocClient.open(options)
        backend = self._engine.core.runner.backend
        self.description = f"{backend.device.type} ({backend.description})"

    def run(self, tasks: Sequence[Task], options: RunOptions, concurrency: int) -> Generator[Trace, None, None]:
        traces: dict[RequestState, Trace] = {}

        def sent() -> Iterator[Prepared]:
            for position, task in enumerate(tasks):
                trace = Trace(time.perf_counter())  # A server's client waits for the tokenizer too.
                prepared = self._prepare(task, options, position)
                traces[prepared.states[0]] = trace
                yield prepared

        with closing(self._engine.run(sent(), concurrency)) as updates:
            for update in updates:
                state, trace = update.state, traces[update.state]
                trace.arrivals.append(time.perf_counter())
                trace.output_tokens += len(update.delta.token_ids)
                if update.final:
                    trace.ended_at = trace.arrivals[-1]
                    trace.prompt_tokens = len(state.request.prompt_token_ids)
                    trace.cached_tokens = state.num_cached_tokens
                    yield traces.pop(state)

    def profile(self, work: Callable[[], None]) -> Profile:
        steps, began = self._engine.stats().counters.steps, time.perf_counter()
        with cast(ProfiledBackend, self._engine.core.runner.backend).time_ops() as times:
            work()
        return Profile.of(times, self._engine.stats().counters.steps - steps, time.perf_counter() - began)

    def drafts(self) -> Drafts | None:
        stats = self._engine.stats()
        if stats.acceptance is None or stats.drafting is None:
            return None
        drafters = {
            kind: DrafterUse(each.in_use, each.reason, each.estimated_speedup, each.accepted_tokens)
            for kind, each in stats.drafting.drafters.items()
        }
        return Drafts(stats.acceptance.drafts, stats.acceptance.accepted_tokens, drafters)

    def close(self) -> None:
        self._engine.close()

    def _prepare(self, task: Task, options: RunOptions, position: int) -> Prepared:
        params = self._engine.inputs.sampling_params(options.sampling(position))
        with blaming(task.prompt.place):
            return self._engine.prepare([as_request(self._engine, task.prompt, options.raw, params, task.cache_salt)])
