"""Claims the output folder for one run."""

import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from surefoot.checkpoint.reading import read_json
from surefoot.errors import ConfigError
from surefoot.training.storage import PARTIAL_SUFFIX, write_json

FORMAT_VERSION = 1
_MARKER = "surefoot-training.json"
_DIGESTS = {"model_digest": "other weights of this model", "prompts_digest": "other --prompts"}


def refuse_foreign(folder: Path) -> None:
    try:
        names = {entry.name for entry in folder.iterdir()} if folder.exists() else set()
    except OSError as error:
        raise _unusable(folder, error) from None
    if _MARKER not in names and names - {_MARKER + PARTIAL_SUFFIX}:
        raise ConfigError(f"{folder} holds files that train-drafter did not write. Give a new or empty --output.")


@contextmanager
def claimed(folder: Path, identity: Mapping[str, Any]) -> Iterator[None]:
    """Starts a run in the folder, or checks that `identity` is that of the run already there."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"Another run is training in {folder}. Wait for it, or give another --output.") from None
        except OSError as error:
            raise _unusable(folder, error) from None
        refuse_foreign(folder)
        if (folder / _MARKER).exists():
            _refuse_other_run(folder, identity)
        else:
            write_json(folder / _MARKER, {"format_version": FORMAT_VERSION, **identity})
        yield


def _refuse_other_run(folder: Path, identity: Mapping[str, Any]) -> None:
    saved = read_json(folder / _MARKER)
    if saved.get("format_version") != FORMAT_VERSION:
        raise ConfigError(
            f"The training state in {folder} has format_version {json.dumps(saved.get('format_version'))}, and this "
            f"release reads {FORMAT_VERSION}. Upgrade Surefoot, or give another --output."
        )
    for name, value in identity.items():
        if saved.get(name) != value:
            option = "the model" if name == "model" else f"--{name.replace('_', '-')}"
            difference = _DIGESTS.get(name, f"{option} {saved.get(name)}, not {value}")
            raise ConfigError(
                f"The run in {folder} was started with {difference}. Resume it as it began, or give another --output."
            )


def _unusable(folder: Path, error: OSError) -> ConfigError:
    return ConfigError(f"Cannot use {folder} as a folder: {error.strerror}. Give another --output.")
