"""Decides which requests run in each step, and with how many tokens: continuous batching with chunked prefill.

It plans from upper bounds, as the step before may still be running. The device works out the exact lengths.
"""

import heapq
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from surefoot.graphs.key import Batch, Entry
from surefoot.graphs.limits import Capacity
from surefoot.ops.lookup import NO_LOOKUP, LookupOrder
from surefoot.runner.io import NewRequestData, SchedulerOutput
from surefoot.scheduler.chunk_sizer import SHORT_PROMPT, Chunk, ChunkSizer
from surefoot.scheduler.drafting import Drafting
from surefoot.scheduler.encoder_cache import EncoderTraits
from surefoot.scheduler.encoder_scheduler import EncoderScheduler
from surefoot.scheduler.kv_cache_manager import KVCacheManager
from surefoot.scheduler.lora_slots import LoRASlots
from surefoot.scheduler.plan import PartialPlan, Plan
from surefoot.scheduler.reply_cache import ReplyCacheManager
from surefoot.scheduler.request import Request, RunningRequest, ScheduledRequest
from surefoot.scheduler.request_queue import RequestQueue, sort_key
from surefoot.scheduler.stats import Counters

# The host copies and hashes a prompt to admit it, cached or not. A step admits no more once it has done so many tokens.
ADMITTED_TOKENS = 1 << 16
# How far down the queue it looks for short prompts that may pass a long one.
_PASSING_REQUESTS = 32


class Scheduler:
    def __init__(
        self,
        capacity: Capacity,
        kv_cache_manager: KVCacheManager,
        counters: Counters,
        drafting: Drafting | None,
        chunk_sizer: ChunkSizer | None,
        longest_chunk: int,
        encoders: Mapping[str, EncoderTraits],
    ) -> None:
        self._chunk_sizer = chunk_sizer
        self._longest_chunk = longest_chunk or capacity.max_num_batched_tokens
        self._kv_cache_manager = kv_cache_manager
        self._encoders = EncoderScheduler(encoders, kv_cache_manager, capacity.max_num_batched_tokens, chunk_sizer)
        self._capacity = capacity
        self._counters = counters
        self._drafting = drafting
        self._lora_slots = LoRASlots(capacity.max_loras)
        self._reply_cache = ReplyCacheManager(
            drafting.lookup.settings.cached_tokens if drafting and drafting.lookup else 0
        )
        self._latest_entries: tuple[list[Entry], LookupOrder] = [], NO_LOOKUP
        self._latest_batch = Batch.of([])
        self._serials = itertools.count(1)
        self.clear()

    def add(self, request: Request) -> None:
        request.serial = next(self._serials)
        self.waiting.add(request)

    def schedule(self) -> Plan | None:
        drafting = self._drafting
        draft_room = drafting.room(len(self.running)) if drafting else 0
        sizer, tokens = self._chunk_sizer, self._capacity.max_num_batched_tokens
        step = PartialPlan(tokens, drafting.to_verify(draft_room) if drafting else 0, draft_room)
        if sizer:
            self._budget_prefill(sizer, step)
        self._schedule_running(step)
        if self._free_rows and self.waiting:
            self._admit_waiting(step)
        if not (step.scheduled_reqs or step.encoder_inputs or step.new_requests):
            return None
        is_slow = bool(sizer and step.chunks and not step.prefill_budget and sizer.is_slow(step.chunks))
        output = self._output(step)
        if sizer:
            sizer.note_plan(output)
        return Plan(output, step.scheduled_reqs, step.encoding, is_slow)

    def is_current(self, running: RunningRequest) -> bool:
        """False if the request has ended or been preempted since, so that its result must be dropped."""
        return self.running.get(running.request) is running

    def update_from_output(self, scheduled: ScheduledRequest) -> None:
        """Call once the step's tokens have been added to the request."""
        running, request = scheduled.running, scheduled.running.request
        running.tokens_in_flight -= scheduled.tokens
        running.samples_in_flight -= scheduled.samples
        running.computed = len(request.token_ids) - 1 if scheduled.samples else running.computed + scheduled.tokens
        self._kv_cache_manager.settle(request, running.computed, running.computed - running.drafter_lag)
        if scheduled.prefill:
            prefilled = max(request.prefilled_tokens, min(running.computed, len(request.prompt_token_ids)))
            self._counters.computed_prompt_tokens += prefilled - request.prefilled_tokens
            request.prefilled_tokens = prefilled

    def is_deferred(self, request: Request) -> bool:
        """Whether it waits for more than room in the batch and the KV cache. Any thread may ask."""
        return not self._lora_slots.has_room_for(request.lora) or bool(request.grammar and request.grammar.is_slow)

    def note_reply(self, request: Request) -> None:
        """Call when it is complete, before `remove`. Later requests may get drafts from it."""
        if self._drafting:
            self._drafting.finish(running := self.running[request])
            self._reply_cache.add(running)

    def remove(self, request: Request) -> None:
        self.waiting.discard(request)
        if (running := self.running.pop(request, None)) is None:
            return
        self._kv_cache_manager.free(request)
        self._lora_slots.release(request.lora)
        self._encoders.remove(running)
        heapq.heappush(self._free_rows, running.row)
        self._is_full = False

    def preempt(self, request: Request) -> None:
        self.remove(request)
        self.waiting.add(request)
        request.preemptions += 1
        self._counters.preemptions += 1

    def preempt_newest(self) -> None:
        """Of those with the highest number for a priority."""
        self.preempt(next(reversed(self.running)))

    def reset_prefix_cache(self) -> None:
        """Forgets what the device holds, LoRAs and replies too. No request may be running."""
        self._kv_cache_manager.reset_prefix_cache()
        self._lora_slots.clear()
        self._reply_cache.clear()
        self._encoders.clear()

    def clear(self) -> None:
        """Drops every request too."""
        self.reset_prefix_cache()
        self._free_rows = list(range(self._capacity.max_num_seqs))
        self._is_full = False  # Whether an admission has failed since a request last left.
        self._crowded_out: tuple[RunningRequest, int] | None = None  # With the tokens of its unsplit feature.
        self.waiting: RequestQueue = RequestQueue()
        self.running: dict[Request, RunningRequest] = {}  # In the order of `sort_key`.

    def _budget_prefill(self, sizer: ChunkSizer, step: PartialPlan) -> None:
        everyone = self.running.values()
        prompts = {each.request: Chunk.rest_of(each) for each in everyone if each.next_position < each.prefill_len}
        if not prompts and not (self._free_rows and self.waiting):
            return
        step.decodes = {each for each in everyone if each.request not in prompts and each.has_tokens_left}
        if behind := list(itertools.dropwhile(lambda request: not sizer.holds_up(prompts[request]), prompts)):
            step.passing = {request: prompts[request] for request in behind if prompts[request].is_short}
            step.passing |= itertools.islice(self._short_waiting(), 0 if self._is_full else len(self._free_rows))
            if step.decodes and not sizer.dictated:
                step.draft_room = min(step.draft_room, sizer.most_drafts(len(step.decodes)))
                step.num_drafts = min(step.num_drafts, step.draft_room)
        elif not sizer.dictated and self._is_burst(prompts, step):
            return
        positions = sorted(each.next_position for each in step.decodes)
        step.prefill_budget = sizer.budget(positions, next(iter(prompts.values()), None), list(step.passing.values()))

    def _is_burst(self, prompts: Iterable[Request], step: PartialPlan) -> bool:
        """Whether the step's prompts are short and came before any stream began. Cutting them costs throughput."""
        began = min((each.request.first_token_at or math.inf for each in step.decodes), default=math.inf)
        tokens = 0
        for request in itertools.chain(prompts, itertools.islice(self.waiting, len(self._free_rows))):
            length = len(request.token_ids) - request.cached_tokens
            if length > SHORT_PROMPT or request.mm_features or request.arrived_at > began:
                return False
            if request not in self.running and (tokens := tokens + length) >= step.token_budget:
                break
        return True

    def _short_waiting(self) -> Iterator[tuple[Request, Chunk]]:
        """Not the choices that wait for the prefill of another."""
        prefilling = self._prompts_being_cached()
        for request in filter(_could_sample, itertools.islice(self.waiting, _PASSING_REQUESTS)):
            if id(request.prompt_hashes) not in prefilling:
                cached = self._kv_cache_manager.get_computed_blocks(request).length
                work = self._encoders.work_after(request, cached)
                chunk = Chunk(cached, len(request.token_ids) - cached, bool(request.missing_prompt_logprobs), work)
                if chunk.is_short:
                    yield request, chunk

    def _prompts_being_cached(self) -> set[int]:
        return {id(each.prompt_hashes) for each in self.running if self._kv_cache_manager.will_cache_prompt(each)}

    def _schedule_running(self, step: PartialPlan) -> None:
        """An unsplit feature that found no room has it kept, or it would wait for all the streams ahead to end."""
        kept_for, kept = self._crowded_out or (None, 0)
        self._crowded_out = None
        if kept_for and self.is_current(kept_for):
            step.token_budget -= kept
        for running in list(self.running.values()):
            if running is kept_for:
                step.token_budget += kept
                step.decodes.clear()
            if step.token_budget > 0 and running.request in self.running:
                self._schedule_request(running, step)

    def _chunk_end(self, running: RunningRequest, step: PartialPlan) -> int:
        request, rest = running.request, Chunk.rest_of(running)._replace(encoder_work=0)
        due = self._kv_cache_manager.max_chunk_end(request, running.prefill_len)
        if running.unencoded:
            reach = rest.start + min(step.prefill_tokens(request), self._longest_chunk)
            due = min(due, self._encoders.schedule(running, reach, step))
        tokens = most = min(due - rest.start, step.prefill_tokens(request), self._longest_chunk)
        if most and step.prefill_budget:
            tokens = step.prefill_budget.take(rest._replace(tokens=most), request in step.passing)
            self._counters.shortened_chunks += tokens < most
        if tokens and (feature := self._unsplit_around(request, rest.start + tokens)):
            if feature.start > rest.start:
                tokens = feature.start - rest.start
            # One that the chunk begins with goes whole, however long that takes.
            elif (tokens := feature.stop - rest.start) > step.token_budget:
                self._crowded_out, tokens = self._crowded_out or (running, tokens), 0
        step.chunks.append(rest._replace(tokens=tokens))
        return rest.start + tokens

    def _unsplit_around(self, request: Request, boundary: int) -> range | None:
        """The feature that forbids a chunk to end there. A prefix hit may, as its keys have seen all of the feature."""
        return request.feature_around(boundary) if self._capacity.unsplit_tokens else None

    def _schedule_request(self, running: RunningRequest, step: PartialPlan) -> None:
        request, start = running.request, running.next_position
        step.decodes.discard(running)
        if prefill := start < running.prefill_len:
            if (end := self._chunk_end(running, step)) == start:
                return
        elif running.has_tokens_left:
            end = start + min(1 + step.num_drafts, step.token_budget)
            if request.grammar and request.grammar.is_slow:
                if running.samples_in_flight or not request.grammar.has_mask(request.token_ids):
                    return
                end = start + 1
        else:
            return
        needed = feature.stop if prefill and (feature := self._unsplit_around(request, start + 1)) else start + 1
        while (num_slots := self._kv_cache_manager.allocate_slots(request, needed, end)) is None:
            if self._kv_cache_manager.will_release(request, start):
                return  # It waits for its step in flight. Alone in a small cache, it would preempt itself for ever.
            self.preempt_newest()
            step.preempted = True
            if request not in self.running:
                return
        if prefill:
            end, missing = min(end, num_slots), request.missing_prompt_logprobs
            end = feature.start if (feature := self._unsplit_around(request, end)) else end
            prompt_logprobs = range(max(start, missing.start), min(end, missing.stop))
            scheduled = ScheduledRequest(running, end - start, True, end == running.prefill_len, prompt_logprobs)
            step.has_prompt_logprobs |= bool(prompt_logprobs)
            self._counters.chunked_prefills += not scheduled.samples
        else:
            scheduled = ScheduledRequest(running, end - start, prefill=False, samples=True)
        running.num_slots = num_slots
        running.tokens_in_flight += scheduled.tokens
        running.samples_in_flight += scheduled.samples
        step.token_budget -= scheduled.tokens
        step.scheduled_reqs.append(scheduled)

    def _admit_waiting(self, step: PartialPlan) -> None:
        """A choice lets another finish the prefill that both need: one of its prompt, or one that computes the prompt
        logprobs of the same context. A row is kept free for it.
        """
        prefilling = self._prompts_being_cached()
        kept_rows = tokens = 0
        passing = [request for request in step.passing if request not in self.running]
        others = (request for request in self.waiting if request not in step.passing and _could_sample(request))
        for request in itertools.chain(passing, others):
            if step.prefill_tokens(request) <= 0 or step.preempted:
                return
            if tokens >= ADMITTED_TOKENS or len(self._free_rows) <= kept_rows:
                return
            if id(request.prompt_hashes) in prefilling or self._waits_for_prompt_logprobs(request):
                kept_rows += 1
                continue
            if (running := self._admit(request, step)) is None:
                self._is_full = True
                return
            self._schedule_request(running, step)
            tokens += running.prefill_len
            if self._kv_cache_manager.will_cache_prompt(request):
                prefilling.add(id(request.prompt_hashes))

    def _waits_for_prompt_logprobs(self, request: Request) -> bool:
        manager = self._kv_cache_manager
        return bool(request.missing_prompt_logprobs) and any(
            manager.will_cache_prompt_logprobs_for(each, request) for each in self.running
        )

    def _admit(self, request: Request, step: PartialPlan) -> RunningRequest | None:
        # Nobody overtakes it, or a run of requests for the loaded LoRAs would keep it waiting for ever.
        if not self._lora_slots.has_room_for(request.lora):
            return None
        hit = self._kv_cache_manager.get_computed_blocks(request)
        if not self._kv_cache_manager.admit(request, self._free_rows[0], hit):
            return None
        owner = self._reply_cache.owner(request.cache_salt)
        running = RunningRequest(request, heapq.heappop(self._free_rows), len(request.token_ids), hit.length, owner)
        running.drafter_lag = hit.length - hit.drafter_length
        if self._drafting:
            self._drafting.admit(running)
        self._encoders.admit(running)
        request.aux_hidden_states.clear()
        self.waiting.discard(request)
        overtakes = self.running and sort_key(request) < sort_key(next(reversed(self.running)))
        self.running[request] = running
        if overtakes:
            self.running = {each: self.running[each] for each in sorted(self.running, key=sort_key)}
        running.lora_slot = self._lora_slots.hold(request.lora, step.lora_loads)
        contents = request.row_contents(self._capacity.vocab_size, running.lora_slot, owner)
        step.new_requests.append(NewRequestData(running.row, hit.length, hit.drafter_length, contents))
        if request.first_scheduled_at is None:
            request.first_scheduled_at = time.monotonic()
            request.cached_tokens = request.prefilled_tokens = hit.length
            self._counters.prefix_cache_queries += running.prefill_len * self._kv_cache_manager.enable_prefix_caching
            self._counters.prefix_cache_hits += hit.length
        return running

    def _output(self, step: PartialPlan) -> SchedulerOutput:
        scheduled_reqs = step.scheduled_reqs
        spans = step.put_prompt_logprobs_first() if step.has_prompt_logprobs else []
        drafts, lookup, sizer = None, NO_LOOKUP, self._chunk_sizer
        if self._drafting and scheduled_reqs:
            catch_up = sizer.most_catch_up() if sizer and self._drafting.model else None
            drafts, lookup = self._drafting.order(scheduled_reqs, step.draft_room, catch_up)
        entries = [
            Entry(running.row, tokens, running.num_slots, prefill, samples)
            for running, tokens, prefill, samples, _ in scheduled_reqs
        ]
        # Most decode steps are planned as the last was, and numpy is slow once the weights have swept the caches.
        if (entries, lookup) != self._latest_entries:
            self._latest_entries, self._latest_batch = (entries, lookup), Batch.of(entries, lookup)
        batch = self._latest_batch
        if self._capacity.max_loras and any(scheduled.running.request.lora for scheduled in scheduled_reqs):
            batch = replace(batch, has_lora=True)
        updates = self._kv_cache_manager.take_updates()
        return SchedulerOutput(
            batch=batch,
            new_requests=step.new_requests,
            new_blocks=updates.new_blocks,
            drafts=drafts,
            restores=updates.restores,
            saves=updates.saves,
            prompt_logprobs=spans,
            lora_loads=step.lora_loads,
            encoder_inputs=step.encoder_inputs,
            finished_replies=self._reply_cache.take_finished(),
        )


def _could_sample(request: Request) -> bool:
    return not (request.grammar and request.grammar.is_slow) or request.grammar.has_mask(request.token_ids)
