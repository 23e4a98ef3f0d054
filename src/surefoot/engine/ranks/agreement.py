"""Ranks run every step in lockstep, so at start-up they must agree on all that shapes one."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from surefoot.backends.interface import Backend
from surefoot.backends.ranks import Ranks
from surefoot.checkpoint.checksums import whole_checksums
from surefoot.engine.loading import ModelSource
from surefoot.engine.options import EngineOptions
from surefoot.errors import ConfigError
from surefoot.graphs.limits import Capacity
from surefoot.version import __version__

# Files may lie elsewhere on each node. What they hold is compared once it has been read.
_OWN_OPTIONS = ("node_rank", "master_addr", "revision", "tokenizer", "chat_template", "speculative_config")


def require_same_settings(ranks: Ranks, options: EngineOptions, backend: Backend, target: ModelSource) -> None:
    speculation = asdict(options.speculation) if options.speculation else {}
    facts = {name: value for name, value in options.as_keywords().items() if name not in _OWN_OPTIONS}
    facts |= {"speculative_config": {name: speculation[name] for name in speculation.keys() - {"model", "revision"}}}
    facts["the model's config"] = repr(target.config)
    _require_same(ranks, facts | {"Surefoot's version": __version__, "the kind of processor": backend.kernel_set})


def _require_same(ranks: Ranks, facts: Mapping[str, Any]) -> None:
    leaders, *others = ranks.exchange(facts)
    for rank, theirs in enumerate(others, 1):
        for name in leaders:
            if leaders[name] != theirs[name]:
                raise ConfigError(
                    f"Ranks 0 and {rank} differ in {name}: {leaders[name]!r:.200} and {theirs[name]!r:.200}. "
                    "Give every node the same flags, files and kind of machine."
                )


def smallest_capacity(ranks: Ranks, own: Capacity) -> Capacity:
    """Ranks may have different shares of the heads, and different amounts of free memory."""
    capacities = ranks.exchange(asdict(own))
    return Capacity(**{name: min(each[name] for each in capacities) for name in capacities[0]})


def every_checksum(ranks: Ranks, target: ModelSource) -> list[tuple[str, int]]:
    """Once the weights have been read. Every rank reads the norms, so other weights on one node show there."""
    pieces = {tuple(piece) for own in ranks.exchange(list(target.checkpoint.tensor_checksums)) for piece in own}
    if len({piece[:-1] for piece in pieces}) < len(pieces):
        raise ConfigError(f"The ranks have read different weights for {target.name}. Give every node the same files.")
    return whole_checksums(pieces)
