"""Names all that the promise holds fixed. Engines with one fingerprint give the same bits for the same request."""

import hashlib
import json
from collections.abc import Set
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

import msgspec
import torch

from surefoot.backends.interface import Backend
from surefoot.checkpoint.weights import VISION_TOWERS
from surefoot.config.options import EngineOptions
from surefoot.engine.known_answer import deviations
from surefoot.host.machine import processor_name
from surefoot.models.loader import ModelSource
from surefoot.version import __version__

# The options that change the arithmetic, other than through the loaded model. No fast path belongs here.
_OPTIONS = ("attention_backend", "load_format")


def weights_digest(checksums: list[tuple[str, int]]) -> str:
    """Names the weights by their content, whatever the release, the machine and the folder."""
    return _digest(sorted(each for each in checksums if not each[0].startswith(VISION_TOWERS)))


def vision_digest(target: ModelSource, checksums: list[tuple[str, int]]) -> str | None:
    """Likewise, all that only an image passes through."""
    tower = sorted(each for each in checksums if each[0].startswith(VISION_TOWERS))
    return _digest([target.preprocessor, tower]) if target.config.vision else None


def fingerprint(
    options: EngineOptions,
    target: ModelSource,
    backend: Backend,
    checksums: list[tuple[str, int]],
    rope_factors: str | None = None,
    fp8_caches: Set[int] = frozenset(),
) -> str:
    config = _as_json(target.config)
    del config["max_positions"]  # It limits requests, and changes no answer.
    facts = {
        "version": __version__,
        "kernels": backend.kernel_set,
        "architecture": target.checkpoint.config.architecture,
        "config": config,
        "weights": weights_digest(checksums),
        "dtype": target.dtype,
        **{name: getattr(options, name) for name in _OPTIONS},
        "quantization": target.quantization.name if target.quantization else "none",  # fp8 rounds nothing.
        # Only then does torch compute a part of each step, or make up the weights.
        "torch": (options.attention_backend == "torch" or options.load_format == "dummy") and str(torch.__version__),
        "quantization_config": target.quant_method,
        **({"vision": vision_digest(target, checksums)} if target.config.vision else {}),
        **({"longrope": rope_factors} if rope_factors else {}),  # The served context chooses them.
        **({"fp8_kv_caches": fp8_caches} if fp8_caches else {}),
    }
    # torch and its BLAS choose their kernels by the processor.
    if (wrong := deviations(backend)) or (options.attention_backend == "torch" and backend.kernel_set is None):
        facts["processor"] = [processor_name(), torch.backends.cpu.get_cpu_capability(), wrong]
    return f"fp_{_digest(facts)[:16]}"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=_as_json).encode()).hexdigest()


def _as_json(value: Any) -> Any:
    """A field at its default is left out, so that a new option changes no fingerprint of a model that lacks it."""
    if is_dataclass(value):
        return {each.name: own for each in fields(value) if (own := getattr(value, each.name)) != each.default}
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if isinstance(value, Enum | torch.dtype):
        return str(value)
    if isinstance(value, Set | range):
        return sorted(value)
    raise TypeError(f"A config cannot hold a {type(value).__name__}.")
