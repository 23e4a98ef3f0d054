"""The arguments that the commands share."""

import argparse
import json
import os
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import Field, fields
from decimal import Decimal
from typing import Any, get_args

from surefoot.cli.parser import CommandParser, as_flag, json_or_text
from surefoot.config.options import EngineOptions, JsonOption
from surefoot.config.review import SHORTHANDS, OptionsError, refused, warn_of_unused
from surefoot.config.vllm_flags import ALIASES, KINDS
from surefoot.errors import ConfigError
from surefoot.sampling_params import SamplingParams

_OPTIONS = [option for option in fields(EngineOptions) if option.metadata]
_SIZES = ("max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes")
_UNSET = ("", "None")  # As in vLLM, since templates of deployments write them.
_SAMPLING_NUMBERS = {
    "temperature": "0 is greedy. Default: the checkpoint's, or 1.",
    "top_p": "Keep the likeliest tokens whose probabilities add up to this.",
    "top_k": "Keep this many of the likeliest tokens.",
    "min_p": "Drop tokens below this fraction of the likeliest one's probability.",
    "presence_penalty": "Subtract this from the logit of each token that the reply has.",
    "frequency_penalty": "Subtract this for each time that the reply has the token.",
    "repetition_penalty": "Above 1, tokens of the prompt and the reply become less likely.",
}
_PARSING: dict[type, dict[str, Any]] = {
    bool: {"action": argparse.BooleanOptionalAction},
    list: {"action": "append", "metavar": "VALUE ..."},
    dict: {"action": "append", "metavar": "JSON"},
    str: {"type": json_or_text},
}


def integer(least: int, most: int | None = None) -> Callable[[str], int]:
    """The `type` of a flag that takes a bounded integer."""

    def integer(text: str) -> int:  # argparse puts this name in its error for other text.
        if (number := int(text)) < least or (most is not None and number > most):
            bounds = f"at least {least:,}" if most is None else f"from {least:,} to {most:,}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {number}")
        return number

    return integer


def add_model_argument(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    about = "A folder, a GGUF file, or a name on the Hugging Face hub, with :Q4_K_M or another tag for GGUF."
    parser.add_argument("model", metavar="MODEL", nargs="?" if optional else None, help=about)


def add_engine_arguments(parser: argparse.ArgumentParser, optional_model: bool = False) -> None:
    """MODEL, and a flag for each field of `EngineOptions`."""
    assert isinstance(parser, CommandParser)
    add_model_argument(parser, optional_model)
    add = add_option_arguments(parser, [option.name for option in _OPTIONS]).add_argument
    for name, (config, key) in SHORTHANDS.items():
        add(*_names(name), type=int if key.startswith("num_") else str, help=f"The {key} of {_names(config)[0]}.")
    parser.checks.append(lambda args: EngineOptions.review(_model(args), _keywords(args))[1])


def add_option_arguments(parser: argparse.ArgumentParser, names: Collection[str]) -> argparse._ArgumentGroup:
    """A flag for each of these fields of `EngineOptions`."""
    group = parser.add_argument_group("engine options")
    for option in (option for option in _OPTIONS if option.name in names):
        about = option.metadata["help"]
        group.add_argument(*_names(option.name), default=option.default, help=about, **_parsing(option))
    return group


def add_vllm_arguments(parser: CommandParser) -> None:
    """Those of vLLM's flags that a command with engine arguments lacks, for the table to judge. They come last."""
    own = {action.dest for action in parser._actions}
    lacking = [name for name in KINDS if name not in own]
    for name in lacking:
        parser.add_argument(*_names(name), help=argparse.SUPPRESS, **_PARSING[KINDS[name]])
    parser.set_defaults(vllm_flags=lacking)


def engine_options(args: argparse.Namespace) -> EngineOptions:
    """Warns of the flags that have no effect."""
    options, notes = EngineOptions.review(_model(args), _keywords(args))
    if options is None:
        raise OptionsError(refused(notes))
    warn_of_unused(notes, as_flag)
    return options


def check_url_arguments(args: argparse.Namespace, options: EngineOptions) -> None:
    """For a command with --url and --api-key. Its --seed seeds the requests."""
    if args.url is None:
        if args.api_key is not None:
            raise ConfigError("--api-key is for a server. Give its --url, or leave the key out.")
        return
    for option in _OPTIONS:
        if option.name != "seed" and getattr(options, option.name) != option.default:
            raise ConfigError(f"{_names(option.name)[0]} cannot reach a running server. Leave out either it or --url.")


def key_for_url(given: str | None) -> str | None:
    """Not $OPENAI_API_KEY, which is for another party."""
    return given or os.environ.get("VLLM_API_KEY") or None


def add_sampling_arguments(parser: argparse.ArgumentParser, default_max_tokens: object) -> None:
    add = parser.add_argument_group("sampling options").add_argument
    add("--max-tokens", type=int, help=f"The longest reply. Default: the checkpoint's, or {default_max_tokens}.")
    for name, about in _SAMPLING_NUMBERS.items():
        add(*_names(name), type=int if name == "top_k" else float, help=about)
    add("--stop", action="append", help="End the reply before this text. May be repeated.")


def given_sampling(args: argparse.Namespace) -> dict[str, Any]:
    """Only what was given, with --seed. A bad value is refused here, before the wait for the model."""
    names = ("max_tokens", "stop", "seed", *_SAMPLING_NUMBERS)
    given = {name: value for name in names if (value := getattr(args, name)) is not None}
    SamplingParams(**given)
    return given


def _model(args: argparse.Namespace) -> str:
    """A server can name its own."""
    return "MODEL" if args.model is None else str(args.model)


def _keywords(args: argparse.Namespace) -> dict[str, Any]:
    own = dict.fromkeys(SHORTHANDS) | {option.name: dict if option.type == JsonOption else None for option in _OPTIONS}
    kinds: dict[str, object] = {name: KINDS[name] for name in args.vllm_flags}
    kinds |= {name: kind for name, kind in own.items() if name in args}  # A command may have only some.
    values = {name: getattr(args, name) for name in kinds}
    values |= {name: _merged_json(values[name]) for name in kinds if kinds[name] is dict and values[name]}
    return {name: value for name, value in values.items() if value not in _UNSET}


def _names(name: str) -> list[str]:
    return [f"--{name.replace('_', '-')}", *filter(None, [ALIASES.get(name)])]


def _parsing(option: Field[Any]) -> dict[str, Any]:
    if option.type == JsonOption:
        return _PARSING[dict]
    if option.type == Sequence[int] | None:
        return {"action": "append", "type": int, "metavar": "N ..."}
    if option.type == Sequence[str] | None:
        return _PARSING[list]
    if option.name == "hf_token":  # Alone, or as true, it asks for the saved token.
        return {"nargs": "?", "type": lambda text: None if text.lower() == "true" else text, "metavar": "TOKEN"}
    if option.name in _SIZES:
        return {"type": _context_size if option.name == "max_model_len" else _size, "metavar": "SIZE"}
    kind = (get_args(option.type) or [option.type])[0]
    return _PARSING[bool] if kind is bool else {"type": kind}


def _context_size(text: str) -> int | None:
    """vLLM's auto, the longest context that fits, is the default here."""
    return None if text.lower() in ("auto", "-1", "none", "") else _size(text)


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,20}(?:\.\d{1,20}(?=[kmgt]))?)([kmgtKMGT]?)", text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 4096, 25.6k (25,600), 8K (8,192) or 1G")
    number, unit = match.groups()
    power = " kmgt".index(unit.lower() or " ")
    return int(Decimal(number) * (1024 if unit.isupper() else 1000) ** power)


def _merged_json(texts: list[str]) -> object:
    """A text that is no JSON object is passed on alone, for `EngineOptions` to refuse."""
    merged: dict[str, Any] = {}
    for text in texts:
        with suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(text), dict):
                merged = _merged(merged, value)
                continue
        return text
    return merged


def _merged(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    nested = [key for key in later if isinstance(later[key], dict) and isinstance(earlier.get(key), dict)]
    return earlier | later | {key: _merged(earlier[key], later[key]) for key in nested}
