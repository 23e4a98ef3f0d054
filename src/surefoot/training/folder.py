"""Claims the output folder for one run, and sees that the run harms nothing there."""

import fcntl
import hashlib
import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from surefoot.checkpoint.reading import read_json
from surefoot.errors import ConfigError
from surefoot.training.storage import PARTIAL_SUFFIX, write_json

FORMAT_VERSION = 1
DRAFTER_FILES = ("config.json", "model.safetensors")
_MARKER = "surefoot-training.json"
_DIGESTS = {
    **dict.fromkeys(("weights_digest", "model_digest"), "other weights of this model"),
    **dict.fromkeys(("prompt_lines_digest", "prompts_digest"), "other --prompts"),
    "config_digest": "another config.json of this model",
    "tokenizer_digest": "another tokenizer",
    "chat_template_digest": "another chat template",
}


def refuse_foreign(folder: Path) -> None:
    with _using(folder):
        names = {entry.name for entry in folder.iterdir()} if folder.exists() else set()
    if _MARKER not in names and names - {_MARKER + PARTIAL_SUFFIX}:
        raise ConfigError(f"{folder} holds files that train-drafter did not write. Give a new or empty --output.")


@contextmanager
def claimed(folder: Path, private: bool = False) -> Iterator[None]:
    """If `private`, all that the block creates is for its owner alone."""
    with ExitStack() as stack:
        if private:
            stack.callback(os.umask, os.umask(0o077))
        with _using(folder):
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(
                    f"Another run is training in {folder}. Wait for it, or give another --output."
                ) from None
        refuse_foreign(folder)
        yield


def has_former_digest(folder: Path) -> bool:
    """Whether Surefoot 0.2 began a run there, on a file of prompts."""
    return (folder / _MARKER).exists() and read_json(folder / _MARKER).get("prompts_digest") is not None


def refuse_other_run(folder: Path, identity: Mapping[str, Any]) -> None:
    """Compares what the folder's run has recorded too. Surefoot 0.2 recorded other things."""
    if not (folder / _MARKER).exists():
        return
    saved = read_json(folder / _MARKER)
    if saved.get("format_version") != FORMAT_VERSION:
        raise ConfigError(
            f"The training state in {folder} has format_version {json.dumps(saved.get('format_version'))}, and this "
            f"release reads {FORMAT_VERSION}. Upgrade Surefoot, or give another --output."
        )
    for name, value in identity.items():
        if saved.get(name, value) != value:
            option = "the model" if name == "model" else f"--{name.replace('_', '-')}"
            difference = _DIGESTS.get(name, f"{option} {saved[name]}, not {value}")
            raise ConfigError(
                f"The run in {folder} was started with {difference}. Resume it as it began, or give another --output."
            )


def record_run(folder: Path, identity: Mapping[str, Any], private: bool) -> None:
    """If `private`, so become the files of earlier runs."""
    refuse_other_run(folder, identity)
    write_json(folder / _MARKER, {"format_version": FORMAT_VERSION, **identity})
    if private:
        with _using(folder):
            for path in (*(folder / name for name in DRAFTER_FILES), *folder.glob("training/**/*.safetensors*")):
                if path.exists() and path.stat().st_mode & 0o077:
                    path.chmod(0o600)


def replaceable_digests(folder: Path, known: Collection[str] | None) -> list[str]:
    """Of the drafter's files there. Each must be among the `known` ones of the state; None is a state with no list."""
    digests = []
    for path in filter(Path.exists, (folder / name for name in DRAFTER_FILES)):
        with _using(folder), path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        if known is not None and digests[-1] not in known:
            why = "it was changed after train-drafter wrote it" if known else "the state to resume from is gone"
            raise ConfigError(
                f"Training would overwrite {path}, and {why}. Give another --output, or move "
                f"{' and '.join(DRAFTER_FILES)} out of the folder."
            )
    return digests


@contextmanager
def _using(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"Cannot use {folder} as a folder: {error.strerror}. Give another --output.") from None
