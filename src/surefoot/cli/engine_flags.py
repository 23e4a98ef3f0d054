"""Gives a command the MODEL argument and a flag for each field of `EngineOptions`."""

import copy
import inspect
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import Field, fields
from decimal import Decimal
from typing import Annotated, Any, Concatenate, get_args

import typer

from surefoot.cli.respelling import RespellingCommand
from surefoot.config.options import PARALLEL_OPTIONS, EngineOptions, JsonOption, ParallelOption

_OPTIONS = [option for option in fields(EngineOptions) if option.metadata]
_SHORT_FLAGS = {
    "compilation_config": ["-cc"],
    "speculative_config": ["-sc"],
    "quantization": ["-q"],
    "tensor_parallel_size": ["-tp"],
}
_SIZES = ("max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes")
_MODEL = Annotated[str, typer.Argument(metavar="MODEL", help="A folder, or a name on the Hugging Face hub.")]
_Command = Callable[Concatenate[EngineOptions, ...], None]


def add_model_command(app: typer.Typer, command: _Command, ignoring: _Command | None = None) -> None:
    """`command` gets the checked options as its first argument. Its other parameters are typer's as usual.

    The flags of the command `ignoring` are accepted too, and have no effect.
    """
    ignored = [_hidden(parameter) for parameter in _own_parameters(ignoring)] if ignoring else []

    def run(model: str, **arguments: Any) -> None:
        keywords = {option.name: _keyword(option, arguments.pop(option.name)) for option in _OPTIONS}
        keywords |= {name: arguments.pop(name) for name in PARALLEL_OPTIONS}
        for parameter in ignored:
            del arguments[parameter.name]
        command(EngineOptions.from_keywords(model, keywords), **arguments)

    model = inspect.Parameter("model", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=_MODEL)
    parameters = [model, *_own_parameters(command), *ignored, *map(_parameter, _OPTIONS)]
    parameters += [_parallel_parameter(name, option) for name, option in PARALLEL_OPTIONS.items()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command(command.__name__, cls=RespellingCommand, help=inspect.getdoc(command))(run)


def _own_parameters(command: _Command) -> list[inspect.Parameter]:
    return list(inspect.signature(command).parameters.values())[1:]


def _hidden(parameter: inspect.Parameter) -> inspect.Parameter:
    kind, shown = get_args(parameter.annotation)
    option = copy.copy(shown)
    option.hidden = True
    return parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY, annotation=Annotated[kind, option])


def _parameter(option: Field[Any]) -> inspect.Parameter:
    names = [_flag(option.name, option.type), *_SHORT_FLAGS.get(option.name, [])]
    kind: Any = option.type
    settings: dict[str, Any] = {"help": option.metadata["help"]}
    if option.type == JsonOption:
        kind, settings["metavar"] = list[str] | None, "JSON"
    elif option.type == Sequence[int] | None:
        kind, settings["metavar"] = list[int] | None, "N ..."
    elif option.name in _SIZES:
        settings |= {"parser": _context_size if option.name == "max_model_len" else _size, "metavar": "SIZE"}
    annotation = Annotated[kind, typer.Option(*names, **settings)]
    return inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=option.default, annotation=annotation)


def _parallel_parameter(name: str, option: ParallelOption) -> inspect.Parameter:
    names = filter(None, [_flag(name, option.kind), option.short_flag])
    annotation: Any = Annotated[option.kind | None, typer.Option(*names, hidden=True)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _flag(name: str, kind: object) -> str:
    flag = name.replace("_", "-")
    return f"--{flag}/--no-{flag}" if kind is bool else f"--{flag}"


def _context_size(text: str | int) -> int | None:
    """vLLM's auto, the longest context that fits, is the default here."""
    return None if str(text).lower() in ("auto", "-1") else _size(text)


def _size(text: str | int) -> int:
    match = re.fullmatch(r"(\d{1,20}(?:\.\d{1,20}(?=[kmgt]))?)([kmgtKMGT]?)", str(text))
    if not match:
        raise typer.BadParameter(f"{text!r} is not a size, such as 4096, 25.6k (25,600), 8K (8,192) or 1G.")
    number, unit = match.groups()
    power = " kmgt".index(unit.lower() or " ")
    return int(Decimal(number) * (1024 if unit.isupper() else 1000) ** power)


def _keyword(option: Field[Any], value: Any) -> object:
    return _merged_json(value) if option.type == JsonOption and value else value


def _merged_json(texts: list[str]) -> object:
    """A text that is no JSON object is passed on alone, for `EngineOptions` to refuse."""
    merged: dict[str, Any] = {}
    for text in texts:
        try:
            merged |= json.loads(text).items()
        except (ValueError, RecursionError, AttributeError):
            return text
    return merged
