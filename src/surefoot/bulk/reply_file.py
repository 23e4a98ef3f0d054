"""The output of `generate --input`: JSON Lines that are only ever appended to, and that say whose they are.

A line begins with the settings, its index and the prompt. That is how a run knows its own lines from anything else,
a torn one included, with no second file.
"""

import fcntl
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from surefoot.bulk.prompt_file import Prompt, strict_json
from surefoot.bulk.settings import Settings, is_by_name, may_follow
from surefoot.errors import ConfigError

_log = logging.getLogger(__name__)

_SETTINGS = re.compile(rb'\{"settings": "([0-9a-f.]*)("?)')
_MOST_LINE_BYTES = 192 << 20
_ELSEWHERE = "It was left as it is. Give another --output"


class ReplyFile:
    def __init__(self, path: Path, descriptor: int, settings: Settings) -> None:
        self._path = path
        self._descriptor = descriptor
        self._settings = settings
        self._stored = ""  # The settings of its last lines.
        self._stored_from = 0  # The index of the first of those.
        self._whole_bytes = 0

    def count_finished(self, prompts: Iterator[Prompt]) -> int:
        """Refuses a file that is not the beginning of this run's output. It changes nothing."""
        finished = 0
        with os.fdopen(self._descriptor, "rb", closefd=False) as file:
            while line := file.readline(_MOST_LINE_BYTES):
                is_torn = not line.endswith(b"\n") and not file.peek(1)
                # A power cut can leave zeros where the last bytes should be.
                self._check(line.rstrip(b"\0") if finished else line, is_torn, finished, next(prompts, None))
                if not is_torn:
                    finished += 1
                    self._whole_bytes += len(line)
        self._check_settings()
        return finished

    def begin(self, private: bool) -> None:
        """Once the settings have those of the model. Drops a torn last line."""
        self._check_settings()
        if self._stored and is_by_name(self._stored):
            _log.warning("%s names its model only by name or path, so its files are taken to be the same.", self._path)
        with _writing(self._path):
            status = os.fstat(self._descriptor)
            if private and status.st_mode & 0o077:
                os.fchmod(self._descriptor, 0o600)
            if status.st_size > self._whole_bytes:
                os.ftruncate(self._descriptor, self._whole_bytes)

    def line(self, index: int, prompt: Prompt, reply: Mapping[str, Any]) -> bytes:
        fields = json.dumps(reply, ensure_ascii=False).removeprefix("{")
        # Only a lone surrogate cannot be encoded, and its backslash form is JSON's escape for it.
        return _head(str(self._settings), index) + f"{prompt.as_json}, {fields}\n".encode(errors="backslashreplace")

    def append(self, line: bytes) -> None:
        with _writing(self._path):
            try:
                rest = line
                while rest:
                    rest = rest[os.write(self._descriptor, rest) :]
            except OSError:
                with suppress(OSError):
                    os.ftruncate(self._descriptor, self._whole_bytes)
                raise
        self._whole_bytes += len(line)

    def finish(self) -> None:
        with _writing(self._path):
            os.fsync(self._descriptor)
            if not _is_at(self._descriptor, self._path) or os.fstat(self._descriptor).st_size != self._whole_bytes:
                raise ConfigError(f"{self._path} was moved or changed while it was written. Run the command again.")

    def _check(self, line: bytes, is_torn: bool, index: int, prompt: Prompt | None) -> None:
        where = f"Line {index + 1} of {self._path}"
        found = _SETTINGS.match(line)
        stored = found[1].decode() if found else ""
        head = _head(stored, index)
        if not head.startswith(line[: len(head)]):
            if index and found:
                raise _damaged(where)
            raise ConfigError(f"{where} was not written by this command. {_ELSEWHERE}.")
        if prompt is None:
            raise ConfigError(f"{where} lies past the last prompt, so it belongs to other input. {_ELSEWHERE}.")
        if found and found[2] and stored != self._stored:
            if self._stored and not may_follow(stored, self._stored):
                raise ConfigError(f"{where} was made with other settings than the line before it. {_ELSEWHERE}.")
            self._stored, self._stored_from = stored, index
        # Spaces, escapes and the order of keys may differ. Surefoot 0.2 also respelled the numbers.
        read = json.loads if is_by_name(stored) else _WITH_SPELLED_NUMBERS.decode
        try:
            answered = read(strict_json(line.decode()))["input"]
        except (ValueError, RecursionError):
            if is_torn:
                return
            raise _damaged(where) from None
        if answered != read(prompt.as_json):
            raise ConfigError(
                f"{where} does not answer {prompt.place}, so it belongs to other input. {_ELSEWHERE}, or that input."
            )
        if is_by_name(stored) and prompt.chat_fields:
            raise ConfigError(
                f"{where} was made without its prompt's {next(iter(prompt.chat_fields))}, which an earlier release "
                "ignored. Delete it and the lines after it, to resume."
            )

    def _check_settings(self) -> None:
        if self._stored and (differences := self._settings.differences(self._stored)):
            raise ConfigError(
                f"Line {self._stored_from + 1} of {self._path} was made with {' and '.join(differences)}. "
                f"{_ELSEWHERE}, or resume it as it began."
            )


@contextmanager
def open_reply_file(path: Path, settings: Settings, private: bool) -> Iterator[ReplyFile]:
    """Holds a lock, as two runs would interleave their lines. A new file that gets no reply is removed."""
    with _writing(path):
        is_new = not os.path.lexists(path)
        if not is_new and not path.is_file():
            raise ConfigError(f"{path} is not a regular file, which resuming needs. Give another --output.")
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600 if private else 0o666)
    with os.fdopen(descriptor, "rb"):
        with _writing(path):
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(f"Another run is writing {path}. Wait for it, or give another --output.") from None
        try:
            yield ReplyFile(path, descriptor, settings)
        finally:
            if is_new and os.fstat(descriptor).st_size == 0 and _is_at(descriptor, path):
                path.unlink()


def _is_at(descriptor: int, path: Path) -> bool:
    return path.exists() and os.path.samestat(os.fstat(descriptor), path.stat())


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Fix that, and run the command again.") from None


def _head(settings: str, index: int) -> bytes:
    return f'{{"settings": "{settings}", "index": {index}, "input": '.encode()


def _damaged(where: str) -> ConfigError:
    return ConfigError(f"{where} is damaged or out of place. Delete it and the lines after it, to resume.")


# As bytes, which no other value of JSON equals.
_WITH_SPELLED_NUMBERS = json.JSONDecoder(parse_float=str.encode, parse_int=str.encode)
