"""An engine in this process, with no HTTP in between."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import cast

from surefoot.backends.interface import ProfiledBackend
from surefoot.bench.figures import Drafts, Trace
from surefoot.bench.profile import Profile
from surefoot.bench.workloads import RequestOptions
from surefoot.bulk.encoding import as_request
from surefoot.bulk.prompt_file import Prompt, blaming
from surefoot.config.options import EngineOptions
from surefoot.frontend.client import InprocClient, Prepared
from surefoot.frontend.output_processor import RequestState


class LocalEngine:
    def __init__(self, options: EngineOptions) -> None:
        self._engine = InprocClient.open(options)
        backend = self._engine.core.runner.backend
        self.description = f"{backend.device.type} ({backend.description})"

    def run(self, prompts: Sequence[Prompt], options: RequestOptions, concurrency: int) -> Generator[Trace, None, None]:
        traces: dict[RequestState, Trace] = {}

        def sent() -> Iterator[Prepared]:
            for position, prompt in enumerate(prompts):
                trace = Trace(time.perf_counter())  # A server's client waits for the tokenizer too.
                prepared = self._prepare(prompt, options, position)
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
        acceptance = self._engine.stats().acceptance
        return Drafts(acceptance.drafts, acceptance.accepted_tokens) if acceptance else None

    def close(self) -> None:
        self._engine.close()

    def _prepare(self, prompt: Prompt, options: RequestOptions, position: int) -> Prepared:
        params = self._engine.inputs.sampling_params(options.sampling(position))
        with blaming(prompt.place):
            return self._engine.prepare([as_request(self._engine, prompt, options.raw, params)])
