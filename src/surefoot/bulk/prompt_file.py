"""Reads a file of prompts, a line at a time: text, or JSON Lines. Importing this does not import torch."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from surefoot.errors import ConfigError, RequestError

MAX_LINE_CHARS = 16 << 20
_MAX_NESTING = 64
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
_FORMS = 'Give a string, {"prompt": "..."} or {"messages": [...]} on each line.'
# No Unicode text decodes to a surrogate, so one marks the line that holds a bad byte.
_BAD_BYTE = "\udfff"
codecs.register_error("surefoot.mark", lambda error: (_BAD_BYTE, error.end))

Content = str | list[Any]  # A text, or messages.


@dataclass(frozen=True)
class Prompt:
    content: Content
    record: str | dict[str, Any]  # All that the line holds.
    place: str


@contextmanager
def blaming(place: str) -> Iterator[None]:
    """Says where the prompt is that the block refuses."""
    try:
        yield
    except RequestError as error:
        raise ConfigError(f"{place}: {error}") from None


def read_prompt_file(path: Path, most_bytes: int | None = None) -> Iterator[Prompt]:
    """Blank lines are skipped. A caller that keeps all the prompts sets `most_bytes`."""
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise ConfigError(f"{path} is a table. Save its prompts as text, one on each line, or as JSON Lines.")
    is_json = True if path.suffix.lower() in _JSON_SUFFIXES else None
    for number, line in enumerate(_lines(path, most_bytes), 1):
        place = f"{path}, line {number}"
        with blaming(place):
            if not (text := _clean(line)):
                continue
            if is_json is None:
                is_json = re.match(r'[\[\s]*(\{\s*("|$)|$)', text) is not None
            record = _parse(text) if is_json else text
            prompt = Prompt(_content(record), record, place)
        yield prompt


def _lines(path: Path, most_bytes: int | None) -> Iterator[str]:
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.peek(4)[:4])
            source = file if most_bytes is None else _bounded(path, file, most_bytes)
            text = io.TextIOWrapper(source, encoding, errors="surefoot.mark")
            yield from iter(lambda: text.readline(MAX_LINE_CHARS + 1), "")
    except OSError as error:
        raise ConfigError(f"Cannot read the prompts in {path}: {error.strerror}. Check the path.") from None


def _bounded(path: Path, file: BinaryIO, most_bytes: int) -> BinaryIO:
    data = file.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise ConfigError(f"{path} is over the limit of {most_bytes >> 20} MiB for prompts. Give a part of it.")
    return io.BytesIO(data)


def _clean(line: str) -> str:
    if _BAD_BYTE in line:
        raise RequestError("It is not Unicode text. Save the file as UTF-8.")
    if "\0" in line:
        raise RequestError("It holds a NUL character. Give a text file.")
    if len(line) > MAX_LINE_CHARS:
        raise RequestError(f"It is over the limit of {MAX_LINE_CHARS:,} characters. Put each prompt on its own line.")
    # Files joined together have byte-order marks inside, and `copy` on Windows ends them with Ctrl-Z.
    return line.strip().strip("\ufeff\x1a").strip()


def _parse(text: str) -> Any:
    if text.startswith("["):
        raise RequestError(f"It begins a JSON array, and JSON Lines have none around them. {_FORMS}")
    try:
        record = json.loads(text)
    except json.JSONDecodeError as error:
        found = repr(text[error.pos : error.pos + 20]) if text[error.pos :] else "the end of the line"
        raise RequestError(f"It is not valid JSON, from {found} at column {error.colno}. {_FORMS}") from None
    except (ValueError, RecursionError):
        raise RequestError(f"It is not valid JSON. {_FORMS}") from None
    level = [record]
    for _ in range(_MAX_NESTING):
        nests = [value for value in level if isinstance(value, dict | list)]
        if not nests:
            return record
        level = [value for nest in nests for value in (nest.values() if isinstance(nest, dict) else nest)]
    raise RequestError(f"It is nested {_MAX_NESTING} or more levels deep. Remove the fields that are not needed.")


def _content(record: object) -> Content:
    match record:
        # A data set's own last reply is left out, as it is this model's that is wanted.
        case {"messages": [first, *between, {"role": "assistant"}]}:
            return [first, *between]
        case {"messages": [_, *_] as messages}:
            return list(messages)
        case {"messages": given} if given is not None:
            raise RequestError("messages must be a list of at least one message.")
        case str(text) | {"prompt": str(text)} if text.strip():
            return text
        case _:
            raise RequestError(f"It holds no prompt. {_FORMS}")
