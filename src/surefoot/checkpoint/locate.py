"""Decides whether a model's name means a folder or a hub repository."""

import os
import re
from pathlib import Path

from surefoot.checkpoint.files import FolderFiles, ModelFiles
from surefoot.errors import CheckpointError

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def locate(model: str, revision: str | None) -> ModelFiles:
    """A folder wins over a hub repository of the same name. Only the hub has revisions."""
    # Unlike pathlib's, these functions do not raise on a name that is too long or an unknown ~user.
    path = os.path.expanduser(model)  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        return FolderFiles(model, Path(path))
    if os.path.lexists(path):
        raise CheckpointError(f"{model} is not a folder. Give the folder with config.json and the safetensors files.")
    if not _HUB_NAME.fullmatch(model):
        raise CheckpointError(
            f"There is no folder {model!r}. Give a model's folder, or a hub name such as owner/model."
        )
    from surefoot.checkpoint.hub import HubFiles  # slow to import, and a folder does not need it

    return HubFiles(model, revision)
