"""Gives each running request its place in the KV cache, and finds the prefixes that it need not compute."""

import hashlib
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from surefoot.graphs.limits import Capacity
from surefoot.multimodal.inputs import MultiModalFeature
from surefoot.scheduler.block_pool import BlockPool
from surefoot.scheduler.cache_groups import (
    CacheGroup,
    CacheUpdates,
    FullAttentionGroup,
    PagedGroup,
    RecurrentStateGroup,
    SlidingWindowGroup,
)
from surefoot.scheduler.prompt_logprobs_cache import PromptLogprobsCache
from surefoot.scheduler.request import Request


class PrefixHit(NamedTuple):
    """In tokens, each a whole number of blocks."""

    length: int  # What every group can serve.
    drafter_length: int  # Of that, what the drafter has computed too.
    common_length: int  # What earlier requests had in common with this one, whether or not every group kept it.


@dataclass
class _Allocation:
    row: int
    num_slots: int
    num_cached_blocks: int  # Those that the prefix cache has been offered.
    num_drafted_blocks: int
    snapshots_due: list[int]  # Positions, the last first.


class KVCacheManager:
    def __init__(
        self,
        capacity: Capacity,
        idle_blocks: int,
        enable_prefix_caching: bool,
        draft_lookahead: int = 0,
        drafter_starts_cold: bool = False,
        idle_window_blocks: int = 0,
    ) -> None:
        """`draft_lookahead` is the slots that a drafter wants beyond each step. One that starts cold takes no hit."""
        self.enable_prefix_caching = enable_prefix_caching
        self.block_pool = BlockPool(capacity.num_blocks, idle_blocks)  # The full-attention group's.
        self._capacity = capacity
        self._block_size = capacity.block_size
        self._draft_lookahead = draft_lookahead
        self._drafter_starts_cold = drafter_starts_cold
        self._attention = FullAttentionGroup(self.block_pool)
        window_pool = BlockPool(capacity.num_window_blocks, idle_window_blocks)
        self.window = SlidingWindowGroup(window_pool, capacity) if capacity.sliding_window else None
        self._paged: list[PagedGroup] = [self._attention, self.window] if self.window else [self._attention]
        # There are snapshots if a layer has asked for state and prefixes are cached.
        snapshot_slots = range(capacity.max_num_seqs, capacity.max_num_seqs + capacity.num_snapshots)
        self._state = RecurrentStateGroup(snapshot_slots) if snapshot_slots else None
        self._groups: list[CacheGroup] = [*self._paged, self._state] if self._state else [*self._paged]
        self.reset_prefix_cache()

    def reset_prefix_cache(self) -> None:
        """Every request loses its blocks too, so none may go on running."""
        for group in self._groups:
            group.clear()
        self._prompt_logprobs = PromptLogprobsCache(self._block_size)
        self._allocations: dict[Request, _Allocation] = {}
        self._updates = CacheUpdates()
        self._to_save: list[tuple[int, bytes]] = []  # A row, and the hash of the block whose end it reaches.

    def get_computed_blocks(self, request: Request) -> PrefixHit:
        if not self.enable_prefix_caching:
            return PrefixHit(0, 0, 0)
        hashes, size = self._block_hashes(request), self._block_size
        if request.prompt_logprobs is not None:
            self._prompt_logprobs.extend(
                request.prompt_hashes, request.prompt_logprobs, request.params.prompt_logprobs or 0
            )
        # The last token is always computed, for its logits, and never in a shared block.
        # So are those whose logits have yet to give prompt logprobs.
        missing = request.missing_prompt_logprobs
        usable = missing.start if missing else len(request.token_ids) - 1
        length = common = self._attention.longest_hit(hashes, usable // size)
        # A group that can serve a prefix may not be able to serve a shorter one.
        while (shortest := min(group.longest_hit(hashes, length) for group in self._groups)) < length:
            length = shortest
        drafted = 0 if self._drafter_starts_cold else self._attention.longest_drafter_hit(hashes[:length])
        return PrefixHit(length * size, drafted * size, common * size)

    def admit(self, request: Request, row: int, hit: PrefixHit) -> bool:
        """Starts it from the hit that was just found, or does nothing if there are too few free blocks.

        It gets the blocks for its whole prefill, or a long prompt would be preempted halfway, again and again.
        """
        size, length = self._block_size, self._capacity.blocks_for(len(request.token_ids))
        hashes = request.block_hashes[: hit.length // size]
        if any(group.num_blocks_to_admit(hashes, length) > group.pool.free for group in self._paged):
            return False
        for group in self._groups:
            group.admit(row, hashes, length, self._updates)
        # Hits are expected where the prompt parts from those before it, from siblings, and at its end, from a sequel.
        ends = {hit.common_length, (len(request.token_ids) - 1) // size * size}
        due = sorted((end for end in ends if end > hit.length), reverse=True) if self._state else []
        if self.window:
            self.window.expect_hits(row, [end // size for end in (*ends, len(request.prompt_token_ids))])
            length = self.window.length(row)
        self._allocations[request] = _Allocation(row, length * size, len(hashes), hit.drafter_length // size, due)
        return True

    def max_chunk_end(self, request: Request, prefill_len: int) -> int:
        """A chunk of the prefill must end wherever a snapshot is due."""
        due = self._allocations[request].snapshots_due
        return due[-1] if due else prefill_len

    def allocate_slots(self, request: Request, needed: int, wanted: int) -> int | None:
        """For a step that takes the request to at least `needed` positions and at most `wanted`.

        Returns how many slots it now has, or None if it cannot have those needed. It gets the rest as far as blocks
        are free: only drafts, the drafter and a chunk that the window must yet make room for can go without.
        """
        allocation = self._allocations[request]
        if wanted + self._draft_lookahead > allocation.num_slots:
            last_slot = request.max_len - 1  # The last token is never computed.
            fewest, most = min(needed, last_slot), min(wanted, last_slot) + self._draft_lookahead
            if not self._grow(allocation, self._capacity.blocks_for(fewest), self._capacity.blocks_for(most)):
                return None
        if allocation.snapshots_due and allocation.snapshots_due[-1] == wanted <= allocation.num_slots:
            blocks = allocation.snapshots_due.pop() // self._block_size
            self._to_save.append((allocation.row, request.block_hashes[blocks - 1]))
        return allocation.num_slots

    def will_release(self, request: Request, position: int) -> bool:
        """Whether it gives blocks back once it has settled up to `position`."""
        return self.window is not None and self.window.num_blocks_before(self._allocations[request].row, position) > 0

    def slots(self, request: Request, positions: range) -> NDArray[np.int32]:
        blocks = np.array(self._attention.blocks[self._allocations[request].row], np.int32)
        indexes, offsets = np.divmod(np.array(positions, np.int32), self._block_size)
        slots: NDArray[np.int32] = blocks[indexes] * self._block_size + offsets
        return slots

    def take_updates(self) -> CacheUpdates:
        """Call once a step is complete, and queue it before the next is begun."""
        updates, self._updates = self._updates, CacheUpdates()
        if self._state:
            # Only now, so that no request of this step starts from a snapshot that the step has yet to make.
            updates.saves = [self._state.save(row, block_hash) for row, block_hash in self._to_save]
            self._to_save = []
        return updates

    def settle(self, request: Request, num_computed: int, num_drafter_computed: int) -> None:
        """Offers the request's full blocks to later ones, and releases those that its window has passed.

        Both numbers count settled positions only: a draft that is rejected takes the request back, but not past those.
        """
        allocation = self._allocations[request]
        if self.enable_prefix_caching:
            if (full := num_computed // self._block_size) > allocation.num_cached_blocks:
                hashes = self._block_hashes(request)
                for group in self._paged:
                    group.cache_blocks(allocation.row, hashes, allocation.num_cached_blocks, full)
                if request.prompt_logprobs is not None:
                    self._prompt_logprobs.keep(
                        hashes, range(allocation.num_cached_blocks, full), request.prompt_logprobs
                    )
                allocation.num_cached_blocks = full
            if (drafted := num_drafter_computed // self._block_size) > allocation.num_drafted_blocks:
                self._attention.mark_drafted(allocation.row, allocation.num_drafted_blocks, drafted)
                allocation.num_drafted_blocks = drafted
        if self.window:
            self.window.release_before(allocation.row, num_computed)

    def will_cache_prompt(self, request: Request) -> bool:
        """Whether it has yet to cache blocks of its prompt that another choice could use."""
        shareable = (len(request.prompt_token_ids) - 1) // self._block_size
        return self.enable_prefix_caching and self._allocations[request].num_cached_blocks < shareable

    def will_cache_prompt_logprobs_for(self, running: Request, waiting: Request) -> bool:
        """Whether the first has yet to cache blocks, with their prompt logprobs, that the second lacks."""
        wanted, own = waiting.params.prompt_logprobs, running.params.prompt_logprobs
        if wanted is None or own is None or own < wanted or not self.will_cache_prompt(running):
            return False
        hashes = self._block_hashes(waiting)
        cached = self._allocations[running].num_cached_blocks
        # The last shared block is computed again for its logits, so one alone is not worth a wait.
        block = max(cached, waiting.missing_prompt_logprobs.start // self._block_size) + 1
        return block < min(len(hashes), len(running.prompt_hashes)) and hashes[block] == running.prompt_hashes[block]

    def free(self, request: Request) -> None:
        """A step in flight may still use its blocks, but the device runs it before anything of their next owner's."""
        row = self._allocations.pop(request).row
        for group in self._paged:
            group.free(row)
        if not self._allocations:
            for group in self._paged:
                group.pool.check_nothing_held()

    def _grow(self, allocation: _Allocation, fewest: int, most: int) -> bool:
        if (length := min(most, *(group.reach(allocation.row) for group in self._paged))) < fewest:
            return False
        for group in self._paged:
            group.grow(allocation.row, length, self._updates)
        allocation.num_slots = max(allocation.num_slots, length * self._block_size)
        return True

    def _block_hashes(self, request: Request) -> list[bytes]:
        salt, size = f"{request.lora.digest if request.lora else ''}:{request.cache_salt}", self._block_size
        if not request.block_hashes:
            extend_block_hashes(request.prompt_hashes, request.prompt_token_ids, size, salt, request.mm_features)
            request.block_hashes += request.prompt_hashes
        extend_block_hashes(request.block_hashes, request.token_ids, size, salt, request.mm_features)
        return request.block_hashes


def _start_of(feature: MultiModalFeature) -> int:
    return feature.positions.start


def extend_block_hashes(
    hashes: list[bytes],
    token_ids: Sequence[int],
    block_size: int,
    salt: str = "",
    mm_features: Sequence[MultiModalFeature] = (),
) -> None:
    """Appends the hash of each further full block. A hash covers the salt, and all tokens and features to its end."""
    for start in range(len(hashes) * block_size, len(token_ids) - block_size + 1, block_size):
        tokens = array("i", token_ids[start : start + block_size]).tobytes()
        if mm_features:
            first, stop = (bisect_left(mm_features, at, key=_start_of) for at in (start, start + block_size))
            for feature in mm_features[first:stop]:
                tokens += array("i", [feature.positions.start]).tobytes() + feature.hash
        # Longer than a hash, so that no salt can pass for a prefix.
        parent = hashes[-1] if hashes else hashlib.sha512(salt.encode(errors="surrogatepass")).digest()
        hashes.append(hashlib.sha256(parent + tokens).digest())
