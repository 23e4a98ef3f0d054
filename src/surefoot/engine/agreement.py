"""What the ranks compare and agree on at start-up. Every rank makes the same calls, in the same order."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from surefoot.backends.interface import Backend
from surefoot.checkpoint.checksums import tensor_name, whole_checksums
from surefoot.config.options import EngineOptions
from surefoot.distributed.sharding import Ranks
from surefoot.engine.fingerprint import fingerprint
from surefoot.engine.known_answer import deviations
from surefoot.errors import ConfigError
from surefoot.graphs.limits import Capacity
from surefoot.models.loader import ModelSource, WeightSource
from surefoot.spec_decode.drafter import DrafterSpec
from surefoot.version import __version__

# Files may lie elsewhere on each node, so what they hold is compared. Only rank 0 reads or writes text.
_OWN_OPTIONS = (
    *("node_rank", "master_addr", "master_port", "threads", "revision", "download_dir", "hf_token"),
    *("tokenizer", "tokenizer_revision", "chat_template", "chat_template_content_format"),
    *("default_chat_template_kwargs", "generation_config", "override_generation_config"),
    *("allowed_media_domains", "allowed_local_media_path"),
    *("engine_heartbeat_timeout", "engine_step_timeout"),
)


def require_same_settings(
    ranks: Ranks, options: EngineOptions, backend: Backend, target: ModelSource, drafter: DrafterSpec | None
) -> None:
    facts: dict[str, Any] = {"Surefoot's version": __version__, "the kind of processor": backend.kernel_set}
    facts["what fails the known-answer check"] = deviations(backend)
    facts |= {name: value for name, value in options.as_keywords().items() if name not in _OWN_OPTIONS}
    speculation = asdict(options.speculation) if options.speculation else {}
    facts["speculative_config"] = {name: speculation[name] for name in speculation.keys() - {"model", "revision"}}
    facts |= _model_facts("the model's", target, target.config)
    if drafter:
        facts |= _model_facts("the drafter's", drafter.weights, drafter.model_config)
    _require_same(ranks, facts | {"the fingerprint without the weights": fingerprint(options, target, backend, [])})


def _model_facts(whose: str, source: WeightSource, config: object) -> dict[str, str]:
    facts = {"architectures": source.checkpoint.config.raw("architectures"), **vars(config)}
    facts |= {"dtype": source.dtype, "quantization_config": source.quant_method}
    return {f"{whose} {name}": str(value) for name, value in facts.items()}


def _require_same(ranks: Ranks, facts: Mapping[str, Any]) -> None:
    first, *others = ranks.exchange(facts)
    for rank, theirs in enumerate(others, 1):
        for name in first | theirs:
            if first.get(name) != theirs.get(name):
                raise ConfigError(
                    f"Ranks 0 and {rank} differ in {name}: {first.get(name)!r:.200} and {theirs.get(name)!r:.200}. "
                    "Give every node the same flags, files and kind of machine."
                )


def smallest_capacity(ranks: Ranks, own: Capacity) -> Capacity:
    """Ranks may have different numbers of heads, and different amounts of free memory."""
    capacities = ranks.exchange(asdict(own))
    return Capacity(**{name: min(each[name] for each in capacities) for name in capacities[0]})


def require_same_weights(ranks: Ranks, target: WeightSource, drafter: DrafterSpec | None) -> None:
    """Once they have been read."""
    for source in (target, drafter and drafter.weights):
        if source and ranks.size > 1 and (name := _first_differing(ranks, source)):
            raise ConfigError(
                f"The ranks have read different weights for {source.name}, at {name}. Give every node the same files."
            )


def _first_differing(ranks: Ranks, source: WeightSource) -> str | None:
    """Node 0's ranks divide the bytes that only other nodes have read, and read them from their own files."""
    pieces = [set(map(tuple, each)) for each in ranks.exchange(source.pieces_read())]
    names = [set(map(tensor_name, each)) for each in pieces]
    if not_everywhere := set.union(*names) - set.intersection(*names):
        return min(not_everywhere)
    elsewhere = sorted(set.union(*pieces).difference(*pieces[: ranks.local_size]))
    own = elsewhere[ranks.tp_rank :: ranks.local_size] if ranks.tp_rank < ranks.local_size else []
    return next(filter(None, ranks.exchange(source.first_differing(own))), None)


def every_checksum(ranks: Ranks, target: WeightSource) -> list[tuple[str, int]]:
    pieces = {tuple(piece) for own in ranks.exchange(list(target.checkpoint.tensor_checksums)) for piece in own}
    if len({piece[:-1] for piece in pieces}) < len(pieces):
        raise ConfigError(f"The ranks have read different weights for {target.name}. Give every node the same files.")
    return whole_checksums(pieces)
