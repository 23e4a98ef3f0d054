"""The periodic status line."""

import asyncio
import logging
import time

from surefoot.engine.core import Engine
from surefoot.scheduler.stats import Stats

_log = logging.getLogger(__name__)

INTERVAL_SECONDS = 10


async def log_status(engine: Engine) -> None:
    """Runs until it is cancelled. An idle server logs nothing."""
    before, began = engine.stats(), time.monotonic()
    while True:
        await asyncio.sleep(INTERVAL_SECONDS)
        after, now = engine.stats(), time.monotonic()
        if after.running or after.waiting or after.counters != before.counters:
            _log.info("%s", status_line(before, after, now - began))
        before, began = after, now


def status_line(before: Stats, after: Stats, seconds: float) -> str:
    """Rates and means are those of the interval."""
    old, new = before.counters, after.counters
    parts = [
        f"prompt {(new.prompt_tokens - old.prompt_tokens) / seconds:.1f} tokens/s",
        f"generation {(new.generation_tokens - old.generation_tokens) / seconds:.1f} tokens/s",
        f"{after.running} running",
        f"{after.waiting} waiting",
        f"cache {after.used_blocks / after.total_blocks:.1%} used",
    ]
    if queries := new.prefix_cache_queries - old.prefix_cache_queries:
        parts.append(f"prefix hit rate {(new.prefix_cache_hits - old.prefix_cache_hits) / queries:.1%}")
    if before.acceptance and after.acceptance:
        drafts = after.acceptance.drafts - before.acceptance.drafts
        accepted = after.acceptance.accepted_tokens - before.acceptance.accepted_tokens
        parts.append(f"mean acceptance length {1 + accepted / drafts:.2f}" if drafts else "nothing drafted")
    return f"status: {', '.join(parts)}"
