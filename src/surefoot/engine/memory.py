"""Fits the weights, the step buffers, the recurrent state and the KV cache into memory.

No size is derived here a second time: the real allocation runs against a backend that only counts.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from surefoot.backends.interface import Backend
from surefoot.config.options import EngineOptions
from surefoot.errors import ConfigError
from surefoot.graphs.limits import Capacity
from surefoot.models.decoder import Decoder
from surefoot.models.loader import MemoryCounter, ModelSource
from surefoot.ops.paged_attention import KVCache, KVCacheSpec
from surefoot.quantization.shape_only import shape_only
from surefoot.runner.model_program import target_program
from surefoot.runner.prompt_logprobs import PromptLogprobsRunner
from surefoot.spec_decode.drafter import DrafterSpec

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


class _Footprint(NamedTuple):
    """In bytes, for the target and its drafter together."""

    buffers: int  # The step buffers and the request table.
    state: int  # The recurrent state of one request.
    block: int  # One block of the KV cache.


class MemoryPlan(NamedTuple):
    capacity: Capacity
    idle_blocks: int  # How many to keep for prefix hits before reusing the oldest.
    kv_cache_bytes: int
    warnings: list[str]


class _BufferCounter(MemoryCounter):
    def __init__(self) -> None:
        super().__init__()
        self.block_bytes = 0

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self.bytes += math.prod(shape) * dtype.itemsize
        return shape_only(shape, dtype)

    def kv_cache(self, spec: KVCacheSpec, blocks: int, block_size: int, dtype: torch.dtype) -> KVCache:
        self.block_bytes += spec.entries(block_size) * spec.elements * dtype.itemsize
        return KVCache(unused := shape_only((0,), dtype), unused, block_size, spec.tokens_per_entry)


def _gib(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB"


def context_length(options: EngineOptions, target: ModelSource) -> int:
    limit = target.config.max_positions
    if options.max_model_len is not None and options.max_model_len > limit:
        raise ConfigError(
            f"max_model_len is {options.max_model_len:,}, but {options.model} has only {limit:,} positions. "
            f"Give {limit:,} or less."
        )
    return options.max_model_len or limit


def spare_bytes(target: ModelSource, drafter_bytes: int, available: int, ranks: int) -> int:
    """What a rank's shard of the weights will leave."""
    needed = (target.weight_bytes + drafter_bytes) // ranks
    if needed > available:
        names = f"{target.name} and its drafter" if drafter_bytes else target.name
        narrower = " or dtype bfloat16" if target.dtype.itemsize > 2 and not target.quantization else ""
        bits = target.quantization.bits if target.quantization else 8 if target.checkpoint.quant_method else None
        narrower += {None: " or quantization int8", 8: " or quantization int4"}.get(bits, "")
        raise ConfigError(
            f"The weights of {names} need {_gib(needed)} of memory{' on each rank' * (ranks > 1)}, and "
            f"{_gib(available)} is available. "
            f"Free some memory, or use a smaller model{narrower}."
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
    speculation = options.speculation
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
    )
    sizes = _footprint(model, drafter, wanted, options)
    if not backend.commits_lazily:
        spare -= sizes.buffers
    num_seqs, snapshots = _fit_state(sizes.state, wanted.max_num_seqs, options.enable_prefix_caching, spare)
    spare = max(0, spare - (num_seqs + snapshots) * sizes.state)
    weights = target.weight_bytes // options.tensor_parallel_size
    blocks, idle_blocks = _fit_kv_cache(options, backend, sizes.block, context, spare, weights)
    max_model_len = min(context, blocks * options.block_size)
    capacity = replace(
        wanted, max_num_seqs=num_seqs, max_model_len=max_model_len, num_blocks=blocks, num_snapshots=snapshots
    )
    warnings = []
    if num_seqs < wanted.max_num_seqs:
        warnings.append(f"Memory holds the recurrent state of {num_seqs} requests, so max_num_seqs is limited to that.")
    if max_model_len < context:
        warnings.append(
            f"The KV cache holds {max_model_len} tokens, so the context is limited to that, not the model's {context}."
        )
    return MemoryPlan(capacity, idle_blocks, blocks * sizes.block, warnings)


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
    return _Footprint(buffers, sum(slots[0].nbytes for slots in states), counter.block_bytes)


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
    options: EngineOptions, backend: Backend, block_bytes: int, context: int, spare: int, weights: int
) -> tuple[int, int]:
    """The number of blocks, and how many of them may be kept idle."""
    context_blocks = -(-context // options.block_size)
    given = options.num_gpu_blocks_override
    if given is None and options.kv_cache_memory_bytes is not None:
        given = options.kv_cache_memory_bytes // block_bytes
    if given is not None and given * block_bytes > spare:
        raise ConfigError(
            f"A KV cache of {given:,} blocks needs {_gib(given * block_bytes)}, and the weights leave {_gib(spare)}. "
            "Lower kv_cache_memory_bytes or num_gpu_blocks_override."
        )
    if given is not None:
        blocks = idle_blocks = given
    elif backend.commits_lazily and options.gpu_memory_utilization is None:
        # Unless the operator has sized it, the rest of the machine gets the memory that old prefixes would take.
        idle_blocks = max(int(weights * _IDLE_FRACTION) // block_bytes, context_blocks)
        blocks = min(
            int(spare * _DEFAULT_CACHE_FRACTION) // block_bytes, options.max_num_seqs * context_blocks + idle_blocks
        )
    else:
        # As much again as the requests could ever hold is enough for their prefixes.
        blocks = idle_blocks = min(
            spare // block_bytes, 2 * max(options.max_num_seqs, _FEWEST_CONTEXTS) * context_blocks
        )
    slots = blocks * options.block_size
    if slots < (options.max_model_len or 1):
        raise ConfigError(
            f"The KV cache holds {slots:,} tokens, too few for a request of {context:,}, which needs "
            f"{context_blocks * block_bytes:,} bytes. "
            "Lower max_model_len, or raise gpu_memory_utilization, kv_cache_memory_bytes or num_gpu_blocks_override."
        )
    return blocks, idle_blocks
