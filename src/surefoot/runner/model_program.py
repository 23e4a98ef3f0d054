"""A decoder's step in two stages: the forward pass, then sampling."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from surefoot.backends.interface import Backend
from surefoot.backends.request_table import RequestRows
from surefoot.config.speculative import LookupSettings
from surefoot.graphs.buffers import SLAB_ROWS, SamplingNeeds, StepBuffers
from surefoot.graphs.key import GraphKey
from surefoot.graphs.limits import Capacity, StepShapes
from surefoot.graphs.program import Program
from surefoot.layers.step import FeatureRows, KVCacheView, Rows, Step
from surefoot.models.decoder import Decoder
from surefoot.ops.input_batch import InputBatch, RequestTable
from surefoot.ops.lookup import CERTAIN, KEY_LENS, WAYS, ReplyCache
from surefoot.ops.lora import LoRARows
from surefoot.ops.needs import Breakable, Scratch

_TOKEN_REQUESTS = Scratch("token requests", 1)


def target_program(
    model: Decoder, backend: Backend, capacity: Capacity, max_logprobs: int, lookup: LookupSettings | None = None
) -> Program:
    """With `lookup`, each step ends by drafting for the next, and `buffers.extra` is the `ReplyCache`."""
    verified = 1 + capacity.num_drafts
    requests = RequestRows(
        backend,
        rows=capacity.max_num_seqs,
        max_len=capacity.max_model_len,
        # A drafter's lookahead may reach past the context.
        max_blocks=capacity.blocks_for(capacity.max_model_len + verified),
        vocab_size=capacity.vocab_size,
        num_drafts=capacity.num_drafts,
        looks_up=lookup is not None,
        has_window=capacity.sliding_window > 0,
    )
    shorter = tuple(1 << power for power in range(capacity.num_drafts.bit_length())) if capacity.drafts_vary else ()
    shapes = StepShapes(
        capacity.max_num_batched_tokens,
        capacity.max_num_seqs,
        (verified,),
        range(1, verified + 1),
        spare_decode_lens=shorter,
        max_loras=capacity.max_loras,
    )
    needs = replace(model.needs, scratch=model.needs.scratch | {_TOKEN_REQUESTS}) if capacity.max_loras else model.needs
    sampling = SamplingNeeds(verified, model.config.hidden_size, 1 + max_logprobs)
    buffers = StepBuffers.allocate(
        backend, capacity, shapes, requests, needs, sampling, model.dtype, capacity.sliding_window
    )
    if lookup:
        size = max(1, lookup.cached_tokens)
        shapes_of_cache = (size,), (size,), (-(-size * len(KEY_LENS) // WAYS), WAYS)
        buffers = replace(buffers, extra=ReplyCache(*(backend.zeros(each, torch.int32) for each in shapes_of_cache)))
    return _Stages(model, is_target=True, lookup=lookup).program(buffers, shapes)


def draft_model_program(model: Decoder, target: StepBuffers, shapes: StepShapes) -> Program:
    """It shares the target's request table, and with a fixed number of drafts its sliding-window group too.

    With adaptive drafts it may lag by more than a window, so it holds every position.
    """
    capacity, sampling = target.capacity, SamplingNeeds(1, model.config.hidden_size, 0)
    window = 0 if capacity.drafts_vary else capacity.sliding_window
    buffers = StepBuffers.allocate(
        target.backend, capacity, shapes, target.requests, model.needs, sampling, model.dtype, window
    )
    return _Stages(model, is_target=False).program(buffers, shapes)


def build_step(buffers: StepBuffers, batch: InputBatch, key: GraphKey, breakable: Breakable) -> Step:
    """What the layers get. Each KV cache comes with the block table and the slots of its group."""
    block_table = buffers.requests.table.block_table
    kv_caches = [KVCacheView(cache, block_table, batch) for cache in buffers.kv_caches]
    if window := buffers.window_inputs(batch):
        table, own_batch = window
        for index in buffers.window_caches:
            kv_caches[index] = KVCacheView(buffers.kv_caches[index], table.block_table, own_batch)
    features, scratch = FeatureRows(buffers.requests.feature_ends, buffers.requests.images), buffers.scratch_for(key)
    return Step(buffers.backend.ops, batch, kv_caches, scratch, breakable, buffers.states, features=features)


def sample_logit_rows(
    buffers: StepBuffers,
    key: GraphKey,
    breakable: Breakable,
    output: Scratch,
    head: Callable[[Tensor, Tensor, Rows], None],
    options: RequestTable,
) -> None:
    """From the final hidden states in `output` to `buffers.samples`, a slab at a time."""
    ops, batch = buffers.backend.ops, buffers.input_batch_for(key)
    logit_rows = buffers.logit_rows(key)
    for slab, first in enumerate(range(0, logit_rows, SLAB_ROWS)):
        size = min(SLAB_ROWS, logit_rows - first)
        rows, live = slice(first, first + size), batch.live_logits[slab : slab + 1]
        hidden, logits = buffers.slab_hidden[:size], buffers.slab_logits[:size]
        ops.gather(buffers.scratch[output], batch.logit_tokens[rows], hidden, live)
        requests, positions = batch.logit_requests[rows], batch.logit_positions[rows]
        lora_rows = LoRARows(requests, buffers.requests.lora_slots) if key.loras else None
        head(hidden, logits, Rows(ops, live, breakable, lora_rows))
        ops.sample(logits, options, requests, positions, buffers.samples[rows], live)


@dataclass(frozen=True)
class _Stages:
    model: Decoder
    is_target: bool
    lookup: LookupSettings | None = None

    def program(self, buffers: StepBuffers, shapes: StepShapes) -> Program:
        return Program(buffers, (self.forward, self.sample), shapes, min(self.model.needs.supports), self.is_target)

    def forward(self, buffers: StepBuffers, key: GraphKey, breakable: Breakable) -> None:
        ops, table, batch = buffers.backend.ops, self._table(buffers), buffers.input_batch_for(key)
        ops.prepare_inputs(table, batch, buffers.capacity.block_size, SLAB_ROWS, self.is_target)
        if window := buffers.window_inputs(batch):  # The same layout again, for its slots.
            ops.prepare_inputs(*window, buffers.capacity.block_size, SLAB_ROWS, self.is_target)
        if buffers.states:
            # A drafter that could not draft from a request's newest token is given that token again.
            ops.mark_state(table, batch, buffers.state_marks, int(not self.is_target))
        step = build_step(buffers, batch, key, breakable)
        if key.loras:
            ops.token_requests(batch, requests := step.scratch[_TOKEN_REQUESTS].view(torch.int32)[:, 0])
            step = replace(step, lora_rows=LoRARows(requests, buffers.requests.lora_slots))
        self.model.forward(self.model.embed(step), step)

    def sample(self, buffers: StepBuffers, key: GraphKey, breakable: Breakable) -> None:
        ops, table, batch = buffers.backend.ops, self._table(buffers), buffers.input_batch_for(key)
        sample_logit_rows(buffers, key, breakable, self.model.output, self.model.lm_head, table)
        if self.is_target:
            ops.accept(table, batch, buffers.samples.token_ids, buffers.outcomes[: key.requests])
        else:
            ops.append_draft(table, batch, buffers.samples.token_ids)
        if self.lookup:
            shortest, longest, spec_factor, *_ = self.lookup
            cache, order = cast(ReplyCache, buffers.extra), buffers.lookup_order
            ops.lookup(table, batch, cache, order, shortest, longest, round(spec_factor * CERTAIN))

    def _table(self, buffers: StepBuffers) -> RequestTable:
        return buffers.requests.table if self.is_target else buffers.requests.drafting_table
