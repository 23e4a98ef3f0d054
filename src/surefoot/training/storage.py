"""Writes files so that a crash leaves the old one or the new one, whole."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from surefoot.checkpoint.reading import one_line
from surefoot.errors import ConfigError

PARTIAL_SUFFIX = ".partial"


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    _replace(path, json.dumps(content, indent=2).encode() + b"\n")


def write_tensors(path: Path, tensors: Mapping[str, Tensor], facts: Mapping[str, Any] | None = None) -> None:
    """`facts` go into the header as JSON, so that they change in the same instant as the tensors."""
    metadata = {"format": "pt"} | ({"facts": json.dumps(facts)} if facts else {})
    _replace(path, save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, metadata))


@contextmanager
def open_tensors(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Gives the file and its facts. Whatever the block finds missing from either is reported as damage."""
    try:
        with safe_open(path, "pt") as file:
            yield file, json.loads(file.metadata()["facts"])
    except (OSError, SafetensorError, LookupError, TypeError, ValueError) as error:
        raise ConfigError(f"{path} is damaged ({one_line(error)}). Delete it, and run the command again.") from error


def _replace(path: Path, data: bytes) -> None:
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Fix that, and run the command again.") from error
