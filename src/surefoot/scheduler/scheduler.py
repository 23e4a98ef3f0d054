"""Decides which requests run in each step, and gives them rows and cache blocks.

It plans from upper bounds, as the step before may still be running. The device works out the exact lengths.
"""

import heapq
import itertools
import time
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from surefoot.backends.request_table import RowContents, RowOptions
from surefoot.graphs.key import Batch, Entry
from surefoot.graphs.limits import Capacity
from surefoot.multimodal.inputs import MultiModalFeature
from surefoot.ops.input_batch import NO_SLOT
from surefoot.runner.io import (
    EncoderInput,
    LoRALoad,
    NewBlocks,
    NewRequestData,
    PromptLogprobsSpan,
    SchedulerOutput,
    StateCopy,
)
from surefoot.scheduler.block_pool import BlockPool, extend_block_hashes
from surefoot.scheduler.drafting import Drafting
from surefoot.scheduler.kv_cache_manager import Snapshots
from surefoot.scheduler.lora_slots import LoRASlots
from surefoot.scheduler.request import Request, RunningRequest, ScheduledRequest
from surefoot.scheduler.stats import Counters

# The host copies and hashes a prompt to admit it, cached or not. A step admits no more once it has done so many tokens.
ADMITTED_TOKENS = 1 << 16


def rank(request: Request) -> tuple[int, int]:
    return request.priority, request.serial


class RequestQueue:
    def __init__(self) -> None:
        self._requests: list[Request] = []

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        """Requests may come and go meanwhile."""
        place = 0
        while place < len(self._requests):
            yield (request := self._requests[place])
            place = bisect_right(self._requests, rank(request), key=rank)

    def add(self, request: Request) -> None:
        insort(self._requests, request, key=rank)

    def discard(self, request: Request) -> None:
        place = bisect_left(self._requests, rank(request), key=rank)
        if self._requests[place : place + 1] == [request]:
            del self._requests[place]


@dataclass
class _Planning:
    """The step that is being put together."""

    budget: int
    scheduled_reqs: list[ScheduledRequest] = field(default_factory=list)
    new_requests: list[NewRequestData] = field(default_factory=list)
    new_blocks: list[NewBlocks] = field(default_factory=list)
    restores: list[StateCopy] = field(default_factory=list)
    to_save: list[tuple[bytes, int]] = field(default_factory=list)  # A block's hash, and the row that reaches its end.
    lora_loads: list[LoRALoad] = field(default_factory=list)
    encoder_inputs: list[EncoderInput] = field(default_factory=list)
    scores: bool = False
    preempted: bool = False


class Scheduler:
    def __init__(
        self,
        capacity: Capacity,
        pool: BlockPool,
        counters: Counters,
        drafting: Drafting | None,
        draft_lookahead: int,
        prefix_caching: bool,
    ) -> None:
        self._capacity = capacity
        self._pool = pool
        self._counters = counters
        self._drafting = drafting
        self._draft_lookahead = draft_lookahead
        self._prefix_caching = prefix_caching
        self._snapshots = Snapshots(range(capacity.max_num_seqs, capacity.max_num_seqs + capacity.num_snapshots))
        self._lora_slots = LoRASlots(capacity.max_loras)
        self._serials = itertools.count(1)
        self.clear()

    def clear(self) -> None:
        self.forget_prefixes()
        self._free_rows = list(range(self._capacity.max_num_seqs))
        self.waiting = RequestQueue()
        self.running: dict[Request, RunningRequest] = {}  # In the order of their ranks.

    def forget_prefixes(self) -> None:
        """No request may be running."""
        self._pool.clear()
        self._snapshots.clear()
        self._lora_slots.clear()

    def add(self, request: Request) -> None:
        request.serial = next(self._serials)
        self.waiting.add(request)

    def remove(self, request: Request) -> None:
        self.waiting.discard(request)
        if (running := self.running.pop(request, None)) is None:
            return
        # A step in flight may still use both, but the stream runs it before anything of their next owner's.
        self._pool.release(running.blocks)
        self._lora_slots.release(request.lora)
        heapq.heappush(self._free_rows, running.row)
        if not self.running:
            self._pool.check_nothing_held()

    def preempt_newest(self) -> None:
        """Of those with the highest number for a priority."""
        self.preempt(next(reversed(self.running)))

    def preempt(self, request: Request) -> None:
        self.remove(request)
        self.waiting.add(request)
        self._counters.preemptions += 1

    def is_current(self, scheduled: ScheduledRequest) -> bool:
        """False if the request has ended or been preempted since, so that the turn's result must be dropped."""
        return self.running.get(scheduled.running.request) is scheduled.running

    def schedule(self) -> tuple[SchedulerOutput, list[ScheduledRequest]] | None:
        step = _Planning(self._capacity.max_num_batched_tokens)
        # In a crowd everyone verifies fewer drafts, rather than some sitting the step out.
        room = max(0, min(self._capacity.num_drafts, step.budget // max(1, len(self.running)) - 1))
        num_drafts = self._drafting.to_verify(room) if self._drafting else 0
        for running in list(self.running.values()):
            if step.budget > 0 and running.request in self.running:
                self._schedule_request(running, num_drafts, step)
        if step.budget > 0 and not step.preempted and self._free_rows and self.waiting:
            self._admit_waiting(num_drafts, step)
        if not step.scheduled_reqs:
            return None
        spans = _put_scored_first(step.scheduled_reqs) if step.scores else []
        block_size = self._capacity.block_size
        entries = [
            Entry(
                scheduled.running.row,
                scheduled.tokens,
                len(scheduled.running.blocks) * block_size,
                scheduled.prefill,
                scheduled.samples,
            )
            for scheduled in step.scheduled_reqs
        ]
        # Only now, so that no request of this step starts from a snapshot that the step has yet to make.
        saves = [StateCopy(self._snapshots.claim(block_hash), row) for block_hash, row in step.to_save]
        drafts = self._drafting.order(step.scheduled_reqs, room) if self._drafting else None
        batch = Batch.of(entries)
        if self._capacity.max_loras and any(scheduled.running.request.lora for scheduled in step.scheduled_reqs):
            batch = replace(batch, adapted=True)
        scheduler_output = SchedulerOutput(
            batch,
            step.new_requests,
            step.new_blocks,
            drafts,
            step.restores,
            saves,
            spans,
            step.lora_loads,
            step.encoder_inputs,
        )
        return scheduler_output, step.scheduled_reqs

    def update_from_output(self, scheduled: ScheduledRequest) -> None:
        """Call once the turn's tokens have been added to its request."""
        running, token_ids = scheduled.running, scheduled.running.request.token_ids
        running.tokens_in_flight -= scheduled.tokens
        running.samples_in_flight -= scheduled.samples
        running.computed = len(token_ids) - 1 if scheduled.samples else running.computed + scheduled.tokens
        full_blocks = running.computed // self._capacity.block_size
        if self._prefix_caching and full_blocks > running.published_blocks:
            self._extend_hashes(running.request)
            for index in range(running.published_blocks, full_blocks):
                self._pool.publish(running.blocks[index], running.request.block_hashes[index])
            running.published_blocks = full_blocks
        if (
            drafted_blocks := (running.computed - running.drafter_lag) // self._capacity.block_size
        ) > running.drafted_blocks:
            self._pool.drafted.update(running.blocks[running.drafted_blocks : drafted_blocks])
            running.drafted_blocks = drafted_blocks

    def _schedule_request(self, running: RunningRequest, num_drafts: int, step: _Planning) -> None:
        request = running.request
        start = running.computed + running.tokens_in_flight
        if start < running.prefill_len:
            tokens = min((running.snapshots_due or [running.prefill_len])[-1] - start, step.budget)
            scored = range(max(start, request.unscored.start), min(start + tokens, request.unscored.stop))
            scheduled = ScheduledRequest(
                running, tokens, prefill=True, samples=start + tokens == running.prefill_len, scored=scored
            )
            step.scores |= bool(scored)
            self._counters.chunked_prefills += not scheduled.samples
        elif len(request.token_ids) + running.samples_in_flight < request.max_len:
            if request.guide and request.guide.is_slow:
                if running.samples_in_flight or not request.guide.has_mask(request.token_ids):
                    return
                num_drafts = 0
            scheduled = ScheduledRequest(running, min(1 + num_drafts, step.budget), prefill=False, samples=True)
        else:
            return
        if not self._reserve(running, start + 1, start + scheduled.tokens, step):
            return
        if running.snapshots_due[-1:] == [start + scheduled.tokens]:
            blocks = running.snapshots_due.pop() // self._capacity.block_size
            step.to_save.append((request.block_hashes[blocks - 1], running.row))
        while running.unencoded and running.unencoded[-1].positions.start < start + scheduled.tokens:
            step.encoder_inputs.append(self._encoding(running, window := running.unencoded.pop()))
            # The encoder takes a window whole, so its cached tokens count, or a step could have dozens of windows.
            step.budget -= max(0, start - window.positions.start)
        running.tokens_in_flight += scheduled.tokens
        running.samples_in_flight += scheduled.samples
        step.budget -= scheduled.tokens
        step.scheduled_reqs.append(scheduled)

    def _encoding(self, running: RunningRequest, window: MultiModalFeature) -> EncoderInput:
        """A request has blocks for its whole prompt, so all of a window is stored when a chunk first reaches it."""
        positions, size = np.array(window.positions, np.int32), self._capacity.block_size
        slots = np.array(running.blocks, np.int32)[positions // size] * size + positions % size
        slots[positions < running.computed] = NO_SLOT
        key = f"{window.digest.hex()}:{running.request.cache_salt}" if self._prefix_caching else None
        return EncoderInput(window.features, slots, key)

    def _reserve(self, running: RunningRequest, needed_slots: int, wanted_slots: int, step: _Planning) -> bool:
        """Preempts for the slots that are needed, but not for those that only drafts and the drafter want."""
        if wanted_slots + self._draft_lookahead <= len(running.blocks) * self._capacity.block_size:
            return True
        last_slot = running.request.max_len - 1  # The last token is never computed.
        needed = self._capacity.blocks_for(min(needed_slots, last_slot)) - len(running.blocks)
        wanted = self._capacity.blocks_for(min(wanted_slots, last_slot) + self._draft_lookahead) - len(running.blocks)
        while needed > self._pool.free:
            self.preempt_newest()
            step.preempted = True
            if running.request not in self.running:
                return False
        if blocks := self._pool.allocate(min(wanted, self._pool.free)):
            step.new_blocks.append(NewBlocks(running.row, len(running.blocks), np.array(blocks, np.int32)))
            running.blocks += blocks
        return True

    def _admit_waiting(self, num_drafts: int, step: _Planning) -> None:
        """A choice lets another of its prompt finish the prefill that both need. A row is kept free for it."""
        prefilling = {
            id(request.prompt_hashes) for request, running in self.running.items() if self._has_unshared(running)
        }
        kept_rows = tokens = 0
        for request in filter(_could_sample, self.waiting):
            if step.budget <= 0 or step.preempted or tokens >= ADMITTED_TOKENS or len(self._free_rows) <= kept_rows:
                return
            if id(request.prompt_hashes) in prefilling:
                kept_rows += 1
                continue
            if (running := self._admit(request, step)) is None:
                return
            self._schedule_request(running, num_drafts, step)
            tokens += running.prefill_len
            if self._has_unshared(running):
                prefilling.add(id(request.prompt_hashes))

    def _has_unshared(self, running: RunningRequest) -> bool:
        """Whether it has yet to publish blocks of its prompt that another choice could use."""
        shareable = (len(running.request.prompt_token_ids) - 1) // self._capacity.block_size
        return self._prefix_caching and running.published_blocks < shareable

    def _admit(self, request: Request, step: _Planning) -> RunningRequest | None:
        # Nobody overtakes it, or a stream of requests for the loaded adapters would keep it waiting for ever.
        if not self._lora_slots.has_room_for(request.lora):
            return None
        length = len(request.token_ids)
        cached_blocks = found = self._cached_prefix(request)
        if self._capacity.num_snapshots:
            cached_blocks = found[: self._snapshots.longest(request.block_hashes[: len(found)])]
        # Blocks for the whole prompt, or a long one would be preempted halfway, again and again.
        missing = self._capacity.blocks_for(length) - len(cached_blocks)
        if missing > self._pool.free_after_holding(cached_blocks):
            return None
        self._pool.hold(cached_blocks)
        blocks = cached_blocks + self._pool.allocate(missing)
        cached = len(cached_blocks) * self._capacity.block_size
        running = RunningRequest(request, heapq.heappop(self._free_rows), blocks, length, cached, len(cached_blocks))
        running.unencoded = [window for window in reversed(request.audio) if window.positions.stop > cached]
        if self._capacity.num_snapshots:
            self._plan_snapshots(running, len(found), step)
        if self._drafting and self._drafting.may_lag:
            usable = [] if self._drafting.starts_cold else cached_blocks
            running.drafted_blocks = len(list(itertools.takewhile(self._pool.drafted.__contains__, usable)))
            running.drafter_lag = cached - running.drafted_blocks * self._capacity.block_size
        request.aux_hidden_states.clear()
        self.waiting.discard(request)
        overtakes = self.running and rank(request) < rank(next(reversed(self.running)))
        self.running[request] = running
        if overtakes:
            self.running = {each: self.running[each] for each in sorted(self.running, key=rank)}
        contents = row_contents(
            request, self._capacity.vocab_size, self._lora_slots.hold(request.lora, step.lora_loads)
        )
        step.new_requests.append(NewRequestData(running.row, cached, cached - running.drafter_lag, contents))
        step.new_blocks.append(NewBlocks(running.row, 0, np.array(blocks, np.int32)))
        if request.first_scheduled_at is None:
            request.first_scheduled_at = time.monotonic()
            request.cached_tokens = cached
            self._counters.prefix_cache_queries += length * self._prefix_caching
            self._counters.prefix_cache_hits += cached
        return running

    def _plan_snapshots(self, running: RunningRequest, shared_blocks: int, step: _Planning) -> None:
        """One where the prompt parts from those before it, for its siblings, and one at its end, for its sequel."""
        size = self._capacity.block_size
        if running.computed:
            slot = self._snapshots.use(running.request.block_hashes[running.computed // size - 1])
            step.restores.append(StateCopy(running.row, slot))
        ends = {shared_blocks * size, (running.prefill_len - 1) // size * size}
        running.snapshots_due = sorted((end for end in ends if end > running.computed), reverse=True)

    def _cached_prefix(self, request: Request) -> list[int]:
        if not self._prefix_caching:
            return []
        self._extend_hashes(request)
        # The last token is always computed, for its logits, and never in a shared block.
        # So are the tokens that have yet to score the prompt.
        usable = request.unscored.start if request.unscored else len(request.token_ids) - 1
        return self._pool.find_prefix(request.block_hashes[: usable // self._capacity.block_size])

    def _extend_hashes(self, request: Request) -> None:
        salt = f"{request.lora.digest if request.lora else ''}:{request.cache_salt}"
        size = self._capacity.block_size
        if not request.block_hashes:
            extend_block_hashes(request.prompt_hashes, request.prompt_token_ids, size, salt, request.audio)
            request.block_hashes += request.prompt_hashes
        extend_block_hashes(request.block_hashes, request.token_ids, size, salt, request.audio)


def _could_sample(request: Request) -> bool:
    return not (request.guide and request.guide.is_slow) or request.guide.has_mask(request.token_ids)


def _put_scored_first(scheduled_reqs: list[ScheduledRequest]) -> list[PromptLogprobsSpan]:
    """Only a prompt's chunk has a length that the host knows, so only at the step's start does it know their places."""
    scheduled_reqs.sort(key=lambda scheduled: not scheduled.scored)
    spans, place = [], 0
    for scheduled in itertools.takewhile(lambda scheduled: scheduled.scored, scheduled_reqs):
        start = scheduled.running.computed + scheduled.running.tokens_in_flight - scheduled.tokens
        spans.append(
            PromptLogprobsSpan(
                scheduled.running.row,
                place + scheduled.scored.start - start,
                scheduled.scored.start,
                len(scheduled.scored),
            )
        )
        place += scheduled.tokens
    return spans


def row_contents(request: Request, vocab_size: int, lora_slot: int) -> RowContents:
    params = request.params
    prompt_len = len(request.prompt_token_ids)
    options = RowOptions(
        prompt_len=prompt_len,
        min_len=prompt_len + request.min_tokens,
        max_len=request.max_len,
        seed=request.seed,
        lora=lora_slot,
        audio_end=request.audio[-1].positions.stop if request.audio else 0,
        top_k=min(params.top_k, vocab_size),
        num_logprobs=-1 if params.logprobs is None else params.logprobs,
        num_prompt_logprobs=-1 if params.prompt_logprobs is None else params.prompt_logprobs,
        masks_vary=request.guide is not None,
        temperature=params.temperature,
        top_p=params.top_p,
        min_p=params.min_p,
        repetition_penalty=params.repetition_penalty,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
    )
    return request.rules.contents(request.token_ids, options)
