"""Replays a captured graph on made-up requests, and compares it with the eager step."""

import math
import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surefoot.backends.request_table import RowContents, RowOptions
from surefoot.errors import CaptureError
from surefoot.graphs.buffers import StepBuffers
from surefoot.graphs.key import Batch, Entry, GraphKey
from surefoot.graphs.program import Program
from surefoot.ops.image_positions import ImageSpan
from surefoot.ops.lookup import CERTAIN, LookupOrder
from surefoot.ops.lora import NO_LORA
from surefoot.ops.paged_attention import FP8_CODES, to_fp8

_MIXED_LENS = (3, 1, 2)
_MOST_REQUESTS = len(_MIXED_LENS)
# A graph for this many has room for a few live requests and for padding.
_ROOMY_REQUESTS = 4
_ROOMY_TOKENS = 8
_CACHE_TENSOR = "KV cache tensor {}"
Launch = Callable[[Batch, GraphKey], None]


def one_of_each_kind(keys: Iterable[GraphKey]) -> list[GraphKey]:
    """For mixed steps and each length of decode, with LoRAs or none: the smallest roomy key, or the roomiest."""

    def preference(key: GraphKey) -> tuple[int, ...]:
        return -min(key.requests, _ROOMY_REQUESTS), -min(key.tokens, _ROOMY_TOKENS), key.tokens, key.requests

    chosen: dict[tuple[int | None, int], GraphKey] = {}
    for key in sorted(keys, key=preference):
        chosen.setdefault((key.query_len, key.loras), key)
    return list(chosen.values())


def check_graph(name: str, program: Program, key: GraphKey, replay: Launch) -> None:
    dummy = DummyBatch(program, key)

    def fault(description: str) -> CaptureError:
        return CaptureError(
            f"{name}: the graph for {key} failed its self-check: {description}. "
            "This is a fault in a layer or a kernel; enforce_eager runs without graphs."
        )

    def outcome(launch: Launch, launch_key: GraphKey) -> Mapping[str, Tensor]:
        dummy.set_up()
        launch(dummy.batch, launch_key)
        seen = dummy.observe()
        if (slot := dummy.stray_slot(seen)) is not None:
            raise fault(f"KV cache slot {slot} was written, which belongs to no live token")
        return seen

    expected = outcome(program.run_eagerly, GraphKey.exact(dummy.batch, key.loras))
    replayed = outcome(replay, key)
    differing = [what for what in expected if not _same_bits(expected[what], replayed[what])]
    if differing:
        more = f" and {len(differing) - 1} more" if len(differing) > 1 else ""
        raise fault(f"its replay and the eager step differ in {differing[0]}{more}")


@dataclass(frozen=True)
class _DummyRequest:
    entry: Entry
    computed: int
    blocks: list[int]
    contents: RowContents


class _CacheTensor(NamedTuple):
    """The keys, the values or the scales of a KV cache."""

    tensor: Tensor
    tokens_per_entry: int
    watched_blocks: list[int]


class DummyBatch:
    """A few requests that fit the key and leave padding where they can. They overwrite rows and KV cache blocks."""

    def __init__(self, program: Program, key: GraphKey) -> None:
        self._program = program
        self._buffers = program.buffers
        self._capacity = program.buffers.capacity
        self._key = key
        self._random = random.Random(key.tokens * 1000 + key.requests)
        # The first and last blocks are where a stray slot of 0 or -1 would land, so they are used last.
        self._num_blocks = count = self._capacity.num_window_blocks or self._capacity.num_blocks
        self._spare_blocks = list(dict.fromkeys([*range(1, min(count - 1, 64)), count - 1, 0]))
        self._requests: list[_DummyRequest] = []
        for length in self._lengths():
            self._add_request(length)
        self._watched_blocks = sorted({0, count - 1}.union(*(request.blocks for request in self._requests)))
        self._cache_noise: dict[object, Tensor] = {}
        self._watched_rows = sorted({0}.union(request.entry.row for request in self._requests))
        drafts = self._capacity.num_drafts
        self.batch = replace(
            Batch.of([request.entry for request in self._requests]),
            draft_budget=len(self._requests) + 1,
            lookup=LookupOrder(drafts, model_drafts=drafts, spare_at=(1 + drafts) * CERTAIN),
            has_lora=True,
        )

    def set_up(self) -> None:
        """The same state every time, with poison wherever a step has no business reading."""
        rows = self._buffers.requests
        for request in self._requests:
            rows.write(request.entry.row, request.contents)
            for windowed in (False, True) if rows.window_table else (False,):
                blocks = self._in_group(request.blocks, windowed)
                rows.write_blocks(request.entry.row, 0, np.array(blocks, np.int32), windowed)
        self._reset(self._buffers)
        if upstream := self._program.upstream:
            self._reset(upstream.buffers)
            upstream.run_eagerly(self.batch, GraphKey.exact(self.batch))

    def observe(self) -> dict[str, Tensor]:
        """Waits for the step, and copies all that it produced."""
        buffers, table = self._buffers, self._buffers.requests.table
        buffers.backend.synchronize()
        rows = self.batch.rows.tolist()
        tokens, logits = (
            int(buffers.input_batch.query_starts[len(rows)]),
            int(buffers.input_batch.logit_starts[len(rows)]),
        )
        seen = {f"the buffer {scratch.name}": buffer[:tokens] for scratch, buffer in buffers.scratch.items()}
        copies = {  # Indexing by a list has copied them.
            _CACHE_TENSOR.format(index): tensor[watched]
            for index, (tensor, _, watched) in enumerate(self._cache_tensors(buffers))
        }
        seen |= copies
        seen |= {f"state {index}": state.slots[self._watched_rows] for index, state in enumerate(buffers.states)}
        seen |= {
            "the sampled ids": buffers.samples.token_ids[:logits],
            "the logprobs": buffers.samples.logprobs[:logits],
            "the likeliest ids": buffers.samples.logprob_ids[:logits],
            "the outcomes": buffers.outcomes[: len(rows)],
            "the computed lengths": buffers.input_batch.computed[rows],
            "the numbers of drafts": table.num_drafts[rows],
            "the numbers of lookup drafts": table.num_looked_up[rows],
            "the room for a model's drafts": table.draft_max_len[rows],
            "the drafts' survival": table.survival[rows],
        }
        for row in rows:
            drafts = table.num_drafts[row] or table.num_looked_up[row]
            seen[f"the tokens of row {row}"] = table.tokens[row, : table.num_tokens[row] + drafts]
        return {name: tensor if name in copies else tensor.clone() for name, tensor in seen.items()}

    def stray_slot(self, seen: Mapping[str, Tensor]) -> int | None:
        """A watched KV cache slot that the step changed although none of its tokens lies there."""
        block_size = self._capacity.block_size
        own = {
            request.blocks[position // block_size] * block_size + position % block_size
            for request in self._requests
            for position in range(request.computed, request.entry.slot_limit)
        }
        for number, ((_, span, watched), initial) in enumerate(self._initial_caches(self._buffers)):
            changed = _as_integers(seen[_CACHE_TENSOR.format(number)]) != _as_integers(initial)
            for index, entry in np.argwhere(changed.any(tuple(range(2, changed.ndim)))).tolist():
                first = self._watched_blocks[index] * block_size
                if own.isdisjoint(range(first + entry * span, first + min(block_size, (entry + 1) * span))):
                    return int(watched[index] * block_size + entry * span)
        return None

    def _reset(self, buffers: StepBuffers) -> None:
        for request in self._requests:
            buffers.set_computed(request.entry.row, request.computed)
        buffers.backend.synchronize()
        for (tensor, _, watched), contents in self._initial_caches(buffers):
            tensor[watched] = contents
        noise = {shape: _noise(*shape) for shape in {state.slots.shape[1:] for state in buffers.states}}
        for state in buffers.states:
            state.slots[self._watched_rows] = noise[state.slots.shape[1:]].to(state.slots)
        for scratch in buffers.scratch.values():
            scratch[: max(self._key.tokens, self._key.requests * self._program.lookahead)].fill_(math.nan)
        logit_rows = buffers.logit_rows(self._key)
        buffers.samples.logprobs[:logit_rows].zero_()
        buffers.samples.logprob_ids[:logit_rows].zero_()
        # What a longer step might have left behind.
        batch = buffers.input_batch_for(self._key)
        for stale in (batch.slots, batch.token_ids, batch.request_rows, buffers.samples.token_ids[:logit_rows]):
            stale.zero_()
        if buffers.window_slots is not None:
            buffers.window_slots[: self._key.tokens].zero_()
        batch.planned_lens.fill_(1)
        batch.slot_limits.fill_(self._capacity.block_size)

    def _lengths(self) -> list[int]:
        count = max(1, min(self._key.requests - 1, _MOST_REQUESTS))
        if self._key.query_len is not None:
            return [self._key.query_len] * count
        lengths = [1] * count
        for index in range(count):
            lengths[index] += max(0, min(_MIXED_LENS[index] - 1, self._key.tokens - 1 - sum(lengths)))
        return lengths

    def _add_request(self, planned_len: int) -> None:
        capacity, index = self._capacity, len(self._requests)
        verifies = self._key.query_len is not None and (self._program.upstream or self._program).verifies
        # Requests often have fewer drafts than were planned. One long one is enough, as each row delays the start.
        length = min(planned_len, capacity.max_model_len - 1, 1 + index if verifies and index else planned_len)
        # Near the end of a block, so that longer queries cross into the next.
        computed = max(0, min(capacity.block_size - 2 + index, capacity.max_model_len - 1 - length))
        slots = min(computed + length + self._program.lookahead, self._num_blocks * capacity.block_size)
        block_count = capacity.blocks_for(slots)
        if block_count > len(self._spare_blocks):
            return
        blocks, self._spare_blocks = self._spare_blocks[:block_count], self._spare_blocks[block_count:]
        # Few distinct ids, so that the penalties have repeats. The first request samples one, which a lookup finds.
        ids = [self._random.randrange(capacity.vocab_size) for _ in range(2)]
        tokens = [self._random.choice(ids) for _ in range(computed + length)]
        decodes = self._key.query_len is not None
        settled = computed + 1 if verifies else len(tokens)
        options = RowOptions(
            prompt_len=1,
            max_len=capacity.max_model_len,
            seed=self._random.getrandbits(64),
            lora=0 if self._key.loras and index != 1 else NO_LORA,
            images=[ImageSpan(computed - 2, computed + 2, 2, computed - 2)] * (index == 1 and computed >= 2),
            temperature=0.9 * index,
            frequency_penalty=0.5 * index,
            num_logprobs=max(0, min(2, self._buffers.samples.logprobs.shape[1] - 1)),
        )
        # The rows run backwards, so that none equals its place in the batch by habit. Low ones will be used anyway.
        entry = Entry(min(capacity.max_num_seqs - 1, _MOST_REQUESTS) - index, planned_len, slots, not decodes, True)
        contents = RowContents.of(
            tokens[:settled], options, {ids[0]: 1e4} if index == 0 else {}, drafts=tokens[settled:]
        )
        self._requests.append(_DummyRequest(entry, computed, blocks[::-1], contents))

    def _in_group(self, blocks: list[int], windowed: bool) -> list[int]:
        """The groups number them differently, so that a write through the wrong table is a stray one."""
        last = self._num_blocks - 1
        if windowed:
            return [last - block for block in blocks]
        return [self._capacity.num_blocks - 1 if block == last else block for block in blocks]

    def _cache_tensors(self, buffers: StepBuffers) -> list[_CacheTensor]:
        return [
            _CacheTensor(part, cache.tokens_per_entry, self._in_group(self._watched_blocks, i in buffers.window_caches))
            for i, cache in enumerate(buffers.kv_caches)
            for part in (cache.keys, cache.values, cache.scales)
            if part is not None and part.numel()
        ]

    def _initial_caches(self, buffers: StepBuffers) -> list[tuple[_CacheTensor, Tensor]]:
        """Each with noise for its watched blocks, in place of a prefill."""
        return [(part, self._noise_for(part)) for part in self._cache_tensors(buffers)]

    def _noise_for(self, part: _CacheTensor) -> Tensor:
        """In the cache's own order in memory, which makes copies and comparisons several times as fast."""
        if (kind := (part.tensor.shape[1:], part.tensor.stride()[1:], part.tensor.dtype)) not in self._cache_noise:
            blocks = part.tensor[part.watched_blocks]
            noise = _noise(*blocks.shape)
            self._cache_noise[kind] = blocks.copy_(to_fp8(noise)[0] if blocks.dtype == FP8_CODES else noise)
        return self._cache_noise[kind]


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _same_bits(a: Tensor, b: Tensor) -> bool:
    return np.array_equal(_as_integers(a), _as_integers(b))


def _as_integers(tensor: Tensor) -> NDArray[np.integer]:
    """numpy compares them several times as fast as torch."""
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.element_size()]).cpu().numpy()
