"""A GGUF file as a model's files. `locate` will give one of these for every name that means a GGUF file."""

from functools import cached_property
from pathlib import Path

from surefoot.checkpoint.files import USUAL_ACCESS, HubAccess, ModelFiles
from surefoot.checkpoint.gguf.file import GgufFile


class GgufFiles(ModelFiles):
    """All comes from the file alone, so it has none of the files that may lie beside it."""

    def __init__(self, name: str, path: Path, access: HubAccess = USUAL_ACCESS) -> None:
        super().__init__(name, access)
        self._path = path

    @cached_property
    def gguf(self) -> GgufFile:
        """From the headers alone, for the config and the shapes. Its tensors may not be on this machine yet."""
        return GgufFile(self._path)

    def gguf_at_hand(self) -> bool:
        return True

    def fetch_gguf(self) -> GgufFile:
        """The same with tensors that can be read, downloaded if need be."""
        return self.gguf

    def names(self) -> list[str]:
        return []

    def has(self, file: str) -> bool:
        return False

    def fetch(self, file: str) -> Path:
        raise self.missing(file, "It is a GGUF file. Give a model's folder.")
