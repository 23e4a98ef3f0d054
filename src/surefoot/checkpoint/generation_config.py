"""What a checkpoint says about generating: where a sequence ends, and how to sample by default."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from surefoot.backends.token_masks import BAD_WORDS_ROOM, MOST_BIASES
from surefoot.checkpoint.config import Config
from surefoot.checkpoint.files import HubAccess, locate_folder
from surefoot.checkpoint.overrides import Overrides

# What transformers' `generate` acts on and we do not, with the value at which it does nothing.
_LACKING = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "guidance_scale"), 1),
    **dict.fromkeys(("typical_p", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "token_healing", "penalty_alpha"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "diversity_penalty", "remove_invalid_values"), 0),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "constraints"), None),
    **dict.fromkeys(("top_h", "dola_layers", "watermarking_config", "exponential_decay_length_penalty"), None),
    "max_time": None,
    **{"mirostat": 0, "xtc_probability": 0, "penalty_last_n": -1},  # llama.cpp's, in a GGUF file.
    "max_length": 20,  # The library's own default, which it once wrote into every file.
}
_FILE = "generation_config.json"
_LARGEST_BIAS = 1e30  # Still finite in float32, when added to a logit and penalized.


@dataclass(frozen=True)
class GenerationDefaults:
    sampling: Mapping[str, float | int] = field(default_factory=dict)  # By the names of `SamplingParams`.
    greedy: bool = False
    min_new_tokens: int = 0
    min_length: int = 0  # Of prompt and reply together.
    stop_strings: Sequence[str] = ()
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    bad_words_ids: Sequence[Sequence[int]] = ()
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    lacking: Sequence[str] = ()  # The keys that are set and will not be applied.
    max_tokens_cap: int | None = None  # Also for a request that asks for more.


def read_generation(
    config: Config, own: Config | None, overrides: Overrides, access: HubAccess
) -> tuple[frozenset[int], GenerationDefaults]:
    """The end tokens and the defaults. The checkpoint's `own` file adds its end tokens whatever the source."""
    generation, source = Config({}) if own is None else own, overrides.generation_source
    eos_token_ids = read_eos_token_ids(config, generation)
    if source == "auto" and not overrides.generation:
        return eos_token_ids, read_generation_defaults(config, own)
    chosen, name = dict(overrides.generation), "override_generation_config"
    if source not in ("auto", "vllm"):
        if (path := (files := locate_folder(source, None, access)).find(_FILE)) is None:
            raise files.missing(_FILE, "Give generation_config a folder that has one, or auto or vllm.")
        base, name = Config.read(path).fields, f"{path} with {name}" if chosen else str(path)
        chosen = {**base, **chosen}
    else:
        base = {} if source == "vllm" else (_with_text_model(config) if own is None else own).fields
    sampled = {"do_sample": True} if overrides.generation.get("temperature") else {}
    generation, asked = Config({**base, **sampled, **overrides.generation}, name), Config(chosen, name)
    defaults = read_generation_defaults(config, generation)
    eos_token_ids |= read_eos_token_ids(config, asked)
    # As in vLLM, what the operator has chosen may also set the penalties, and its length is a limit.
    penalties = {key: _penalty(asked, key) for key in ("presence_penalty", "frequency_penalty") if key in asked}
    unknown = [key for key in overrides.generation if key not in generation.asked | asked.asked]
    return eos_token_ids, replace(
        defaults,
        sampling={**defaults.sampling, **penalties},
        max_tokens_cap=asked.integer("max_new_tokens") if "max_new_tokens" in asked else None,
        lacking=[*defaults.lacking, *unknown],
    )


def _penalty(generation: Config, name: str) -> float:
    value: Any = generation.raw(name)
    if type(value) not in (int, float) or not -2 <= value <= 2:
        raise generation.error(name, "but it must be a number from -2 to 2. Fix it.")
    return float(value)


def _with_text_model(config: Config) -> Config:
    return config.with_defaults(config.text_model().fields)


def read_eos_token_ids(config: Config, generation: Config) -> frozenset[int]:
    """Chat models often list the end of a turn in only one of the two files, so both count.

    A multimodal config's own ids override its text model's, where transformers saves a default that may be any token.
    """
    token_ids: set[int] = set()
    text = config.text_model()
    for source in (config if "eos_token_id" in config else text, generation):
        for token_id in source.token_ids("eos_token_id"):
            if "vocab_size" in text and token_id >= (vocab_size := text.integer("vocab_size")):
                raise source.error("eos_token_id", f"but the vocabulary has only {vocab_size:,} tokens. Fix the file.")
            token_ids.add(token_id)
    return frozenset(token_ids)


def read_generation_defaults(config: Config, generation: Config | None) -> GenerationDefaults:
    """As in transformers, config.json counts only if there is no generation_config.json."""
    if generation is None:
        generation = _with_text_model(config)
    greedy = not generation.flag("do_sample", True)
    lacking = [name for name, idle in _LACKING.items() if generation.raw(name) not in (None, [], idle)]
    if "max_length" in lacking and "max_new_tokens" in generation:
        lacking.remove("max_length")
    suppressed = _suppressed(generation, "suppress_tokens")
    logit_bias: dict[int, float] = {}
    biased_sequences = False
    for token_ids, bias in _sequence_bias(generation):
        if len(token_ids) > 1 or bias > _LARGEST_BIAS or len(logit_bias) == MOST_BIASES:
            biased_sequences = True
        elif bias < -_LARGEST_BIAS:
            suppressed += token_ids
        else:
            logit_bias[token_ids[0]] = float(bias)
    if biased_sequences:
        lacking.append("part of sequence_bias")
    if sum(1 + len(word) for word in _bad_words_ids(generation)) > BAD_WORDS_ROOM:
        lacking.append("part of bad_words_ids")
    return GenerationDefaults(
        sampling=_sampling_defaults(generation) | ({"temperature": 0.0} if greedy else {}),
        greedy=greedy,
        min_new_tokens=generation.integer("min_new_tokens", 0, minimum=0),
        min_length=0 if "min_new_tokens" in generation else generation.integer("min_length", 0, minimum=0),
        stop_strings=_stop_strings(generation),
        suppress_tokens=suppressed,
        begin_suppress_tokens=_suppressed(generation, "begin_suppress_tokens"),
        bad_words_ids=_bad_words_ids(generation),
        logit_bias=logit_bias,
        lacking=lacking,
    )


def _sampling_defaults(generation: Config) -> dict[str, float | int]:
    """Only the fields that the file sets."""
    defaults: dict[str, float | int] = {}
    for name in ("temperature", "top_p", "min_p", "repetition_penalty"):
        if name in generation:
            defaults[name] = generation.number(name, allow_zero=name != "repetition_penalty")
            if name in ("top_p", "min_p") and defaults[name] > 1:
                raise generation.error(name, "but it must be at most 1. Fix the file.")
    if "top_k" in generation:
        defaults["top_k"] = max(generation.integer("top_k", minimum=-1), 0)  # -1 and 0 both mean no limit
    if "max_new_tokens" in generation:
        defaults["max_tokens"] = generation.integer("max_new_tokens")
    return defaults


def _suppressed(generation: Config, name: str) -> list[int]:
    """Some files list -1, which does nothing in transformers."""
    token_ids = generation.integers(name, minimum=-1) if generation.raw(name) else []
    return [token_id for token_id in token_ids if token_id >= 0]


def _stop_strings(generation: Config) -> list[str]:
    given: Any = generation.raw("stop_strings") or []
    stops = given if isinstance(given, list) else [given]
    if not all(isinstance(stop, str) and stop for stop in stops):
        raise generation.error("stop_strings", "but it must be strings that are not empty. Fix the file.")
    return stops


def _bad_words_ids(generation: Config) -> list[list[int]]:
    words = generation.raw("bad_words_ids") or []
    if not isinstance(words, list) or not all(map(_are_token_ids, words)):
        raise generation.error("bad_words_ids", "but it must be a list of lists of token ids. Fix the file.")
    return words


def _sequence_bias(generation: Config) -> list[tuple[list[int], float]]:
    given: Any = generation.raw("sequence_bias") or []
    pairs = []
    for pair in given if isinstance(given, list) else [given]:
        match pair:
            # NaN fails the comparison. math.isnan would raise for a whole number that is too large for a float.
            case [token_ids, int() | float() as bias] if _are_token_ids(token_ids) and abs(bias) <= math.inf:
                pairs.append((token_ids, bias))
            case _:
                raise generation.error("sequence_bias", "but it must be a list of [token ids, bias]. Fix the file.")
    return pairs


def _are_token_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(each) is int and each >= 0 for each in value)
