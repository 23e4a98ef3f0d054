"""The parser, which takes vLLM's spellings, and the arguments that the commands share."""

import argparse
import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import Field, fields
from decimal import Decimal
from typing import Any, NoReturn, get_args

from surefoot.config.options import PARALLEL_OPTIONS, EngineOptions, JsonOption

_OPTIONS = [option for option in fields(EngineOptions) if option.metadata]
_SHORT_FLAGS = {
    "compilation_config": "-cc",
    "speculative_config": "-sc",
    "quantization": "-q",
    "tensor_parallel_size": "-tp",
}
_SIZES = ("max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes")
# A flag whose metavar ends in "..." takes the words after its value too, while they look like this.
_FURTHER_VALUES = {"N ...": r"-?\d+$", "WORD ...": r"[a-z]+$"}
_ANY_FURTHER_VALUE = r"[^-]"


class UsageError(Exception):
    """The command line could not be parsed."""


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=_HelpFormatter, **settings)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:].removesuffix('.')}. See {self.prog} --help.")


class CommandParser(Parser):
    """Flags and positional arguments may come in any order, and a flag's value may begin with a dash."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        return super().parse_known_args(self._normalized(args), namespace)

    def _normalized(self, arguments: Iterable[str]) -> list[str]:
        """Each flag as `--name=value`, and then the positional arguments, which leaves argparse nothing to guess."""
        flags, unknown = [], []
        positionals: list[str] = []
        lists: dict[str, list[object]] = {}
        rest = deque(arguments)
        while rest and (argument := rest.popleft()) != "--":
            name, equals, value = argument.partition("=")
            flag, dot, key = name.replace("_", "-").partition(".")
            action = self._option_string_actions.get(flag)
            if argument == "-" or not argument.startswith("-"):
                positionals.append(argument)
            elif name == "--model" and (equals or rest):
                positionals.insert(0, value if equals else rest.popleft())
            elif action is None or (dot and action.metavar != "JSON"):
                unknown.append(name)
            elif action.nargs == 0 or not (equals or rest):
                flags.append(flag + equals + value)
            else:
                value = value if equals else rest.popleft()
                flags.append(f"{flag}={_dotted(key.replace('-', '_'), value, lists) if dot else value}")
                metavar = str(action.metavar)
                further = _FURTHER_VALUES.get(metavar, _ANY_FURTHER_VALUE)
                while metavar.endswith("...") and rest and re.match(further, rest[0]):
                    flags.append(f"{flag}={rest.popleft()}")
        if unknown:
            self.error(f"No such option: {', '.join(unknown)}")
        positionals += rest
        return [*flags, "--", *positionals] if positionals else flags

    def _get_values(self, action: argparse.Action, arg_strings: list[str]) -> Any:
        if action.option_strings and arg_strings == ["--"]:  # Python before 3.13 drops the value of `--stop=--`.
            self._check_value(action, value := self._get_value(action, "--"))
            return value
        return super()._get_values(action, arg_strings)


def _dotted(key: str, value: str, lists: dict[str, list[object]]) -> str:
    """`key+ a,b` adds to what the same spelling has put in `lists` so far."""
    if not key.endswith("+"):
        return json.dumps({key: _json_or_text(value)})
    lists.setdefault(key, []).extend(map(_json_or_text, value.split(",")))
    return json.dumps({key.removesuffix("+"): lists[key]})


def _json_or_text(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


class _HelpFormatter(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        if action.default in (None, argparse.SUPPRESS) or action.default is False:
            return action.help
        return f"{action.help} [default: {'on' if action.default is True else action.default}]"

    def _get_default_metavar_for_optional(self, action: argparse.Action) -> str:
        return "TEXT" if action.type in (None, str) else "NUMBER" if action.type is float else "N"


def integer(least: int, most: int | None = None) -> Callable[[str], int]:
    """The `type` of a flag that takes a bounded integer."""

    def integer(text: str) -> int:  # argparse puts this name in its error for other text.
        if (number := int(text)) < least or (most is not None and number > most):
            bounds = f"at least {least:,}" if most is None else f"from {least:,} to {most:,}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {number}")
        return number

    return integer


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="A folder, or a name on the Hugging Face hub.")


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    """MODEL, and a flag for each field of `EngineOptions`."""
    add_model_argument(parser)
    add = parser.add_argument_group("engine options").add_argument
    for option in _OPTIONS:
        names = _names(option.name, _SHORT_FLAGS.get(option.name))
        add(*names, default=option.default, help=option.metadata["help"], **_parsing(option))
    for name, parallel in PARALLEL_OPTIONS.items():
        add(*_names(name, parallel.short_flag), help=argparse.SUPPRESS, **_parsing_of_type(parallel.kind))


def engine_options(args: argparse.Namespace) -> EngineOptions:
    keywords = {name: getattr(args, name) for name in PARALLEL_OPTIONS}
    for option in _OPTIONS:
        value = getattr(args, option.name)
        keywords[option.name] = _merged_json(value) if option.type == JsonOption and value else value
    return EngineOptions.from_keywords(args.model, keywords)


def _names(name: str, short_flag: str | None) -> list[str]:
    return [f"--{name.replace('_', '-')}", *filter(None, [short_flag])]


def _parsing(option: Field[Any]) -> dict[str, Any]:
    if option.type == JsonOption:
        return {"action": "append", "metavar": "JSON"}
    if option.type == Sequence[int] | None:
        return {"action": "append", "type": int, "metavar": "N ..."}
    if option.name in _SIZES:
        return {"type": _context_size if option.name == "max_model_len" else _size, "metavar": "SIZE"}
    return _parsing_of_type((get_args(option.type) or [option.type])[0])


def _parsing_of_type(kind: object) -> dict[str, Any]:
    return {"action": argparse.BooleanOptionalAction} if kind is bool else {"type": kind}


def _context_size(text: str) -> int | None:
    """vLLM's auto, the longest context that fits, is the default here."""
    return None if text.lower() in ("auto", "-1") else _size(text)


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
        try:
            merged |= json.loads(text).items()
        except (ValueError, RecursionError, AttributeError):
            return text
    return merged
