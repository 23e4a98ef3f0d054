"""The step loop: plan a step, queue it, and settle the one before."""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from surefoot.checkpoint.lora import LoRAAdapter
from surefoot.config.options import EngineOptions
from surefoot.engine.bitmasks import StepGrammars, has_grammars
from surefoot.engine.driver import Driver
from surefoot.engine.memory import Blocks
from surefoot.engine.messages import (
    ChoiceStats,
    CoreStatus,
    EngineCoreOutput,
    EngineCoreRequest,
    EngineInfo,
    Failure,
    Stats,
    WeightFiles,
    WeightsIdentity,
)
from surefoot.engine.request_builder import RequestBuilder
from surefoot.engine.startup import start_engine
from surefoot.errors import EngineError, RequestError, public_cause
from surefoot.outputs import FlatLogprobs, ReplyLogprobs, RequestSpecDecodeMetrics
from surefoot.runner.io import Outcome, PendingStep, Phase, RowWrites, SchedulerOutput
from surefoot.scheduler.chunk_sizer import ChunkSizer
from surefoot.scheduler.kv_cache_manager import KVCacheManager
from surefoot.scheduler.request import Request, RunningRequest, ScheduledRequest
from surefoot.scheduler.scheduler import Scheduler
from surefoot.scheduler.stats import Counters
from surefoot.scheduler.stop_checker import Taken

_log = logging.getLogger(__name__)

FAILURES_BEFORE_GIVING_UP = 3
_MOST_ROUNDS = 1 << 64
_IDLE_SECONDS = 0.0005
_NOT_FINITE = (
    "The model's logits are not finite, so no token can be sampled. "
    "Its weights may be damaged or may overflow this dtype; try dtype float32."
)


@dataclass
class _InFlight:
    scheduler_output: SchedulerOutput
    scheduled_reqs: list[ScheduledRequest]
    encoding: list[RunningRequest]
    # It settles before another is queued: it is slow, or the host waited for it as it queued it and may do so again.
    awaited: bool
    queued_at: float
    pending: PendingStep | None = None  # None while it is being queued.


class EngineCore:
    """One thread drives it. Any may call `prepare`, and the methods from `load_lora` to `close`."""

    def __init__(self, options: EngineOptions, aux_layers: Sequence[int] = ()) -> None:
        """With `aux_layers`, each choice's last output has the hidden states that leave those layers."""
        parts = start_engine(options, aux_layers)
        capacity = parts.runner.capacity
        self.options = options
        self.runner = parts.runner
        self.drafting = parts.drafting
        self.loras = parts.loras
        self._ranks = parts.ranks
        self.tokenizer = parts.tokenizer
        defaults = parts.checkpoint.generation_defaults
        if defaults.lacking:
            _log.warning(
                "The model's generation settings have %s, which Surefoot does not apply. "
                "Its replies may differ from those of transformers.",
                ", ".join(defaults.lacking),
            )
        if options.per_request_spec_decode_metrics != "none" and not self.drafting:
            _log.warning("per_request_spec_decode_metrics has no effect, as nothing drafts.")
        config = parts.checkpoint.config
        self.info = EngineInfo(
            max_model_len=capacity.max_model_len,
            vocab_size=capacity.vocab_size,
            dtype=parts.dtype,
            on_cpu=self.runner.backend.device.type == "cpu",
            eos_token_ids=parts.checkpoint.eos_token_ids,
            defaults=defaults,
            audio=parts.audio,
            images=parts.images,
            no_images_reason=parts.no_images_reason,
            model_config={name: config.raw(name) for name in config},
            **parts.identity._asdict(),
        )
        self._loaded_loras: dict[int, LoRAAdapter] = {}
        self._builder = RequestBuilder(
            self.info, parts.tokenizer, parts.eos_token_ids, self._loaded_loras, options.logprobs_mode
        )
        self._weight_updater = parts.weight_updater
        self._unfinished: dict[int, list[Request]] = {}  # The choices of each message.
        self._owed_prompt_logprobs: set[int] = set()
        self._depth = 2 if options.async_scheduling else 1
        self._counters = Counters()
        self._steps_by_tokens = defaultdict[int, int](int)
        self._step_began_at = 0.0  # When the one before was settled, or work came to an idle core.
        self._kv_cache_manager = KVCacheManager(
            capacity,
            parts.idle_blocks.full,
            options.enable_prefix_caching,
            self.runner.draft_lookahead,
            drafter_starts_cold=self.drafting is not None and self.drafting.starts_cold,
            idle_window_blocks=parts.idle_blocks.window,
        )
        self.idle_blocks = parts.idle_blocks.full
        self._block_bytes = parts.block_bytes
        seconds = options.prefill_step_seconds
        self.chunk_sizer = ChunkSizer(seconds, capacity.max_num_batched_tokens) if seconds else None
        self._scheduler = Scheduler(
            capacity,
            self._kv_cache_manager,
            self._counters,
            self.drafting,
            self.chunk_sizer,
            options.long_prefill_token_threshold,
            parts.encoders,
        )
        self._result_at = 0.0  # Of the latest step whose end the host was there to see.
        self._in_flight: deque[_InFlight] = deque()
        self._failures_in_a_row = 0
        self._fatal_error: EngineError | None = None

    @property
    def fatal_error(self) -> EngineError | None:
        return self._fatal_error or self._ranks.lost

    @property
    def has_work(self) -> bool:
        return bool(self._in_flight or self._scheduler.running or self._scheduler.waiting)

    def prepare(self, messages: Sequence[EngineCoreRequest]) -> list[Request]:
        """A request for each choice, ready to `add`. It compiles their grammars, so keep it off the loop."""
        return self._builder.build(messages)

    def add(self, request: Request, round_: int | None = None) -> None:
        """Among requests of one priority, an earlier round goes first. Give one to all requests or to none."""
        if not self.has_work:
            self._step_began_at = time.monotonic()
        if round_ is not None:
            request.priority = request.priority * _MOST_ROUNDS + round_
        if request.prompt_logprobs is not None:
            self._owed_prompt_logprobs.add(request.id)
        if self.drafting and self.options.per_request_spec_decode_metrics != "none":
            most = self.runner.capacity.num_drafts
            request.spec_decode_metrics = RequestSpecDecodeMetrics(most, [0] * (1 + most))
        self._unfinished.setdefault(request.id, []).append(request)
        self._scheduler.add(request)

    def abort(self, ids: Iterable[int]) -> None:
        """No output follows for any of their choices. An id that has ended is ignored."""
        for each in ids:
            for request in list(self._unfinished.get(each, ())):
                self._finish(request)

    def step(self) -> list[EngineCoreOutput]:
        """Queues steps up to the depth, and settles the oldest.

        A step that fails ends its own requests with an error. Once `fatal_error` is set, this raises it.
        """
        if self.fatal_error:
            raise self.fatal_error
        while self._has_room() and (planned := self._scheduler.schedule()):
            ahead = self._in_flight[-1].pending if self._in_flight else None
            self._in_flight.append(step := _InFlight(*planned, time.monotonic()))
            try:
                step.pending = self._launch(step, ahead)
            except Exception as error:
                return self._recover(step, error)
        if self._in_flight:
            return self._settle_oldest()
        if self.has_work:
            time.sleep(_IDLE_SECONDS)  # Every request waits for its mask.
        return []

    def preempt_newest(self) -> None:
        """Does now what a full KV cache would."""
        if self._scheduler.running:
            self._scheduler.preempt_newest()

    def reset(self) -> None:
        """Drops every request, from whatever state an interruption left. Only the counters are kept."""
        self.runner.drain()
        self._in_flight.clear()
        self._scheduler.clear()
        self._unfinished.clear()
        self._owed_prompt_logprobs.clear()

    def reset_prefix_cache(self, preempt: bool) -> bool:
        """False, with nothing done, if requests are running and may not be preempted."""
        if self._scheduler.running and not preempt:
            return False
        self.runner.drain()
        self._in_flight.clear()
        self._restart_requests()
        return True

    def update_weights(self, files: WeightFiles, writes: bool = True) -> WeightsIdentity | None:
        """As `WeightUpdater.update`. A request that is open goes on with the new weights, and computes all anew."""
        if self.fatal_error:
            raise self.fatal_error
        if writes:
            self.reset_prefix_cache(preempt=True)
        if isinstance(self.runner, Driver):
            self.runner.announce_update(files, writes)
        try:
            return self._weight_updater.update(files, writes)
        except EngineError as error:
            self._fatal_error = error
            raise

    def load_lora(self, lora_id: int, path: str, param: str) -> str:
        """Gives its digest."""
        self._loaded_loras[lora_id] = lora = self.loras.read(path, param)
        return lora.digest

    def add_lora(self, lora_id: int, factors: Mapping[str, tuple[NDArray[Any], NDArray[Any]]], digest: str) -> None:
        """One that some core of this model has read."""
        tensors = {name: (torch.from_numpy(down), torch.from_numpy(up)) for name, (down, up) in factors.items()}
        self._loaded_loras[lora_id] = LoRAAdapter(tensors, digest)

    def unload_lora(self, lora_id: int) -> None:
        """Requests that are already prepared keep it."""
        del self._loaded_loras[lora_id]

    def stats(self) -> Stats:
        running, waiting = list(self._scheduler.running), self._scheduler.waiting.snapshot()
        pool, window = self._kv_cache_manager.block_pool, self._kv_cache_manager.window
        return Stats(
            running=len(running),
            waiting=len(waiting),
            deferred=sum(map(self._scheduler.is_deferred, waiting)),
            running_loras=self._lora_ids(running),
            waiting_loras=self._lora_ids(waiting),
            pending_prompt_tokens=sum(max(0, len(each.prompt_token_ids) - each.prefilled_tokens) for each in running),
            used_blocks=pool.used,
            total_blocks=pool.size,
            window=window.stats() if window else None,
            kv_cache_bytes=Blocks(pool.used, window.pool.used if window else 0).total(self._block_bytes),
            counters=replace(self._counters),
            current_step_seconds=time.monotonic() - self._step_began_at if self.has_work else 0.0,
            steps_by_tokens=dict(self._steps_by_tokens),
            acceptance=self.drafting.acceptance() if self.drafting else None,
            drafting=self.drafting.stats() if self.drafting else None,
        )

    def graph_report(self) -> dict[str, Any]:
        report = self.runner.report()
        return {
            "device": self.runner.backend.device.type,
            "async_depth": self._depth,
            "overlapped_steps": self._counters.overlapped_steps,
            "drafting": self.drafting.stats().as_dict() if self.drafting else None,
            **report,
            "ranks": self._ranks.reports(report),
        }

    def status(self) -> CoreStatus:
        return CoreStatus(self.stats(), self.graph_report())

    def close(self) -> None:
        """Any thread may call this. It waits for the running kernel only."""
        self._fatal_error = self.fatal_error or EngineError("The engine is closed.")
        self._ranks.close()
        self.runner.backend.close()

    def _lora_ids(self, requests: list[Request]) -> list[int]:
        used = {request.lora for request in requests}
        return [lora_id for lora_id, lora in self._loaded_loras.copy().items() if lora in used]

    def _has_room(self) -> bool:
        return len(self._in_flight) < self._depth and not (self._in_flight and self._in_flight[-1].awaited)

    def _launch(self, step: _InFlight, ahead: PendingStep | None) -> PendingStep:
        if not has_grammars(step.scheduled_reqs):
            pending = self.runner.execute_model(step.scheduler_output)
            self._count_step(step.scheduled_reqs, ahead)
            return pending
        grammars = StepGrammars(self.runner, step.scheduler_output, step.scheduled_reqs, self._counters)
        hooks = grammars.hooks()
        step.awaited |= grammars.waits_for_drafter

        def before_sampling() -> RowWrites:
            # Now, as the masks wait for the step ahead while this one's pass runs.
            self._count_step(step.scheduled_reqs, ahead)
            return hooks[Phase.SAMPLING]()

        pending = self.runner.execute_model(step.scheduler_output, hooks | {Phase.SAMPLING: before_sampling})
        for request in grammars.abandoned:
            self._scheduler.preempt(request)
        return pending

    def _count_step(self, scheduled_reqs: list[ScheduledRequest], ahead: PendingStep | None) -> None:
        self._counters.overlapped_steps += ahead is not None and not ahead.finished()
        self._counters.steps += 1
        self._counters.batched_steps += len(scheduled_reqs) > 1

    def _settle_oldest(self) -> list[EngineCoreOutput]:
        step = self._in_flight[0]
        assert step.pending is not None
        waits = not step.pending.finished()
        try:
            outcomes = step.pending.wait()
        except Exception as error:
            return self._recover(step, error)
        if self.fatal_error:  # An all-gather on a GPU that was aborted meanwhile has ended with wrong rows.
            raise self.fatal_error
        self._in_flight.popleft()
        self._failures_in_a_row = 0
        self._time_step(step, outcomes, waits)
        if self.drafting:
            self.drafting.settle(step.scheduler_output, step.scheduled_reqs, outcomes)
        counters, outputs = self._counters, []
        before = counters.computed_prompt_tokens + counters.generation_tokens
        for scheduled, outcome in zip(step.scheduled_reqs, outcomes, strict=True):
            if not self._scheduler.is_current(scheduled.running):
                continue
            request = scheduled.running.request
            if outcome.aux_hidden_states is not None:
                request.aux_hidden_states.append(outcome.aux_hidden_states)
            if wanted := scheduled.prompt_logprobs:
                request.add_prompt_logprobs(wanted.start, outcome.prompt_logprobs)
                counters.prompt_logprob_tokens += len(outcome.prompt_logprobs)
            if wanted and len(outcome.prompt_logprobs) < len(wanted):
                outputs.append(self._fail(request, EngineError(_NOT_FINITE)))
            elif scheduled.samples:
                outputs.append(self._take_tokens(scheduled, outcome))
            else:
                self._scheduler.update_from_output(scheduled)
        if tokens := counters.computed_prompt_tokens + counters.generation_tokens - before:
            self._steps_by_tokens[1 << (tokens - 1).bit_length()] += 1
        return outputs

    def _time_step(self, step: _InFlight, outcomes: list[Outcome], waited: bool) -> None:
        """If the host came late for this result or for the one before, it knows only an upper bound."""
        now, began = time.monotonic(), max(step.queued_at, self._result_at)
        if self.chunk_sizer:
            exact = waited and began >= self._step_began_at
            self.chunk_sizer.settle(step.scheduler_output, step.scheduled_reqs, outcomes, now - began, exact)
        self._step_began_at = now
        if waited:
            self._result_at = now

    def _take_tokens(self, scheduled: ScheduledRequest, outcome: Outcome) -> EngineCoreOutput:
        request = scheduled.running.request
        taken = request.stop_checker.extend([token.id for token in outcome.tokens])
        if outcome.broken and taken.finish_reason is None:
            position = len(request.token_ids) - len(request.prompt_token_ids) + len(outcome.tokens)
            dead_end = request.matcher.dead_end(position) if request.matcher else None
            return self._fail(request, dead_end or EngineError(_NOT_FINITE))
        kept = len(taken.token_ids)
        request.token_ids += taken.token_ids
        self._counters.generation_tokens += kept
        if self.drafting and outcome.drafted:
            # Drafts that lie past the reply's end were neither right nor wrong.
            drafted = min(outcome.drafted, kept) if taken.finish_reason else outcome.drafted
            accepted = min(outcome.accepted, kept)
            self.drafting.count(drafted, accepted, outcome.looked_up, request.grammar is not None)
            if drafted and (metrics := request.spec_decode_metrics):
                metrics.observe(drafted, accepted, self.options.per_request_spec_decode_metrics == "detailed")
        self._scheduler.update_from_output(scheduled)
        return self._output(request, taken, outcome)

    def _output(self, request: Request, taken: Taken, outcome: Outcome) -> EngineCoreOutput:
        if request.first_token_at is None:
            request.first_token_at = time.monotonic()
        output = EngineCoreOutput(
            request.id,
            request.index,
            taken.token_ids,
            taken.text,
            taken.finish_reason,
            taken.stop_reason,
            request.cached_tokens,
        )
        if request.params.logprobs is not None:
            logprobs: ReplyLogprobs = FlatLogprobs(request.params.logprobs, self.tokenizer.token_text)
            for token in outcome.tokens[: len(taken.token_ids)]:
                logprobs.add(*token)
            output.logprobs = logprobs.packed()
        if request.prompt_logprobs is not None and request.id in self._owed_prompt_logprobs:
            self._owed_prompt_logprobs.remove(request.id)
            output.prompt_logprobs = request.prompt_logprobs.packed()
        if taken.finish_reason:
            assert request.first_scheduled_at is not None
            output.stats = ChoiceStats(
                request.first_scheduled_at - request.arrived_at,
                request.first_token_at - request.first_scheduled_at,
                time.monotonic() - request.first_token_at,
                request.preemptions,
            )
            output.spec_decode_metrics = request.spec_decode_metrics
            if request.aux_hidden_states:
                output.aux_hidden_states = np.concatenate(request.aux_hidden_states)
            self._scheduler.note_reply(request)
            self._finish(request)
        return output

    def _fail(self, request: Request, error: EngineError | RequestError) -> EngineCoreOutput:
        self._finish(request)
        return EngineCoreOutput(request.id, request.index, [], error=Failure.of(error))

    def _finish(self, request: Request) -> None:
        self._scheduler.remove(request)
        (choices := self._unfinished[request.id]).remove(request)
        if not choices:
            del self._unfinished[request.id]
            self._owed_prompt_logprobs.discard(request.id)

    def _recover(self, failed: _InFlight, error: Exception) -> list[EngineCoreOutput]:
        """Nothing on the device can be trusted, so the other requests start again from their settled tokens."""
        if self.fatal_error:
            raise self.fatal_error from None
        _log.error("A step failed.", exc_info=error)
        self._counters.failed_steps += 1
        self._failures_in_a_row += 1
        self.runner.drain()
        if self.fatal_error:  # Ranks cannot find their way back into step.
            raise self.fatal_error from None
        self._in_flight.clear()
        cause = public_cause(error)
        if self._failures_in_a_row == FAILURES_BEFORE_GIVING_UP:
            self._fatal_error = EngineError(
                f"The engine has stopped after {FAILURES_BEFORE_GIVING_UP} failed steps in a row. The last: {cause}"
            )
        outputs = [
            self._fail(running.request, EngineError(f"A step of this request failed: {cause}"))
            for running in (*(scheduled.running for scheduled in failed.scheduled_reqs), *failed.encoding)
            if self._scheduler.is_current(running)
        ]
        self._restart_requests()
        return outputs

    def _restart_requests(self) -> None:
        while self._scheduler.running:
            self._scheduler.preempt_newest()
        self._scheduler.reset_prefix_cache()
