"""Sorts what was given by the table of vLLM's flags, and says what became of it: all at once, and each thing once."""

import difflib
import json
import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from typing import Any

from surefoot.config.speculative import METHODS, SpeculativeConfig, method_name
from surefoot.config.vllm_flags import KEYED, KINDS, LACKING_DRAFTER, Effect, find_row
from surefoot.errors import ConfigError

_log = logging.getLogger(__name__)

GRAPH_KEYS = ("cudagraph_mode", "cudagraph_capture_sizes", "max_cudagraph_capture_size")
MODALITIES = ("audio", "image")
PROCESSOR_KEYS = ("min_pixels", "max_pixels", "size", "do_image_splitting")
_OWN_KEYS = {
    "compilation_config": GRAPH_KEYS,
    "speculative_config": [each.name for each in fields(SpeculativeConfig)],
    "limit_mm_per_prompt": MODALITIES,
    "mm_processor_kwargs": PROCESSOR_KEYS,
}
# Each is another way to give one key of a JSON option.
SHORTHANDS = {
    "spec_method": ("speculative_config", "method"),
    "spec_model": ("speculative_config", "model"),
    "spec_tokens": ("speculative_config", "num_speculative_tokens"),
}
_SECRETS = ("api_key", "hf_token")
_COMPILER_VARIABLE = "VLLM_USE_BREAKABLE_CUDAGRAPH"


@dataclass(frozen=True)
class Note:
    """What became of an option, or of one key of it as `option.key`."""

    name: str
    effect: Effect
    text: str
    value: str | None = None  # As it may be shown. None if `text` names the option itself.

    @property
    def option(self) -> str:
        return self.name.partition(".")[0]


Spelling = Callable[[Note], str]


def as_keyword(note: Note) -> str:
    return f"{note.name}={note.value}" if note.value else note.name


class OptionsError(ConfigError):
    """Every option that was refused, a line for each."""

    def __init__(self, notes: Iterable[Note]) -> None:
        self.notes = list(notes)
        super().__init__("\n".join(refusal(note, as_keyword) for note in self.notes))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.notes,)


def refusal(note: Note, spell: Spelling) -> str:
    return note.text if note.value is None else f"{spell(note)} is refused. {note.text}"


def refused(notes: Iterable[Note]) -> list[Note]:
    return [note for note in notes if note.effect is Effect.REFUSED]


@contextmanager
def noting(notes: list[Note], name: str) -> Iterator[None]:
    """A ConfigError becomes a note on `name`, so that the other checks still run."""
    try:
        yield
    except OptionsError as error:
        notes += error.notes
    except ConfigError as error:
        notes.append(Note(name, Effect.REFUSED, str(error)))


def warn_of_unused(notes: Iterable[Note], spell: Spelling) -> None:
    by_reason: dict[str, list[str]] = {}
    for note in notes:
        if note.effect is Effect.NONE:
            by_reason.setdefault(note.text, []).append(spell(note))
    for reason, names in by_reason.items():
        _log.warning("No effect: %s. %s", ", ".join(names), reason)
    if _COMPILER_VARIABLE in os.environ:
        _log.warning("No effect: %s. Surefoot has no compiler.", _COMPILER_VARIABLE)


def shown(name: str, value: object) -> str:
    """Only a plain word or path, as a URL or JSON may hold a password."""
    is_short = isinstance(value, str | float) or (isinstance(value, int) and value.bit_length() < 64)
    text = str(value) if is_short else ""
    return text if name not in _SECRETS and re.fullmatch(r"[\w./~+-]{1,80}", text) else ""


def sift(keywords: Mapping[str, Any], own: Collection[str]) -> tuple[dict[str, Any], list[Note]]:
    """What is left for the options named `own` to check and apply, and notes on the rest. None is as not given."""
    notes: list[Note] = []
    known = [*own, *SHORTHANDS, *KINDS]
    for name in (name for name in keywords if name not in known):
        guess = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, known, 1))
        notes.append(Note(name, Effect.REFUSED, f"The option {name!r} is not supported.{guess or ' Leave it out.'}"))
    given = {name: _decoded(name, value) for name, value in keywords.items() if name in known and value is not None}
    for name, (option, key) in SHORTHANDS.items():
        if name in given:
            with noting(notes, name):
                given[option] = _with_key(given.get(option, {}), key, given.pop(name), f"{name} and {option}'s {key}")
    kept: dict[str, Any] = {}
    for name, value in given.items():
        if name in KEYED and isinstance(value, Mapping):
            if (value := _sift_keys(name, value, notes)) and name in own:
                kept[name] = value
        elif row := find_row(name, value, given, name in own):
            notes.append(Note(name, row.effect, row.reason, shown(name, value)))
        elif name in own:
            kept[name] = value
        else:
            notes.append(Note(name, Effect.REFUSED, f"{name} must be a JSON object."))
    return kept, notes


def _decoded(name: str, value: object) -> object:
    if name in KEYED and isinstance(value, str):
        with suppress(ValueError, RecursionError):  # The option's own check says what is wrong with it.
            return decoded if isinstance(decoded := json.loads(value), dict) else value
    return value


def _with_key(config: object, key: str, value: object, both: str) -> object:
    if not isinstance(config, Mapping):
        return config
    if config.get(key) not in (None, value):
        raise ConfigError(f"{both} differ. Give only one of them.")
    return {**config, key: value}


def _sift_keys(name: str, config: Mapping[str, Any], notes: list[Note]) -> dict[str, Any]:
    config = {str(key).replace("-", "_"): _unquoted(key, value) for key, value in config.items() if value is not None}
    is_drafter = name == "speculative_config"
    kept, own_notes = {}, []
    for key, value in config.items():
        path = f"{name}.{key}"
        if row := find_row(path, value, config, key in _OWN_KEYS.get(name, ())):
            own_notes.append(note := Note(path, row.effect, row.reason, shown(path, value)))
            if row is LACKING_DRAFTER or (key == "method" and row.effect is Effect.REFUSED):
                notes.append(note)
                return {}
        elif is_drafter and _is_of_another_method(key, config):
            own_notes.append(Note(path, Effect.NONE, "It belongs to another drafting method.", shown(path, value)))
        else:
            kept[key] = value
    notes += own_notes
    return kept


def _unquoted(key: str, value: object) -> object:
    """Templates quote numbers and switches, and vLLM converts them."""
    if (
        isinstance(value, str)
        and key not in ("model", "revision")
        and re.fullmatch("[1-9][0-9]{0,9}|0|true|false", value)
    ):
        return json.loads(value)
    return value


def _is_of_another_method(key: str, config: Mapping[str, Any]) -> bool:
    """A model that the method cannot use is left to be refused: one of the two is a mistake."""
    method = METHODS.get(method_name(config.get("method", "")))
    elsewhere = any(key in other.keys for other in METHODS.values())
    return method is not None and key != "model" and key not in method.keys and elsewhere
