"""An engine in this process, with no HTTP in between."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import cast

from surefoot.backends.profiling import ProfiledBackend
from surefoot.bench.figures import Drafts, Trace
from surefoot.bench.profile import Profile
from surefoot.bench.subject import Asking
from surefoot.bulk.encoding import encode
from surefoot.bulk.feeding import feed
from surefoot.bulk.prompt_file import Prompt, blaming
from surefoot.config.options import EngineOptions
from surefoot.engine.core import EngineCore
from surefoot.sampling_params import SamplingParams
from surefoot.scheduler.request import Request


class LocalEngine:
    def __init__(self, options: EngineOptions) -> None:
        self._engine = EngineCore(options)
        backend = self._engine.runner.backend
        self.description = f"{backend.device.type} ({backend.description})"

    def run(self, prompts: Sequence[Prompt], asking: Asking, concurrency: int) -> Generator[Trace, None, None]:
        traces: dict[Request, Trace] = {}

        def sent() -> Iterator[Request]:
            for position, prompt in enumerate(prompts):
                trace = Trace(time.perf_counter())  # A server's client waits for the tokenizer too.
                request = self._request(prompt, asking, position)
                traces[request] = trace
                yield request

        with closing(feed(self._engine, sent(), concurrency)) as updates:
            for update in updates:
                request, trace = update.request, traces[update.request]
                trace.arrivals.append(time.perf_counter())
                trace.output_tokens += len(update.delta.token_ids)
                if update.final:
                    trace.ended_at = trace.arrivals[-1]
                    trace.prompt_tokens, trace.cached_tokens = len(request.prompt_token_ids), request.cached_tokens
                    yield traces.pop(request)

    def profile(self, work: Callable[[], None]) -> Profile:
        steps, began = self._engine.stats().counters.steps, time.perf_counter()
        with cast(ProfiledBackend, self._engine.runner.backend).time_ops() as times:
            work()
        return Profile.of(times, self._engine.stats().counters.steps - steps, time.perf_counter() - began)

    def drafts(self) -> Drafts | None:
        acceptance = self._engine.stats().acceptance
        return Drafts(acceptance.drafts, acceptance.accepted_tokens) if acceptance else None

    def close(self) -> None:
        self._engine.close()

    def _request(self, prompt: Prompt, asking: Asking, position: int) -> Request:
        params = SamplingParams(**{**self._engine.sampling_defaults, **asking.sampling(position)})
        with blaming(prompt.place):
            (request,) = self._engine.intake.requests(encode(self._engine, prompt, asking.raw), params)
        return request
