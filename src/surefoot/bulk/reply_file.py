"""The output of `generate --input`: JSON Lines that are only ever appended to, and that say whose they are.

A line begins with the settings and the prompt, so its beginning is known before the reply is. That is how a run
knows its own lines from anything else, a torn one included, with no second file.
"""

import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from surefoot.bulk.prompt_file import Prompt
from surefoot.errors import ConfigError

_OPENING = b'{"settings": "'
_MOST_REPLY_BYTES = 64 << 20
_ELSEWHERE = "It was left as it is. Give another --output"


class ReplyFile:
    def __init__(self, path: Path, descriptor: int, settings: str) -> None:
        self._path = path
        self._descriptor = descriptor
        self._settings = settings
        self._torn_at: int | None = None

    def count_finished(self, prompts: Iterator[Prompt]) -> int:
        """Refuses a file that is not the beginning of this run's output. It changes nothing."""
        finished = 0
        with os.fdopen(self._descriptor, "rb", closefd=False) as file:
            while file.peek(1):
                prompt = next(prompts, None)
                head = self._head(finished, prompt) if prompt else b""
                line = file.readline(len(head) + _MOST_REPLY_BYTES)
                # A power cut can leave zeros where the last bytes should be.
                written = line.rstrip(b"\0") if finished else line
                if not prompt or not head.startswith(written[: len(head)]):
                    raise self._foreign(line, finished, prompt)
                if not line.endswith(b"\n") and not file.peek(1):
                    self._torn_at = file.tell() - len(line)
                elif _is_json(line):
                    finished += 1
                else:
                    raise ConfigError(
                        f"Line {finished + 1} of {self._path} is damaged. Delete it and the lines after it, to resume."
                    )
        return finished

    def line(self, index: int, prompt: Prompt, reply: Mapping[str, Any]) -> bytes:
        return self._head(index, prompt) + _json(reply).removeprefix(b"{") + b"\n"

    def append(self, line: bytes) -> None:
        with _writing(self._path):
            if self._torn_at is not None:
                os.ftruncate(self._descriptor, self._torn_at)
                self._torn_at = None
            while line:
                line = line[os.write(self._descriptor, line) :]

    def _head(self, index: int, prompt: Prompt) -> bytes:
        record = _json(prompt.record, sort_keys=True)
        return b'%s%s", "index": %d, "input": %s, ' % (_OPENING, self._settings.encode(), index, record)

    def _foreign(self, line: bytes, index: int, prompt: Prompt | None) -> ConfigError:
        where = f"Line {index + 1} of {self._path}"
        if not line.startswith(_OPENING):
            return ConfigError(f"{where} was not written by this command. {_ELSEWHERE}.")
        if not line.startswith(_OPENING + self._settings.encode()):
            return ConfigError(f"{where} was made with another model or other flags. {_ELSEWHERE}, or those flags.")
        against = f"does not answer {prompt.place}" if prompt else "lies past the last prompt"
        return ConfigError(f"{where} {against}, so it belongs to other input. {_ELSEWHERE}, or that input.")


@contextmanager
def open_reply_file(path: Path, settings: str) -> Iterator[ReplyFile]:
    """Holds a lock, as two runs would interleave their lines. A new file that gets no reply is removed."""
    with _writing(path):
        is_new = not os.path.lexists(path)
        if not is_new and not path.is_file():
            raise ConfigError(f"{path} is not a regular file, which resuming needs. Give another --output.")
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
    with os.fdopen(descriptor, "rb"):
        with _writing(path):
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(f"Another run is writing {path}. Wait for it, or give another --output.") from None
        try:
            yield ReplyFile(path, descriptor, settings)
            with _writing(path):
                os.fsync(descriptor)
        finally:
            if is_new and os.fstat(descriptor).st_size == 0:
                path.unlink(missing_ok=True)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Fix that, and run the command again.") from None


def _json(value: object, sort_keys: bool = False) -> bytes:
    # Only a lone surrogate cannot be encoded, and its backslash form is JSON's escape for it.
    return json.dumps(value, ensure_ascii=False, sort_keys=sort_keys).encode(errors="backslashreplace")


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True
