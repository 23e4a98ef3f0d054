"""Fits the weights, the cache and the context into memory."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from surefoot.engine.loading import ModelSource
from surefoot.engine.options import EngineOptions
from surefoot.errors import ConfigError
from surefoot.models.block_drafter import BlockDrafterModel
from surefoot.models.decoder import Decoder

_log = logging.getLogger(__name__)

# Of the memory that the weights leave.
_DEFAULT_CACHE_SHARE = 0.5


@dataclass(frozen=True)
class CacheSize:
    blocks: int
    idle_blocks: int  # How many to keep for prefix hits before reusing the oldest.
    max_model_len: int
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


def spare_bytes(target: ModelSource, drafter_bytes: int, available: int) -> int:
    """What the weights will leave."""
    needed = target.weight_bytes + drafter_bytes
    if needed > available:
        names = f"{target.name} and its drafter" if drafter_bytes else target.name
        narrower = " or dtype bfloat16" if target.dtype.itemsize > 2 else ""
        raise ConfigError(
            f"The weights of {names} need {_gib(needed)} of memory, and {_gib(available)} is available. "
            f"Free some memory, or use a smaller model{narrower}."
        )
    return available - needed


def cache_size(
    options: EngineOptions, models: Sequence[Decoder | BlockDrafterModel], context: int, spare: int, weights: int
) -> CacheSize:
    block_bytes = options.block_size * sum(
        2 * spec.heads * spec.head_dim * model.dtype.itemsize for model in models for spec in model.needs.caches
    )
    given = options.num_gpu_blocks_override
    if given is None and options.kv_cache_memory_bytes is not None:
        given = options.kv_cache_memory_bytes // block_bytes
    if given is None:
        most_ever_used = options.max_num_seqs * -(-context // options.block_size)
        # Unless the operator has sized the cache, old prefixes may take as much memory as the weights, and no more.
        idle_blocks = max(weights // block_bytes, -(-context // options.block_size))
        blocks = min(int(spare * _DEFAULT_CACHE_SHARE) // block_bytes, most_ever_used + idle_blocks)
    elif given * block_bytes > spare:
        raise ConfigError(
            f"A cache of {given:,} blocks needs {_gib(given * block_bytes)}, and the weights leave {_gib(spare)}. "
            "Lower kv_cache_memory_bytes or num_gpu_blocks_override."
        )
    else:
        blocks = idle_blocks = given
    slots = blocks * options.block_size
    if slots < (options.max_model_len or 1):
        raise ConfigError(
            f"The cache holds {slots:,} tokens, too few for a request of {context:,}, which needs "
            f"{-(-context // options.block_size) * block_bytes:,} bytes. "
            "Lower max_model_len, or raise kv_cache_memory_bytes or num_gpu_blocks_override."
        )
    if slots < context:
        _log.warning(
            "The cache holds %d tokens, so the context is limited to that, not the model's %d.", slots, context
        )
    return CacheSize(blocks, idle_blocks, min(context, slots), blocks * block_bytes)
