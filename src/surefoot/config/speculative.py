"""`--speculative-config`: the keys that each drafting method takes, and their checked form."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from surefoot.config.checks import ATTENTION_BACKENDS, QUANTIZATIONS
from surefoot.config.checks import OPTION_CHECKS as _check
from surefoot.errors import ConfigError

MAX_DRAFTS = 31
MAX_NGRAM = 64
NO_DRAFTS = {"method": "none"}
_MOST_CACHED_REPLIES = 100_000
_TOKENS_PER_CACHED_REPLY = 128

_COMMON_KEYS = (
    "method",
    "num_speculative_tokens",
    "enforce_eager",
    "attention_backend",
    "enable_adaptive_verification",
)
_SUFFIX_KEYS = (
    "suffix_decoding_max_tree_depth",
    "suffix_decoding_max_cached_requests",
    "suffix_decoding_max_spec_factor",
    "suffix_decoding_min_token_prob",
)
_MODEL_KEYS = ("model", "revision", "quantization", *_SUFFIX_KEYS)  # A lookup runs beside the model.


class Method(NamedTuple):
    keys: tuple[str, ...]  # Besides the common ones.
    in_target: bool = False  # Whether, given no model, it finds its weights in the target's checkpoint.


# `spec_decode.registry.DRAFTERS` has the code of those with a model.
METHODS = {
    "none": Method(()),
    "suffix": Method(_SUFFIX_KEYS),
    "ngram": Method(("prompt_lookup_min", "prompt_lookup_max")),
    "draft_model": Method(_MODEL_KEYS),
    "dflash": Method(_MODEL_KEYS),
    "dspark": Method(_MODEL_KEYS, in_target=True),
    "mtp": Method(_MODEL_KEYS, in_target=True),
    "eagle3": Method(_MODEL_KEYS),
}


class LookupSettings(NamedTuple):
    shortest: int  # Match, as is the next.
    longest: int
    spec_factor: float  # The most drafts for each token of a match.
    least_chance: float
    cached_tokens: int  # Of earlier replies.


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    method: str | None  # None leaves it to the model's config.
    model: str | None  # None for a lookup. With no method either, the target's own MTP may join that.
    revision: str | None
    num_speculative_tokens: int | None  # None leaves it to the drafter.
    prompt_lookup_min: int = 1
    prompt_lookup_max: int = 8
    suffix_decoding_max_tree_depth: int = 24
    suffix_decoding_max_cached_requests: int = 10_000
    suffix_decoding_max_spec_factor: float = MAX_DRAFTS
    suffix_decoding_min_token_prob: float = 0.1
    quantization: str
    enforce_eager: bool
    attention_backend: str
    enable_adaptive_verification: bool

    @property
    def num_drafts(self) -> int:
        """For a drafter that can make any number. A high bound costs nothing if each step's number is chosen."""
        return self.num_speculative_tokens or (15 if self.enable_adaptive_verification else 3)

    def lookup(self, beside_model: bool) -> LookupSettings | None:
        """A fixed number of drafts is the model drafter's alone."""
        if beside_model and not self.enable_adaptive_verification:
            return None
        if self.method == "ngram":
            return LookupSettings(self.prompt_lookup_min, self.prompt_lookup_max, MAX_DRAFTS, 0, 0)
        return LookupSettings(
            1,
            self.suffix_decoding_max_tree_depth,
            self.suffix_decoding_max_spec_factor,
            self.suffix_decoding_min_token_prob,
            self.suffix_decoding_max_cached_requests * _TOKENS_PER_CACHED_REPLY,
        )


def method_name(given: object) -> str:
    """vLLM has an alias of mtp for each family, and one of ngram for the GPU."""
    name = str(given).lower()
    return "mtp" if name.endswith("_mtp") else "ngram" if name == "ngram_gpu" else name


def parse_speculative_config(value: object, target: Mapping[str, Any]) -> SpeculativeConfig | None:
    """None for no drafts. `target` has the engine's options, from which the drafter takes those of the same name."""
    given = _check.json_object("speculative_config", value, [each.name for each in fields(SpeculativeConfig)])
    model = _check.name("speculative_config's model", given["model"]) if "model" in given else None
    # vLLM also takes the name of a method without weights in place of a model.
    if model in METHODS and "model" not in METHODS[model].keys and str(given.get("method", model)).lower() == model:
        given["method"], model = given.pop("model"), None
    name = method_name(given["method"]) if "method" in given else None
    if name is not None:
        name = _check.choice("speculative_config's method", name, list(METHODS))
    method = METHODS[name] if name else Method(_MODEL_KEYS)
    for key in given:
        if key not in _COMMON_KEYS + method.keys:
            what = f"The method {name}" if name else "The method of a model" if model else "The default method"
            raise ConfigError(f"{what} has no use for speculative_config's {key}. Remove one of them.")
    revision = _check.name("speculative_config's revision", given["revision"]) if "revision" in given else None
    if name == "none":
        return None
    drafts_for_itself = name in (None, "draft_model") and "quantization" in given
    if model is None and (method.in_target or drafts_for_itself):
        model, revision = target["model"], revision or target["revision"]
    if model is None and (revision or (name and "model" in method.keys)):
        what = f"The method {name}" if name else "speculative_config's revision"
        raise ConfigError(f"{what} needs speculative_config's model: a hub name or a folder.")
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
        **_suffix_settings(given, shares=name == "suffix" or target["enable_prefix_caching"]),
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


def _suffix_settings(given: Mapping[str, Any], shares: bool) -> dict[str, Any]:
    """Whoever turns the prefix cache off may want requests kept apart, so by default they share no replies then."""
    depth, cached, factor, chance = _SUFFIX_KEYS
    values = {key: getattr(SpeculativeConfig, key) for key in _SUFFIX_KEYS} | ({} if shares else {cached: 0})
    values |= given
    return {
        depth: _check.integer(depth, values[depth], 1, 1024),
        cached: _check.integer(cached, values[cached], 0, _MOST_CACHED_REPLIES),
        factor: _check.number(factor, values[factor], 0, 1000),
        chance: _check.number(chance, values[chance], 0, 1),
    }
