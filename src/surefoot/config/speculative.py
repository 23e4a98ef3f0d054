"""`--speculative-config`: the keys that each drafting method takes, and their checked form."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from surefoot.config.checks import ATTENTION_BACKENDS, QUANTIZATIONS
from surefoot.config.checks import OPTION_CHECKS as _check
from surefoot.errors import ConfigError

MAX_DRAFTS = 31
MAX_NGRAM = 64

_COMMON_KEYS = (
    "method",
    "num_speculative_tokens",
    "enforce_eager",
    "attention_backend",
    "enable_adaptive_verification",
)
_WEIGHT_KEYS = ("model", "revision", "quantization")


class Method(NamedTuple):
    keys: tuple[str, ...]  # Besides the common ones.
    in_target: bool = False  # Whether, given no model, it finds its weights in the target's checkpoint.


# `spec_decode.registry.DRAFTERS` has the code of each.
METHODS = {
    "ngram": Method(("prompt_lookup_min", "prompt_lookup_max")),
    "draft_model": Method(_WEIGHT_KEYS),
    "dflash": Method(_WEIGHT_KEYS),
    "dspark": Method(_WEIGHT_KEYS, in_target=True),
    "mtp": Method(_WEIGHT_KEYS, in_target=True),
    "eagle3": Method(_WEIGHT_KEYS),
}


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    method: str | None  # None leaves it to the model's config.
    model: str | None  # None for a method without weights.
    revision: str | None
    num_speculative_tokens: int | None  # None leaves it to the drafter, if that has a default.
    prompt_lookup_min: int = 1
    prompt_lookup_max: int = 8
    quantization: str
    enforce_eager: bool
    attention_backend: str
    enable_adaptive_verification: bool


def method_name(given: object) -> str:
    """vLLM has an alias of mtp for each family, and one of ngram for the GPU."""
    name = str(given).lower()
    return "mtp" if name.endswith("_mtp") else "ngram" if name == "ngram_gpu" else name


def parse_speculative_config(value: object, target: Mapping[str, Any]) -> SpeculativeConfig:
    """`target` has the engine's options, from which the drafter takes those of the same name by default."""
    given = _check.json_object("speculative_config", value, [each.name for each in fields(SpeculativeConfig)])
    model = _check.name("speculative_config's model", given["model"]) if "model" in given else None
    # vLLM also takes the name of a method without weights in place of a model.
    if model in METHODS and "model" not in METHODS[model].keys and str(given.get("method", model)).lower() == model:
        given["method"], model = given.pop("model"), None
    name = method_name(given["method"]) if "method" in given else None
    if name is not None or model is None:
        name = _check.choice("speculative_config's method", name, list(METHODS))
    method = METHODS[name] if name else Method(_WEIGHT_KEYS)
    for key in given:
        if key not in _COMMON_KEYS + method.keys:
            raise ConfigError(
                f"The method {name or 'of a model'} has no use for speculative_config's {key}. Remove one of them."
            )
    revision = _check.name("speculative_config's revision", given["revision"]) if "revision" in given else None
    if model is None and method.in_target:
        model, revision = target["model"], revision or target["revision"]
    if model is None and "model" in method.keys:
        raise ConfigError(f"The method {name} needs speculative_config's model: a hub name or a folder.")
    shortest, longest = _prompt_lookup_lengths(given)
    if (drafts := given.get("num_speculative_tokens")) is not None:
        drafts = _check.integer("num_speculative_tokens", drafts, 1, MAX_DRAFTS)
    # fp8 says what the target's checkpoint is, and nothing of the drafter's.
    quantization = given.get("quantization", "none" if target["quantization"] == "fp8" else target["quantization"])
    attention_backend = given.get("attention_backend", target["attention_backend"])
    adaptive = given.get("enable_adaptive_verification", True)
    return SpeculativeConfig(
        method=name,
        model=model,
        revision=revision,
        num_speculative_tokens=drafts,
        prompt_lookup_min=shortest,
        prompt_lookup_max=longest,
        enable_adaptive_verification=_check.flag("enable_adaptive_verification", adaptive),
        quantization=_check.choice("speculative_config's quantization", quantization, QUANTIZATIONS),
        enforce_eager=_check.flag("enforce_eager", given.get("enforce_eager", target["enforce_eager"])),
        attention_backend=_check.choice("attention_backend", attention_backend, ATTENTION_BACKENDS),
    )


def _prompt_lookup_lengths(given: Mapping[str, Any]) -> tuple[int, int]:
    shortest = given.get("prompt_lookup_min", SpeculativeConfig.prompt_lookup_min)
    shortest = _check.integer("prompt_lookup_min", shortest, 1, MAX_NGRAM)
    longest = given.get("prompt_lookup_max", max(SpeculativeConfig.prompt_lookup_max, shortest))
    return shortest, _check.integer("prompt_lookup_max", longest, shortest, MAX_NGRAM)
