"""Writes files so that a crash leaves the old one or the new one, whole."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from surefoot.errors import ConfigError, one_line

PARTIAL_SUFFIX = ".partial"


def json_bytes(content: Mapping[str, Any]) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"


def tensor_bytes(tensors: Mapping[str, Tensor], facts: Mapping[str, Any] | None = None) -> bytes:
    """`facts` go into the header as JSON, so that they change in the same instant as the tensors."""
    metadata = {"format": "pt"} | ({"facts": json.dumps(facts)} if facts else {})
    return save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, metadata)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    _replace(path, json_bytes(content))


def write_tensors(path: Path, tensors: Mapping[str, Tensor], facts: Mapping[str, Any]) -> None:
    _replace(path, tensor_bytes(tensors, facts))


def write_together(folder: Path, files: Mapping[str, bytes]) -> None:
    """A reader that needs all of `files` finds the old set or the new one, wherever a crash comes."""
    stage = folder / f"drafter{PARTIAL_SUFFIX}"
    with _writing(folder):
        _leave_stage(folder, stage, files)
        for name in files:
            (folder / f"{name}{PARTIAL_SUFFIX}").unlink(missing_ok=True)
        *others, last = files
        if not (folder / last).exists():
            for name, data in files.items():
                _replace(folder / name, data)
        elif all((folder / name).exists() and (folder / name).read_bytes() == files[name] for name in others):
            _replace(folder / last, files[last])
        else:
            try:
                _switch(folder, stage, files)
            finally:
                _leave_stage(folder, stage, files)


def _switch(folder: Path, stage: Path, files: Mapping[str, bytes]) -> None:
    """A rename changes only one name. So for a moment each name is a link that leads through the same second link."""

    def point(path: Path, target: str) -> None:
        (stage / "link").symlink_to(target)
        (stage / "link").replace(path)

    (stage / "old").mkdir(parents=True)
    for name, data in files.items():
        _replace(stage / "new" / name, data)
        if (folder / name).exists():
            (stage / "old" / name).hardlink_to((folder / name).resolve())
    point(stage / "current", "old")
    for name in files:
        point(folder / name, f"{stage.name}/current/{name}")
    point(stage / "current", "new")


def _leave_stage(folder: Path, stage: Path, names: Iterable[str]) -> None:
    """Puts the files themselves in place of the links, whichever set those lead to."""
    if stage.exists():
        for path in (folder / name for name in names):
            if path.is_symlink() and path.exists() and path.resolve().is_relative_to(stage.resolve()):
                path.resolve().replace(path)
        shutil.rmtree(stage)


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
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)  # One left by a crash would keep its mode.
        try:
            with partial.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Fix that, and run the command again.") from error
