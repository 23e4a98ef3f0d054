"""A reply's `system_fingerprint`: the engine's, with all that the server adds to a request or does to a reply."""

import hashlib
import json
from datetime import datetime
from importlib import metadata

import msgspec

from surefoot.frontend.client import EngineClient
from surefoot.frontend.output_processor import RequestState
from surefoot.server.options import ServerOptions

_ENGINE_OPTIONS = ("chat_template_content_format", "allow_special_tokens_in_messages", "logprobs_mode")
_SERVER_OPTIONS = (
    *("tool_call_parser", "reasoning_parser", "exclude_tools_when_tool_choice_none"),
    *("response_role", "return_tokens_as_token_ids"),
)


class SystemFingerprint:
    def __init__(self, engine: EngineClient, options: ServerOptions) -> None:
        info, tokenizer = engine.info, engine.tokenizer
        facts = {
            **tokenizer.digests,
            "template variables": tokenizer.template_defaults,
            "defaults": msgspec.to_builtins(info.defaults, str_keys=True, order="sorted"),
            "end tokens": sorted(info.eos_token_ids),
            "max_model_len": info.max_model_len,  # A reply ends there.
            "audio": info.audio and [msgspec.to_builtins(info.audio), _version("av")],
            **({"images": _version("pillow")} if info.images else {}),
            "grammars": _version("llguidance"),
            **{name: getattr(engine.options, name) for name in _ENGINE_OPTIONS},
            **{name: getattr(options, name) for name in _SERVER_OPTIONS},
        }
        self._settings = _digest(facts)
        self._date_formats = tokenizer.date_formats

    def settings_for(self, state: RequestState) -> str:
        """All but the weights, which may change while it waits. Ask as soon as its prompt is made."""
        now = datetime.now()
        dates = [now.strftime(each) for each in self._date_formats if state.prompt_text is not None]
        return _digest([self._settings, state.lora and state.lora.digest, dates])


def system_fingerprint(settings: str, weights: frozenset[str]) -> str:
    """`weights` are the engine's fingerprints. A reply that an update fell into has several, and so one of its own."""
    return f"fp_{_digest([settings, sorted(weights)])[:16]}"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _version(package: str) -> str | None:
    return next((each.version for each in metadata.distributions(name=package)), None)
