"""Fits the weights, the step buffers, the recurrent state and the KV cache into memory.

No size is derived here a second time: the real allocation runs against a backend that only counts.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple, cast

import torch
from torch import Tensor

from surefoot.backends.interface import Backend
from surefoot.config.options import EngineOptions
from surefoot.errors import ConfigError
from surefoot.graphs.limits import WINDOW_MARGIN, Capacity
from surefoot.models.decoder import Decoder
from surefoot.models.loader import MemoryCounter, ModelSource
from surefoot.ops.paged_attention import KVCache, KVCacheSpec
from surefoot.quantization.integer import INT4, INT8
from surefoot.quantization.shape_only import shape_only
from surefoot.runner.model_program import target_program
from surefoot.runner.prompt_logprobs import PromptLogprobsRunner
from surefoot.spec_decode.drafter import DrafterSpec

MAX_CONTEXT = 1 << 24  # RoPE takes a position as a float32, which tells no larger ones apart.

# Of the memory that the weights leave.
_DEFAULT_CACHE_FRACTION = 0.5
# Of the weights' size.
_IDLE_FRACTION = 0.5
_FEWEST_CONTEXTS = 64
# Of the memory that the weights leave: the most for the state of running requests, and for its snapshots.
_STATE_FRACTION = 0.4
_SNAPSHOT_FRACTION = 0.1
_MOST_SNAPSHOTS = 64
_KEPT_FRACTION = 0.7  # Of the KV cache's blocks, beside a drafter that is there by default.


class Blocks(NamedTuple):
    """A number for each group of the KV cache."""

    full: int
    window: int

    def total(self, each: "Blocks") -> int:
        return self.full * each.full + self.window * each.window


class _Footprint(NamedTuple):
    """In bytes, for the target and its drafter together."""

    buffers: int  # The step buffers and the request table.
    state: int  # The recurrent state of one request.
    block: Blocks  # One block of the KV cache.


class MemoryPlan(NamedTuple):
    capacity: Capacity
    idle_blocks: Blocks  # How many to keep for prefix hits before reusing the oldest.
    block_bytes: Blocks
    warnings: list[str]


class _BufferCounter(MemoryCounter):
    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self.bytes += math.prod(shape) * dtype.itemsize
        return shape_only(shape, dtype)

    def kv_cache(self, spec: KVCacheSpec, blocks: int, block_size: int, dtype: torch.dtype) -> KVCache:
        """Its keys have the size of one block's keys and values."""
        block = shape_only((spec.entries(block_size), spec.entry_bytes(dtype)), torch.uint8)
        return KVCache(block, shape_only((0,), dtype), block_size, spec.tokens_per_entry)


def _gib(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB"


def context_length(options: EngineOptions, target: ModelSource) -> int:
    limit = target.config.max_positions
    if options.max_model_len is not None and options.max_model_len > limit:
        raise ConfigError(
            f"max_model_len is {options.max_model_len:,}, but {options.model} has only {limit:,} positions. "
            f"Give {limit:,} or less."
        )
    if (context := options.max_model_len or limit) > MAX_CONTEXT:
        raise ConfigError(
            f"{options.model} would be served with {context:,} positions, and the limit is {MAX_CONTEXT:,}. "
            "Give a max_model_len within it."
        )
    return context


def require_room_for_rope(target: ModelSource, context: int, spare: int) -> None:
    """Before the tables are computed. The model was counted with one position."""
    if (needed := target.shape_only.needs.rope_bytes * context) > spare:
        raise ConfigError(
            f"RoPE's tables for the {context:,} positions of {target.name} need {_gib(needed)} of memory, and the "
            f"weights leave {_gib(spare)}. Give a smaller max_model_len."
        )


def spare_bytes(target: ModelSource, drafter_bytes: int, available: int, options: EngineOptions) -> int:
    """What a rank's shard of the weights will leave."""
    ranks, replicas = options.tensor_parallel_size, options.data_parallel_size
    needed = (target.weight_bytes + drafter_bytes) // ranks
    if needed > available:
        names = f"{target.name} and its drafter" if drafter_bytes else target.name
        narrower = " or dtype bfloat16" if target.dtype.itemsize > 2 and not target.quantization else ""
        # Only what is wider than its format is rounded at load.
        narrower += next(
            (f" or quantization {each.name}" for each in (INT8, INT4) if each.bits < target.usual_bits), ""
        )
        narrower += " or language_model_only" * bool(target.config.vision)
        raise ConfigError(
            f"The weights of {names} need {_gib(needed)} of memory{' on each rank' * (ranks > 1)}, and "
            f"{_gib(available)} is available{f' to each of {replicas} replicas' * (replicas > 1)}. "
            f"Free some memory, {'lower data_parallel_size, ' * (replicas > 1)}or use a smaller model{narrower}."
        )
    return available - needed


def plan(
    options: EngineOptions,
    backend: Backend,
    target: ModelSource,
    model: Decoder,
    drafter: DrafterSpec | None,
    spare: int,
) -> MemoryPlan:
    """`spare` is what is left once the models have loaded."""
    step_tokens, context = options.max_num_batched_tokens or backend.step_tokens, context_length(options, target)
    speculation, warnings = options.speculation, []
    if step_tokens < model.needs.unsplit_tokens:
        step_tokens = model.needs.unsplit_tokens
        warnings.append(
            f"An image's {step_tokens} tokens must share a step, so max_num_batched_tokens is raised to that."
        )
    windows = (spec.sliding_window or context for spec in model.needs.kv_caches)
    wanted = Capacity(
        max_num_seqs=min(options.max_num_seqs, step_tokens),
        max_num_batched_tokens=step_tokens,
        max_model_len=context,
        vocab_size=target.config.vocab_size,
        block_size=options.block_size,
        num_blocks=0,
        num_drafts=drafter.num_drafts if drafter else speculation.num_drafts if speculation else 0,
        drafts_vary=speculation is not None and speculation.enable_adaptive_verification,
        max_loras=options.max_loras * options.enable_lora,
        sliding_window=max((window for window in windows if window < context), default=0),
        unsplit_tokens=model.needs.unsplit_tokens,
    )
    sizes = _footprint(model, drafter, wanted, options)
    if not backend.commits_lazily:
        spare -= sizes.buffers
    num_seqs, snapshots = _fit_state(sizes.state, wanted.max_num_seqs, options.enable_prefix_caching, spare)
    spare = max(0, spare - (num_seqs + snapshots) * sizes.state)
    weights = target.weight_bytes // options.tensor_parallel_size
    blocks, idle_blocks = _fit_kv_cache(options, backend, sizes.block, wanted, spare, weights)
    max_model_len = min(context, blocks.full * options.block_size)
    capacity = replace(
        wanted,
        max_num_seqs=num_seqs,
        max_model_len=max_model_len,
        num_blocks=blocks.full,
        num_window_blocks=blocks.window,
        num_snapshots=snapshots,
    )
    if num_seqs < wanted.max_num_seqs:
        warnings.append(f"Memory holds the recurrent state of {num_seqs} requests, so max_num_seqs is limited to that.")
    if max_model_len < context:
        could_take_more = 0 < blocks.window < blocks.full and sizes.block.full > 0
        warnings.append(
            f"The KV cache holds {max_model_len} tokens, so the context is limited to that, not the model's {context}."
            + " A longer max_model_len may fit, with less room for short requests." * could_take_more
        )
    if 0 < (slots := blocks.window * options.block_size) < min(max_model_len, wanted.sliding_window + step_tokens):
        warnings.append(
            f"The sliding-window layers have room for only {slots:,} tokens, so long prompts go in short chunks and "
            "few requests run at once. Lower max_model_len, or give the KV cache more memory."
        )
    return MemoryPlan(capacity, idle_blocks, sizes.block, warnings)


def describe(capacity: Capacity, block_bytes: Blocks, fp8: bool = False) -> str:
    blocks = Blocks(capacity.num_blocks, capacity.num_window_blocks)
    tokens, window_tokens = (count * capacity.block_size for count in blocks)
    said = f"the {'FP8 ' * fp8}KV cache holds {tokens:,} tokens in up to {_gib(blocks.total(block_bytes))}"
    if window := capacity.sliding_window:
        said += f"; its sliding-window layers keep each request's last {window:,}, and {window_tokens:,} in all"
    return said


def has_room_for(
    options: EngineOptions, backend: Backend, target: ModelSource, model: Decoder, drafter: DrafterSpec, spare: int
) -> bool:
    """For a drafter that nobody has asked for: it must leave the context as it is, and most of the KV cache."""
    left = spare - drafter.weight_bytes // options.tensor_parallel_size
    try:
        without, beside = (
            plan(options, backend, target, model, *each).capacity for each in ((None, spare), (drafter, left))
        )
    except ConfigError:
        return False
    keeps_cache = beside.num_blocks >= _KEPT_FRACTION * without.num_blocks
    return left > 0 and keeps_cache and beside.max_model_len == without.max_model_len


def _footprint(model: Decoder, drafter: DrafterSpec | None, capacity: Capacity, options: EngineOptions) -> _Footprint:
    counter = _BufferCounter()
    lookup = options.speculation.lookup(beside_model=drafter is not None) if options.speculation else None
    target = target_program(model, cast(Backend, counter), capacity, options.max_logprobs, lookup)
    PromptLogprobsRunner(model, target.buffers)
    programs = [target, drafter.allocate(target)] if drafter else [target]
    states = [state.slots for program in programs for state in program.buffers.states]
    buffers = counter.bytes - sum(slots.nbytes for slots in states)
    block = sum(cache.keys.nbytes for program in programs for cache in program.buffers.kv_caches)
    window_block = sum(each.buffers.kv_caches[i].keys.nbytes for each in programs for i in each.buffers.window_caches)
    return _Footprint(buffers, sum(slots[0].nbytes for slots in states), Blocks(block - window_block, window_block))


def _fit_state(each: int, requests: int, prefix_caching: bool, spare: int) -> tuple[int, int]:
    """How many requests can run, and how many snapshots there are."""
    if each == 0:
        return requests, 0
    fitting = int(spare * _STATE_FRACTION) // each
    if fitting < 1:
        raise ConfigError(
            f"A request's recurrent state needs {each:,} bytes, which is too much of the {_gib(max(0, spare))} that "
            "the weights leave. Free some memory, or raise gpu_memory_utilization."
        )
    snapshots = max(1, min(int(spare * _SNAPSHOT_FRACTION) // each, _MOST_SNAPSHOTS)) if prefix_caching else 0
    return min(requests, fitting), snapshots


def _fit_kv_cache(
    options: EngineOptions, backend: Backend, sizes: Blocks, wanted: Capacity, spare: int, weights: int
) -> tuple[Blocks, Blocks]:
    """The numbers of blocks, and how many of them may be kept idle."""
    groups = _Groups(sizes, wanted, options.max_model_len is not None)
    context, requests = groups.one_request.full, options.max_num_seqs
    if (given := options.num_gpu_blocks_override) is not None:
        blocks = idle = Blocks(given, given if sizes.window else 0)
    elif backend.commits_lazily and options.gpu_memory_utilization is None and options.kv_cache_memory_bytes is None:
        # Unless the operator has sized it, the rest of the machine gets the memory that old prefixes would take.
        full, window = groups.balanced(int(weights * _IDLE_FRACTION))
        idle = Blocks(max(full, context), max(window, int(context / groups.ratio), 2 * groups.kept))
        most = Blocks(
            requests * context + idle.full, requests * groups.one_request.window + groups.chunks + idle.window
        )
        blocks = groups.divide(int(spare * _DEFAULT_CACHE_FRACTION), most)
    else:
        # As much again as the requests could ever hold is enough for their prefixes.
        requests = 2 * max(requests, _FEWEST_CONTEXTS)
        most = Blocks(requests * context, requests * groups.kept + groups.chunks)
        if (budget := options.kv_cache_memory_bytes) is not None and sizes.full:
            most = most._replace(full=budget // sizes.full)
        blocks = idle = groups.divide(spare if budget is None else budget, most)
    if (needed := blocks.total(sizes)) > spare:
        raise ConfigError(
            f"A KV cache of {blocks.full:,} blocks needs {_gib(needed)}, and the weights leave {_gib(spare)}. "
            "Lower kv_cache_memory_bytes or num_gpu_blocks_override."
        )
    slots = blocks.full * options.block_size
    if slots < (options.max_model_len or 1):
        raise ConfigError(
            f"The KV cache holds {slots:,} tokens, too few for a request of {wanted.max_model_len:,}, which needs "
            f"{groups.one_request.total(sizes):,} bytes. "
            "Lower max_model_len, or raise gpu_memory_utilization, kv_cache_memory_bytes or num_gpu_blocks_override."
        )
    return blocks, idle


class _Groups:
    """Divides memory between the full-attention group and the sliding-window group.

    Short requests want as many blocks of one as of the other, and long ones mostly the first. At `ratio`, both kinds
    get the same share of what a cache made for them alone would hold, which is over a half.
    """

    def __init__(self, sizes: Blocks, capacity: Capacity, context_is_given: bool) -> None:
        self._sizes = sizes
        self._context_is_given = context_is_given
        context = capacity.blocks_for(capacity.max_model_len)
        # A window may begin inside a block, and two steps of drafts and a drafter's lookahead lie ahead of it,
        # or a whole image.
        ahead = max(3 * capacity.num_drafts, capacity.unsplit_tokens + capacity.num_drafts)
        window = min(context, 1 + capacity.blocks_for(capacity.sliding_window + ahead))
        self.one_request = Blocks(context, window if sizes.window else 0)
        self.kept = window + capacity.blocks_for(WINDOW_MARGIN)  # For a hit at the end of a prompt.
        self.chunks = 2 * capacity.blocks_for(capacity.max_num_batched_tokens)  # Of a prefill, in flight.
        self.ratio = Fraction(context * sum(sizes), context * sizes.full + window * sizes.window)

    def balanced(self, budget: int) -> Blocks:
        window = budget / (self.ratio * self._sizes.full + self._sizes.window)
        return Blocks(int(window * self.ratio), int(window))

    def divide(self, budget: int, most: Blocks) -> Blocks:
        """`most` is what could be of any use."""
        sizes, one = self._sizes, self.one_request
        if not sizes.window:
            return Blocks(min(budget // sizes.full, most.full), 0)
        if (alike := budget // sum(sizes)) < one.window:  # No request could be long enough to release a block.
            return Blocks(alike, alike)
        window = min(max(self.balanced(budget).window, one.window + self.chunks), alike, most.window)
        if self._context_is_given:
            window = max(one.window, min(window, (budget - one.full * sizes.full) // sizes.window))
        # If every layer has a window, the full-attention group only finds prefixes, and its blocks take no memory.
        full = (budget - window * sizes.window) // sizes.full if sizes.full else math.ceil(window * self.ratio)
        return Blocks(min(full, most.full), min(window, most.full))
