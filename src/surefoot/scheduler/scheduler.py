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
from surefoot.multimodal.inputs import AudioWindow
from surefoot.ops.input_batch import NO_SLOT
from surefoot.runner.io import AdapterLoad, Admission, BlockGrant, Encoding, ScoredSpan, StateCopy, StepPlan
from surefoot.scheduler.block_pool import BlockPool, extend_block_hashes
from surefoot.scheduler.drafting import Drafting
from surefoot.scheduler.kv_cache_manager import Snapshots
from surefoot.scheduler.lora_slots import AdapterSlots
from surefoot.scheduler.request import Request, Seat, Turn
from surefoot.scheduler.stats import Counters

# The host copies and hashes a prompt to admit it, cached or not. A step admits no more once it has done so many tokens.
ADMITTED_TOKENS = 1 << 16


def rank(request: Request) -> tuple[int, int]:
    return request.priority, request.serial


class WaitingLine:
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
    turns: list[Turn] = field(default_factory=list)
    admissions: list[Admission] = field(default_factory=list)
    grants: list[BlockGrant] = field(default_factory=list)
    restores: list[StateCopy] = field(default_factory=list)
    to_save: list[tuple[bytes, int]] = field(default_factory=list)  # A block's hash, and the row that reaches its end.
    adapter_loads: list[AdapterLoad] = field(default_factory=list)
    encodings: list[Encoding] = field(default_factory=list)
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
        self._snapshots = Snapshots(range(capacity.max_requests, capacity.max_requests + capacity.num_snapshots))
        self._adapter_slots = AdapterSlots(capacity.max_adapters)
        self._serials = itertools.count(1)
        self.clear()

    def clear(self) -> None:
        self.forget_prefixes()
        self._free_rows = list(range(self._capacity.max_requests))
        self.waiting = WaitingLine()
        self.running: dict[Request, Seat] = {}  # In the order of their ranks.

    def forget_prefixes(self) -> None:
        """No request may be running."""
        self._pool.clear()
        self._snapshots.clear()
        self._adapter_slots.clear()

    def add(self, request: Request) -> None:
        request.serial = next(self._serials)
        self.waiting.add(request)

    def remove(self, request: Request) -> None:
        self.waiting.discard(request)
        if (seat := self.running.pop(request, None)) is None:
            return
        # A step in flight may still use both, but the stream runs it before anything of their next owner's.
        self._pool.release(seat.blocks)
        self._adapter_slots.release(request.adapter)
        heapq.heappush(self._free_rows, seat.row)
        if not self.running:
            self._pool.check_nothing_held()

    def preempt_newest(self) -> None:
        """Of those with the highest number for a priority."""
        self.preempt(next(reversed(self.running)))

    def preempt(self, request: Request) -> None:
        self.remove(request)
        self.waiting.add(request)
        self._counters.preemptions += 1

    def is_current(self, turn: Turn) -> bool:
        """False if the request has ended or been preempted since, so that the turn's result must be dropped."""
        return self.running.get(turn.seat.request) is turn.seat

    def schedule(self) -> tuple[StepPlan, list[Turn]] | None:
        step = _Planning(self._capacity.max_tokens)
        # In a crowd everyone verifies fewer drafts, rather than some sitting the step out.
        room = max(0, min(self._capacity.num_drafts, step.budget // max(1, len(self.running)) - 1))
        num_drafts = self._drafting.to_verify(room) if self._drafting else 0
        for seat in list(self.running.values()):
            if step.budget > 0 and seat.request in self.running:
                self._take_turn(seat, num_drafts, step)
        if step.budget > 0 and not step.preempted and self._free_rows and self.waiting:
            self._admit_waiting(num_drafts, step)
        if not step.turns:
            return None
        spans = _put_scored_first(step.turns) if step.scores else []
        block_size = self._capacity.block_size
        entries = [
            Entry(turn.seat.row, turn.tokens, len(turn.seat.blocks) * block_size, turn.prefill, turn.samples)
            for turn in step.turns
        ]
        # Only now, so that no request of this step starts from a snapshot that the step has yet to make.
        saves = [StateCopy(self._snapshots.claim(block_hash), row) for block_hash, row in step.to_save]
        drafts = self._drafting.order(step.turns, room) if self._drafting else None
        batch = Batch.of(entries)
        if self._capacity.max_adapters and any(turn.seat.request.adapter for turn in step.turns):
            batch = replace(batch, adapted=True)
        plan = StepPlan(
            batch, step.admissions, step.grants, drafts, step.restores, saves, spans, step.adapter_loads, step.encodings
        )
        return plan, step.turns

    def settle(self, turn: Turn) -> None:
        """Call once the turn's tokens have been added to its request."""
        seat, token_ids = turn.seat, turn.seat.request.token_ids
        seat.tokens_in_flight -= turn.tokens
        seat.samples_in_flight -= turn.samples
        seat.computed = len(token_ids) - 1 if turn.samples else seat.computed + turn.tokens
        full_blocks = seat.computed // self._capacity.block_size
        if self._prefix_caching and full_blocks > seat.published_blocks:
            self._extend_hashes(seat.request)
            for index in range(seat.published_blocks, full_blocks):
                self._pool.publish(seat.blocks[index], seat.request.block_hashes[index])
            seat.published_blocks = full_blocks
        if (drafted_blocks := (seat.computed - seat.drafter_lag) // self._capacity.block_size) > seat.drafted_blocks:
            self._pool.drafted.update(seat.blocks[seat.drafted_blocks : drafted_blocks])
            seat.drafted_blocks = drafted_blocks

    def _take_turn(self, seat: Seat, num_drafts: int, step: _Planning) -> None:
        request = seat.request
        start = seat.computed + seat.tokens_in_flight
        if start < seat.prefill_len:
            tokens = min((seat.snapshots_due or [seat.prefill_len])[-1] - start, step.budget)
            scored = range(max(start, request.unscored.start), min(start + tokens, request.unscored.stop))
            turn = Turn(seat, tokens, prefill=True, samples=start + tokens == seat.prefill_len, scored=scored)
            step.scores |= bool(scored)
            self._counters.chunked_prefills += not turn.samples
        elif len(request.token_ids) + seat.samples_in_flight < request.max_len:
            if request.guide and request.guide.is_slow:
                if seat.samples_in_flight or not request.guide.has_mask(request.token_ids):
                    return
                num_drafts = 0
            turn = Turn(seat, min(1 + num_drafts, step.budget), prefill=False, samples=True)
        else:
            return
        if not self._reserve(seat, start + 1, start + turn.tokens, step):
            return
        if seat.snapshots_due[-1:] == [start + turn.tokens]:
            blocks = seat.snapshots_due.pop() // self._capacity.block_size
            step.to_save.append((request.block_hashes[blocks - 1], seat.row))
        while seat.unheard and seat.unheard[-1].positions.start < start + turn.tokens:
            step.encodings.append(self._encoding(seat, window := seat.unheard.pop()))
            # The encoder takes a window whole, so its cached tokens count, or a step could have dozens of windows.
            step.budget -= max(0, start - window.positions.start)
        seat.tokens_in_flight += turn.tokens
        seat.samples_in_flight += turn.samples
        step.budget -= turn.tokens
        step.turns.append(turn)

    def _encoding(self, seat: Seat, window: AudioWindow) -> Encoding:
        """A request has blocks for its whole prompt, so all of a window is stored when a chunk first reaches it."""
        positions, size = np.array(window.positions, np.int32), self._capacity.block_size
        slots = np.array(seat.blocks, np.int32)[positions // size] * size + positions % size
        slots[positions < seat.computed] = NO_SLOT
        key = f"{window.digest.hex()}:{seat.request.cache_salt}" if self._prefix_caching else None
        return Encoding(window.features, slots, key)

    def _reserve(self, seat: Seat, needed_slots: int, wanted_slots: int, step: _Planning) -> bool:
        """Preempts for the slots that are needed, but not for those that only drafts and the drafter want."""
        if wanted_slots + self._draft_lookahead <= len(seat.blocks) * self._capacity.block_size:
            return True
        last_slot = seat.request.max_len - 1  # The last token is never computed.
        needed = self._capacity.blocks_for(min(needed_slots, last_slot)) - len(seat.blocks)
        wanted = self._capacity.blocks_for(min(wanted_slots, last_slot) + self._draft_lookahead) - len(seat.blocks)
        while needed > self._pool.free:
            self.preempt_newest()
            step.preempted = True
            if seat.request not in self.running:
                return False
        if blocks := self._pool.allocate(min(wanted, self._pool.free)):
            step.grants.append(BlockGrant(seat.row, len(seat.blocks), np.array(blocks, np.int32)))
            seat.blocks += blocks
        return True

    def _admit_waiting(self, num_drafts: int, step: _Planning) -> None:
        """A choice lets another of its prompt finish the prefill that both need. A row is kept free for it."""
        prefilling = {id(request.prompt_hashes) for request, seat in self.running.items() if self._has_unshared(seat)}
        kept_rows = tokens = 0
        for request in filter(_could_sample, self.waiting):
            if step.budget <= 0 or step.preempted or tokens >= ADMITTED_TOKENS or len(self._free_rows) <= kept_rows:
                return
            if id(request.prompt_hashes) in prefilling:
                kept_rows += 1
                continue
            if (seat := self._admit(request, step)) is None:
                return
            self._take_turn(seat, num_drafts, step)
            tokens += seat.prefill_len
            if self._has_unshared(seat):
                prefilling.add(id(request.prompt_hashes))

    def _has_unshared(self, seat: Seat) -> bool:
        """Whether it has yet to publish blocks of its prompt that another choice could use."""
        shareable = (len(seat.request.prompt_token_ids) - 1) // self._capacity.block_size
        return self._prefix_caching and seat.published_blocks < shareable

    def _admit(self, request: Request, step: _Planning) -> Seat | None:
        # Nobody overtakes it, or a stream of requests for the loaded adapters would keep it waiting for ever.
        if not self._adapter_slots.has_room_for(request.adapter):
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
        seat = Seat(request, heapq.heappop(self._free_rows), blocks, length, cached, len(cached_blocks))
        seat.unheard = [window for window in reversed(request.audio) if window.positions.stop > cached]
        if self._capacity.num_snapshots:
            self._plan_snapshots(seat, len(found), step)
        if self._drafting and self._drafting.may_lag:
            usable = [] if self._drafting.starts_cold else cached_blocks
            seat.drafted_blocks = len(list(itertools.takewhile(self._pool.drafted.__contains__, usable)))
            seat.drafter_lag = cached - seat.drafted_blocks * self._capacity.block_size
        request.taps.clear()
        self.waiting.discard(request)
        overtakes = self.running and rank(request) < rank(next(reversed(self.running)))
        self.running[request] = seat
        if overtakes:
            self.running = {each: self.running[each] for each in sorted(self.running, key=rank)}
        contents = row_contents(
            request, self._capacity.vocab_size, self._adapter_slots.hold(request.adapter, step.adapter_loads)
        )
        step.admissions.append(Admission(seat.row, cached, cached - seat.drafter_lag, contents))
        step.grants.append(BlockGrant(seat.row, 0, np.array(blocks, np.int32)))
        if request.first_scheduled_at is None:
            request.first_scheduled_at = time.monotonic()
            request.cached_tokens = cached
            self._counters.prefix_cache_queries += length * self._prefix_caching
            self._counters.prefix_cache_hits += cached
        return seat

    def _plan_snapshots(self, seat: Seat, shared_blocks: int, step: _Planning) -> None:
        """One where the prompt parts from those before it, for its siblings, and one at its end, for its sequel."""
        size = self._capacity.block_size
        if seat.computed:
            slot = self._snapshots.use(seat.request.block_hashes[seat.computed // size - 1])
            step.restores.append(StateCopy(seat.row, slot))
        ends = {shared_blocks * size, (seat.prefill_len - 1) // size * size}
        seat.snapshots_due = sorted((end for end in ends if end > seat.computed), reverse=True)

    def _cached_prefix(self, request: Request) -> list[int]:
        if not self._prefix_caching:
            return []
        self._extend_hashes(request)
        # The last token is always computed, for its logits, and never in a shared block.
        # So are the tokens that have yet to score the prompt.
        usable = request.unscored.start if request.unscored else len(request.token_ids) - 1
        return self._pool.find_prefix(request.block_hashes[: usable // self._capacity.block_size])

    def _extend_hashes(self, request: Request) -> None:
        salt = f"{request.adapter.digest if request.adapter else ''}:{request.cache_salt}"
        size = self._capacity.block_size
        if not request.block_hashes:
            extend_block_hashes(request.prompt_hashes, request.prompt_token_ids, size, salt, request.audio)
            request.block_hashes += request.prompt_hashes
        extend_block_hashes(request.block_hashes, request.token_ids, size, salt, request.audio)


def _could_sample(request: Request) -> bool:
    return not (request.guide and request.guide.is_slow) or request.guide.has_mask(request.token_ids)


def _put_scored_first(turns: list[Turn]) -> list[ScoredSpan]:
    """Only a prompt's chunk has a length that the host knows, so only at the step's start does it know their places."""
    turns.sort(key=lambda turn: not turn.scored)
    spans, place = [], 0
    for turn in itertools.takewhile(lambda turn: turn.scored, turns):
        start = turn.seat.computed + turn.seat.tokens_in_flight - turn.tokens
        spans.append(ScoredSpan(turn.seat.row, place + turn.scored.start - start, turn.scored.start, len(turn.scored)))
        place += turn.tokens
    return spans


def row_contents(request: Request, vocab_size: int, adapter_slot: int) -> RowContents:
    params = request.params
    prompt_len = len(request.prompt_token_ids)
    options = RowOptions(
        prompt_len=prompt_len,
        min_len=prompt_len + request.min_tokens,
        max_len=request.max_len,
        seed=request.seed,
        adapter=adapter_slot,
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
