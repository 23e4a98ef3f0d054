"""Reads a file of prompts, a line at a time: text, or JSON Lines. Importing this does not import torch."""

import hashlib
import io
import json
import logging
import re
import reprlib
import stat
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from itertools import count
from pathlib import Path
from typing import Any

from surefoot.config.checks import MAX_NESTING, json_levels
from surefoot.errors import ConfigError, RequestError
from surefoot.sampling_params import SamplingParams

_log = logging.getLogger(__name__)

MAX_FILE_BYTES = 64 << 20  # For a command that keeps all the prompts in memory.
MAX_LINE_CHARS = 16 << 20
CHUNK_BYTES = 1 << 20
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
_FORMS = 'Give a string, {"prompt": "..."} or {"messages": [...]} on each line.'
_BAD_BYTE = re.compile("[\udc80-\udcff]")  # As `surrogateescape` gives one, so that its line can be named.
_NOT_TEXT = "is not Unicode text. Save the file as UTF-8."

# Python and pandas write these, which are not JSON. A string is matched only to be passed over.
_STRING_OR_NOT_JSON = re.compile(r'"(?:[^"\\]++|\\.)*+"?|NaN|Infinity')
_JSON_SPELLINGS = {"NaN": "null", "Infinity": "1e999"}

# The fields of a request that a line may have. Any other field is the user's own.
_CHAT_FIELDS = {
    "tools": list,
    "documents": list,
    "chat_template_kwargs": dict,
    "add_generation_prompt": bool,
    "continue_final_message": bool,
}
_KINDS = {list: "a list of objects", dict: "an object", bool: "true or false"}
_UNSUPPORTED_FIELDS = {
    "system": "Put it in messages",
    **dict.fromkeys(("audio", "audios"), "Put the audio in a message"),
    **dict.fromkeys(("reasoning_effort", "enable_thinking"), "Put it in chat_template_kwargs"),
    "functions": "Give them as tools",
    **dict.fromkeys(("image", "images"), "Put the image in a message"),
    **dict.fromkeys(("video", "videos", "multi_modal_data", "prompt_embeds"), "Leave it out"),
    **dict.fromkeys(
        ("prompt_token_ids", "chat_template", "add_special_tokens", "suffix", "lora_request"), "Leave it out"
    ),
}
_SAMPLING_FIELDS = {each.name for each in fields(SamplingParams)} | {
    *("sampling_params", "max_completion_tokens", "max_new_tokens", "do_sample", "top_logprobs", "echo"),
    *("response_format", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("tool_choice", "function_call", "parallel_tool_calls", "best_of", "use_beam_search", "length_penalty"),
}
_AS_IF_ABSENT = {
    **{"add_generation_prompt": True, "continue_final_message": False},
    **{"tool_choice": "auto", "parallel_tool_calls": True, "echo": False},
}

Content = str | list[Any]  # A text, or messages.


@dataclass(frozen=True)
class Prompt:
    content: Content
    place: str
    chat_fields: Mapping[str, Any] = field(default_factory=dict)  # As a chat request would have them.
    sampling_fields: tuple[str, ...] = ()  # Only their names, as the flags say how to sample.
    as_json: str = "null"  # All that the line holds, spelled as it was.


@contextmanager
def blaming(place: str) -> Iterator[None]:
    """Says where the prompt is that the block refuses."""
    try:
        yield
    except RequestError as error:
        raise ConfigError(f"{place}: {error}") from None


class PromptFile:
    """Every reading gives the prompts of the first, or fails before it gives another. Blank lines are skipped."""

    def __init__(self, path: Path, most_bytes: int | None = None) -> None:
        if path.suffix.lower() in _TABLE_SUFFIXES:
            raise ConfigError(f"{path} is a table. Save its prompts as text, one on each line, or as JSON Lines.")
        self.path = path
        with self._reading():
            mode = path.stat().st_mode
        self.is_regular = stat.S_ISREG(mode)
        # What is made from it may get another group, so a group's right to read is not handed on.
        self.is_private = mode & 0o044 != 0o044
        self._most_bytes = most_bytes
        self._digests: list[bytes] = []  # Of each chunk.

    def __iter__(self) -> Iterator[Prompt]:
        is_json = True if self.path.suffix.lower() in _JSON_SUFFIXES else None
        for number, line in enumerate(self._lines(), 1):
            place = f"{self.path}, line {number}"
            with blaming(place):
                if not (text := _clean(line)):
                    continue
                if is_json is None:
                    is_json = re.match(r'[\[\s]*(\{\s*("|$)|$)', text) is not None
                prompt = _prompt(text, place) if is_json else Prompt(text, place, as_json=_quoted(text))
            yield prompt

    def read_once(self) -> Iterator[Prompt]:
        """For a command that keeps all the prompts, and samples in its own way."""
        unused: dict[str, None] = {}
        for prompt in self:
            unused |= dict.fromkeys(prompt.sampling_fields)
            yield prompt
        self.check_unchanged()
        if unused:
            _log.warning("No effect, as only the prompts of %s are used: %s.", self.path, ", ".join(unused))

    def check_unchanged(self) -> None:
        for _ in self._chunks() if self.is_regular else ():
            pass

    def _lines(self) -> Iterator[str]:
        chunks = self._chunks() if self._most_bytes is None else iter(list(self._chunks()))  # Too many fail at once.
        file = io.BufferedReader(_Joined(chunks))
        with self._reading(), io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "surrogateescape") as text:
            yield from iter(lambda: text.readline(MAX_LINE_CHARS + 1), "")

    def _chunks(self) -> Iterator[bytes]:
        with self._reading(), self.path.open("rb") as file:
            for index in count():
                chunk = file.read(CHUNK_BYTES)
                if self._most_bytes is not None and index * CHUNK_BYTES + len(chunk) > self._most_bytes:
                    raise ConfigError(
                        f"{self.path} is over the limit of {self._most_bytes >> 20} MiB for prompts. Give a part of it."
                    )
                digest = hashlib.sha256(chunk).digest()
                if index == len(self._digests):
                    self._digests.append(digest)
                if digest != self._digests[index]:
                    raise ConfigError(f"{self.path} changed while it was in use. Run the command again.")
                yield chunk
                if len(chunk) < CHUNK_BYTES:
                    return

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(f"Cannot read the prompts in {self.path}: {error.strerror}. Check the path.") from None
        except UnicodeDecodeError:
            raise ConfigError(f"{self.path} {_NOT_TEXT}") from None


class _Joined(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._chunk = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if size := self._chunk.readinto(buffer):
            return size
        self._chunk = io.BytesIO(next(self._chunks, b""))
        return self._chunk.readinto(buffer)


def strict_json(text: str) -> str:
    """Respells what only Python reads as JSON, and nothing else."""
    if not any(word in text for word in _JSON_SPELLINGS):
        return text
    return _STRING_OR_NOT_JSON.sub(lambda found: _JSON_SPELLINGS.get(found[0], found[0]), text)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _clean(line: str) -> str:
    if not line.isascii() and _BAD_BYTE.search(line):
        raise RequestError(f"It {_NOT_TEXT}")
    if "\0" in line:
        raise RequestError("It holds a NUL character. Give a text file.")
    if len(line.removesuffix("\n")) > MAX_LINE_CHARS:
        raise RequestError(f"It is over the limit of {MAX_LINE_CHARS:,} characters. Put each prompt on its own line.")
    return line.strip().strip("\ufeff").strip()  # Files that were joined have byte-order marks inside.


def _prompt(text: str, place: str) -> Prompt:
    record = _parse(text)
    columns = record if isinstance(record, dict) else {"prompt": record}
    # A table's empty cell comes out in any of these ways.
    given = {name: value for name, value in columns.items() if value not in (None, "", [], {}, _AS_IF_ABSENT.get(name))}
    for name, value in given.items():
        if remedy := _UNSUPPORTED_FIELDS.get(name):
            raise RequestError(f"The field {name} would have no effect. {remedy}, or rename it if it is your own.")
        if (kind := _CHAT_FIELDS.get(name)) and not _is_of_kind(value, kind):
            raise RequestError(f"The field {name} must be {_KINDS[kind]}. Fix it, or rename it if it is your own.")
    chat = {name: value for name, value in given.items() if name in _CHAT_FIELDS}
    if twice := chat.keys() & chat.get("chat_template_kwargs", {}).keys():
        raise RequestError(f"{min(twice)} is given both on its own and in chat_template_kwargs. Give it once.")
    if chat.get("continue_final_message"):
        chat["add_generation_prompt"] = bool(columns.get("add_generation_prompt"))
    content = _content(given.get("prompt"), columns.get("messages"), chat.get("add_generation_prompt", True))
    return Prompt(content, place, chat, tuple(name for name in given if name in _SAMPLING_FIELDS), strict_json(text))


def _is_of_kind(value: object, kind: type) -> bool:
    items = value if isinstance(value, list) else ()
    return isinstance(value, kind) and all(isinstance(item, dict) for item in items)


def _parse(text: str) -> Any:
    if text.startswith("["):
        raise RequestError(f"It begins a JSON array, and JSON Lines have none around them. {_FORMS}")
    try:
        record = _DECODER.decode(text)
        list(json_levels(record))
    except RequestError:
        raise
    except json.JSONDecodeError as error:
        found = repr(text[error.pos : error.pos + 20]) if text[error.pos :] else "the end of the line"
        raise RequestError(f"It is not valid JSON, from {found} at column {error.colno}. {_FORMS}") from None
    except ValueError:
        raise RequestError(f"It is not valid JSON. {_FORMS}") from None
    except RecursionError:
        raise RequestError(f"It is nested more than {MAX_NESTING} levels deep. Remove the deep fields.") from None
    return record


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise RequestError(f"It has the key {reprlib.repr(name)} twice in one object. Remove or rename one.")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_constant=lambda word: json.loads(strict_json(word)))


def without_last_reply(messages: list[Any]) -> list[Any]:
    """A data set's own last reply is left out, as it is this model's that is wanted."""
    match messages:
        case [_, *_, {"role": str(role)}] if role.lower() == "assistant":
            return messages[:-1]
    return messages


def _content(text: object, messages: object, starts_a_reply: bool) -> Content:
    if messages is None:
        if isinstance(text, str) and text.strip():
            return text
        raise RequestError(f"It holds no prompt. {_FORMS}")
    if not isinstance(messages, list) or not messages:
        raise RequestError("messages must be a list of at least one message.")
    if starts_a_reply:
        messages = without_last_reply(messages)
    # Data sets often repeat the first message as a column, and then nothing is lost.
    if text is not None and not any(isinstance(each, dict) and each.get("content") == text for each in messages):
        raise RequestError("It has both prompt and messages, and the prompt is none of the messages. Give one of them.")
    return list(messages)
