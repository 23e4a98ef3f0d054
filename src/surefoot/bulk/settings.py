"""All that decides the replies of a run, by its content, so that a resumed run can say what has changed.

Users keep these digests in their files. Nothing that goes into one may depend on the release or on a place on disk.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from surefoot.config.options import FP8_KV_CACHE, EngineOptions

if TYPE_CHECKING:
    from surefoot.frontend.client import EngineClient

# By the promise these change no reply, so a run may be resumed with others. Any option not listed counts.
_SPEED_OPTIONS = {
    *("max_num_seqs", "max_num_batched_tokens", "async_scheduling", "enable_prefix_caching", "block_size"),
    *("num_gpu_blocks_override", "kv_cache_memory_bytes", "gpu_memory_utilization", "speculative_config"),
    *("enforce_eager", "cudagraph_capture_sizes", "max_cudagraph_capture_size", "compilation_config"),
    *("trust_remote_code", "max_logprobs", "enable_lora", "max_loras", "max_lora_rank"),
    *("lora_dtype", "threads", "download_dir", "hf_token", "per_request_spec_decode_metrics"),
    *("long_prefill_token_threshold", "prefill_step_seconds", "logprobs_mode", "weight_transfer_config"),
    *("allowed_media_domains", "allowed_local_media_path"),
    *("tensor_parallel_size", "nnodes", "node_rank", "master_addr", "master_port"),
    *("data_parallel_size", "data_parallel_backend", "engine_heartbeat_timeout", "engine_step_timeout"),
}
# What these lead to is compared in their place.
_NAMING_OPTIONS = {
    *("model", "revision", "tokenizer", "tokenizer_revision"),
    *("chat_template", "generation_config", "max_model_len"),
}
_CONFIG_NOTES = ("_name_or_path", "transformers_version")  # Where and by what the file was saved.
_PART_DIGITS = 8
# DeepSeek-V4's built-in template has gained tools, and lays out all that it took before in the same way.
_EARLIER_TEMPLATES = {
    "925c76b15c93904b3792b4ba20c0013a6cd346fa0903bf6e8ebeb094acd1bb30": (
        "38a49aa8606f8daf0ac01b8fbb17c1b33aeee74f418d0f65887f0faff9b5320b"
    )
}


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def model_digests(engine: "EngineClient") -> dict[str, str]:
    config, template = engine.info.model_config, engine.tokenizer.digests["chat template"]
    return {
        "weights": engine.info.weights_digest,
        "config": digest({name: config[name] for name in config if name not in _CONFIG_NOTES}),
        "tokenizer": engine.tokenizer.digests["tokenizer"],
        "chat_template": _EARLIER_TEMPLATES.get(template, template),
    }


class Settings:
    """Of `generate --input`. Its lines hold them as parts joined by dots, of which the flags are the first."""

    def __init__(self, options: EngineOptions, sampling: Mapping[str, Any], raw: bool) -> None:
        """`sampling` is only what was given."""
        self._sampling, self._raw = sampling, raw
        self._asked = {
            option.name: value
            for option in fields(options)
            if option.init
            and option.name not in _SPEED_OPTIONS
            and (value := getattr(options, option.name)) != option.default
        }
        if options.kv_cache_dtype != FP8_KV_CACHE:  # Any other is the model's dtype.
            self._asked.pop("kv_cache_dtype", None)
        if "audio" in (limits := self._asked.pop("limit_mm_per_prompt", {})):  # Stored digests have only that key.
            self._asked["limit_mm_per_prompt"] = {"audio": limits["audio"]}
        flags = {name: value for name, value in self._asked.items() if name not in _NAMING_OPTIONS}
        self._parts = {"other flags": digest([flags, sampling, raw])[:_PART_DIGITS]}

    def __str__(self) -> str:
        return ".".join(self._parts.values())

    def add_model(self, engine: "EngineClient") -> None:
        model = model_digests(engine)
        defaults = {name: value for name, value in _defaults(engine).items() if name not in self._sampling}
        digests = {
            "other weights": model["weights"],
            "another config.json": model["config"],
            "another tokenizer": model["tokenizer"],
            "another chat template": "0" if self._raw else model["chat_template"],
            "other sampling defaults or end tokens": digest([defaults, sorted(engine.info.eos_token_ids)]),
        }
        self._parts |= {name: value[:_PART_DIGITS] for name, value in digests.items()}
        self._parts["a --max-model-len of {stored}, where it is now {current}"] = str(engine.info.max_model_len)
        if vision := engine.info.vision_digest:  # Last, as the lines of a run that took no images lack it.
            self._parts["another vision tower or preprocessor_config.json"] = vision[:_PART_DIGITS]

    def differences(self, stored: str) -> list[str]:
        """What a line with `stored` was made with. Before `add_model`, only the flags are compared."""
        if is_by_name(stored):
            return [] if stored == self._by_name() else ["other flags, or a model of another name or path"]
        pairs = zip(self._parts.items(), stored.split("."), strict=False)
        return [words.format(stored=part, current=own) for (words, own), part in pairs if part != own]

    def _by_name(self) -> str:
        asked = dict(self._asked)
        if os.path.isdir(folder := os.path.expanduser(asked["model"])):  # noqa: PTH111, PTH112  (as in `locate`)
            asked["model"] = str(Path(folder).resolve())
        return digest([asked, {"seed": None, "stop": None, **self._sampling}, self._raw])[:12]


def _defaults(engine: "EngineClient") -> dict[str, Any]:
    """All that the checkpoint sets for a request, by the names of the flags or else of generation_config.json."""
    defaults = engine.info.defaults
    rules = {
        "stop": defaults.stop_strings,
        "min_new_tokens": defaults.min_new_tokens,
        "min_length": defaults.min_length,
        "suppress_tokens": defaults.suppress_tokens,
        "begin_suppress_tokens": defaults.begin_suppress_tokens,
        "bad_words_ids": defaults.bad_words_ids,
        "sequence_bias": defaults.logit_bias,
        "max_new_tokens": defaults.max_tokens_cap,
    }
    return {**defaults.sampling, **{name: rule for name, rule in rules.items() if rule}}


def is_by_name(stored: str) -> bool:
    """Outputs of Surefoot 0.2 have one digest, of the flags and the model's name or path."""
    return "." not in stored


def may_follow(later: str, earlier: str) -> bool:
    """Whether one file may have lines of both. A run that went on from lines that name their model vouches for them."""
    differs_in_images = later.startswith(f"{earlier}.") or earlier.startswith(f"{later}.")
    return differs_in_images or (is_by_name(earlier) and not is_by_name(later))
