"""Fits the weights, the cache and the context into memory."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from surefoot.backends.interface import Backend
from surefoot.backends.request_table import BAD_WORDS_ROOM, MOST_BIASES, MOST_STOPS
from surefoot.config.options import EngineOptions
from surefoot.errors import ConfigError
from surefoot.graphs.buffers import SLAB_ROWS
from surefoot.models.loader import ModelSource
from surefoot.spec_decode.drafter import DrafterModel

_log = logging.getLogger(__name__)

# Of the memory that the weights leave.
_DEFAULT_CACHE_SHARE = 0.5
# Of the weights' size.
_IDLE_SHARE = 0.5
_FEWEST_CONTEXTS = 64
# Of the memory that the weights leave: the most for the state of running requests, and for its snapshots.
_STATE_SHARE = 0.4
_SNAPSHOT_SHARE = 0.1
_MOST_SNAPSHOTS = 64

Models = Sequence[DrafterModel]


@dataclass(frozen=True)
class CacheSize:
    blocks: int
    idle_blocks: int  # How many to keep for prefix hits before reusing the oldest.
    max_model_len: int
    total_bytes: int


@dataclass(frozen=True)
class StateSize:
    requests: int
    snapshots: int
    total_bytes: int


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
    """What a rank's share of the weights will leave."""
    needed = (target.weight_bytes + drafter_bytes) // ranks
    if needed > available:
        names = f"{target.name} and its drafter" if drafter_bytes else target.name
        narrower = " or dtype bfloat16" if target.dtype.itemsize > 2 and not target.bits else ""
        bits = target.bits or (8 if target.checkpoint.scaling else None)
        narrower += {None: " or quantization int8", 8: " or quantization int4"}.get(bits, "")
        raise ConfigError(
            f"The weights of {names} need {_gib(needed)} of memory{' on each rank' * (ranks > 1)}, and "
            f"{_gib(available)} is available. "
            f"Free some memory, or use a smaller model{narrower}."
        )
    return available - needed


def buffer_bytes(
    models: Models, step_tokens: int, requests: int, num_drafts: int, context: int, vocab_size: int
) -> int:
    """An upper bound on the step buffers and the request table."""
    rows = max(step_tokens + requests, requests * (1 + num_drafts))
    scratch = rows * sum(scratch.width for model in models for scratch in model.needs.scratch)
    # A block drafter has up to three slabs of logits.
    logits = SLAB_ROWS * vocab_size * (3 * len(models) - 2)
    table = requests * (
        2 * context + (1 + num_drafts) * vocab_size // 32 + 2 * MOST_BIASES + MOST_STOPS + BAD_WORDS_ROOM
    )
    return 4 * (scratch + logits + table)


def state_size(models: Models, requests: int, num_drafts: int, prefix_caching: bool, spare: int) -> StateSize:
    each = 4 * sum(spec.parts * spec.part_size(num_drafts) for model in models for spec in model.needs.states)
    if each == 0:
        return StateSize(requests, 0, 0)
    fitting = int(spare * _STATE_SHARE) // each
    if fitting < 1:
        raise ConfigError(
            f"A request's recurrent state needs {each:,} bytes, which is too much of the {_gib(max(0, spare))} that "
            "the weights leave. Free some memory, or raise gpu_memory_utilization."
        )
    if fitting < requests:
        _log.warning("Memory holds the recurrent state of %d requests, so max_num_seqs is limited to that.", fitting)
    snapshots = max(1, min(int(spare * _SNAPSHOT_SHARE) // each, _MOST_SNAPSHOTS)) if prefix_caching else 0
    requests = min(requests, fitting)
    return StateSize(requests, snapshots, (requests + snapshots) * each)


def cache_size(
    options: EngineOptions, backend: Backend, models: Models, context: int, spare: int, weights: int
) -> CacheSize:
    """`spare` is what the weights and the step buffers leave."""
    block_bytes = sum(
        spec.entries(options.block_size) * spec.elements * model.dtype.itemsize
        for model in models
        for spec in model.needs.caches
    )
    context_blocks = -(-context // options.block_size)
    given = options.num_gpu_blocks_override
    if given is None and options.kv_cache_memory_bytes is not None:
        given = options.kv_cache_memory_bytes // block_bytes
    if given is not None and given * block_bytes > spare:
        raise ConfigError(
            f"A cache of {given:,} blocks needs {_gib(given * block_bytes)}, and the weights leave {_gib(spare)}. "
            "Lower kv_cache_memory_bytes or num_gpu_blocks_override."
        )
    if given is not None:
        blocks = idle_blocks = given
    elif backend.commits_lazily and options.gpu_memory_utilization is None:
        # Unless the operator has sized the cache, the rest of the machine gets the memory that old prefixes would take.
        idle_blocks = max(int(weights * _IDLE_SHARE) // block_bytes, context_blocks)
        blocks = min(
            int(spare * _DEFAULT_CACHE_SHARE) // block_bytes, options.max_num_seqs * context_blocks + idle_blocks
        )
    else:
        # As much again as the requests could ever hold is enough for their prefixes.
        blocks = idle_blocks = min(
            spare // block_bytes, 2 * max(options.max_num_seqs, _FEWEST_CONTEXTS) * context_blocks
        )
    slots = blocks * options.block_size
    if slots < (options.max_model_len or 1):
        raise ConfigError(
            f"The cache holds {slots:,} tokens, too few for a request of {context:,}, which needs "
            f"{context_blocks * block_bytes:,} bytes. "
            "Lower max_model_len, or raise gpu_memory_utilization, kv_cache_memory_bytes or num_gpu_blocks_override."
        )
    if slots < context:
        _log.warning(
            "The cache holds %d tokens, so the context is limited to that, not the model's %d.", slots, context
        )
    return CacheSize(blocks, idle_blocks, min(context, slots), blocks * block_bytes)
