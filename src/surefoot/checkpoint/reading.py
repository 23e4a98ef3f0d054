"""Opens a checkpoint's files, and says what is wrong with one that cannot be read."""

import json
import os
import stat
from io import BufferedReader
from pathlib import Path
from typing import Any, BinaryIO, cast

from surefoot.errors import CheckpointError, one_line

MAX_TEXT_BYTES = 256 << 20
_LFS_POINTER = b"version https://git-lfs"


def open_binary(path: Path, any_kind: bool = False) -> BufferedReader:
    try:
        # Opening a pipe waits for a writer, and a device may never end.
        if not any_kind and not stat.S_ISREG(path.stat().st_mode):
            raise CheckpointError(f"{path} is a pipe, a device or a folder. Put a regular file in its place.")
        # A small buffer, as it would read ahead into the weights.
        file = cast(BufferedReader, path.open("rb", buffering=len(_LFS_POINTER)))
    except OSError as error:
        raise CheckpointError(f"Cannot open {path}: {error.strerror}. Check the file and its permissions.") from error
    if file.peek().startswith(_LFS_POINTER):
        file.close()
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")
    return file


def read_tensor_into(buffer: memoryview, file: BinaryIO, start: int, name: str) -> None:
    """Weights are read rather than mapped, as mapped pages would stay resident beside the packed copy."""
    done = 0
    try:
        while done < len(buffer):  # One call reads at most 2 GiB.
            if not (count := os.preadv(file.fileno(), [buffer[done:]], start + done)):
                raise EOFError(f"it ends inside {name}")
            done += count
    except (OSError, EOFError) as error:
        raise cut_off(file.name, error) from error


def cut_off(path: Path | str, error: Exception) -> CheckpointError:
    return CheckpointError(f"{path} is cut off or damaged ({one_line(error)}). Delete it and download it again.")


def read_text(path: Path, most_bytes: int = MAX_TEXT_BYTES, any_kind: bool = False) -> str:
    """UTF-8, or what a byte-order mark names. `any_kind` lets a user name a pipe."""
    with open_binary(path, any_kind) as file:
        data = file.read(1 + (min(path.stat().st_size, most_bytes) if path.is_file() else most_bytes))
    if len(data) > most_bytes:
        raise CheckpointError(f"{path} is over the limit of {most_bytes >> 20} MiB. Check that it is the right file.")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not Unicode text (at byte {error.start:,}). Save it as UTF-8.") from error


def read_json(path: Path, most_bytes: int = MAX_TEXT_BYTES) -> dict[str, Any]:
    text = read_text(path, most_bytes)
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        found = repr(text[error.pos : error.pos + 20]) if text[error.pos :] else "the end of the file"
        raise CheckpointError(
            f"{path} is not valid JSON: line {error.lineno}, column {error.colno} has {found} ({error.msg}). "
            "Remove any comment or trailing comma, or download it again."
        ) from error
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {one_line(error)}. Fix it or download it again.") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object. Fix it or download it again.")
    return content
