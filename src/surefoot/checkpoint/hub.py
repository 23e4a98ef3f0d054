"""A model on the Hugging Face hub. The cache is asked first, so a cached model starts without a request."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Literal

import huggingface_hub as hub  # its API client loads on first use, which a cached model never reaches
from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

from surefoot.checkpoint.files import ModelFiles
from surefoot.checkpoint.reading import one_line
from surefoot.checkpoint.safetensors_file import TensorHeader
from surefoot.errors import CheckpointError

_LISTING_TIMEOUT_SECONDS = 10


class HubFiles(ModelFiles):
    def __init__(self, name: str, revision: str | None) -> None:
        super().__init__(name)
        self._revision = revision or "main"
        self._snapshot: Path | None = None
        self._listing_error: CheckpointError | None = None
        self._cached("config.json")

    def names(self) -> list[str]:
        return self._listing

    def has(self, file: str) -> bool:
        cached = self._cached(file)
        if cached is not None:
            return cached is not False
        if file in self._listing:
            return True
        if self._snapshot and not self._listing_error:
            self._record_absence(self._snapshot, file)
        return False

    def fetch(self, file: str) -> Path:
        if cached := self._cached(file):
            return cached
        if not sys.stderr.isatty():  # a terminal gets the hub library's progress bar
            print(f"Downloading {file} of {self.name}", file=sys.stderr, flush=True)
        with self._explaining(f"download {file} of"):
            return self._pin(Path(hf_hub_download(self.name, file, revision=self._revision)), file)

    def missing(self, file: str, remedy: str) -> CheckpointError:
        """Without the hub's listing, all that is known is that the file is not cached."""
        if self._listing_error:
            return CheckpointError(f"The cache has no {file}. {self._listing_error}")
        return super().missing(file, remedy)

    def tensor_headers(self, file: str) -> dict[str, TensorHeader]:
        if self._cached(file):
            return super().tensor_headers(file)
        with self._explaining(f"read the header of {file} of"):
            tensors = hub.HfApi().parse_safetensors_file_metadata(self.name, file, revision=self._revision).tensors
        return {name: TensorHeader(info.dtype, tuple(info.shape), 0) for name, info in tensors.items()}

    @cached_property
    def _listing(self) -> list[str]:
        try:
            with self._explaining("look up"):
                info = hub.HfApi().model_info(self.name, revision=self._revision, timeout=_LISTING_TIMEOUT_SECONDS)
        except CheckpointError as error:
            if self._snapshot is None:
                raise
            # Another program may have cached the whole model without noting which optional files it lacks.
            self._listing_error = error
            return []
        return [sibling.rfilename for sibling in info.siblings or []]

    def _cached(self, file: str) -> Path | Literal[False] | None:
        """The file's path; False if the cache knows that the model has no such file; None if it does not know."""
        with self._explaining("look up"):
            found = try_to_load_from_cache(self.name, file, revision=self._revision)
        if isinstance(found, str):
            return self._pin(Path(found), file)
        return None if found is None else False

    def _pin(self, path: Path, file: str) -> Path:
        """Take every later file from the commit that this one came from, even if the branch moves."""
        self._snapshot = path.parents[file.count("/")]
        self._revision = self._snapshot.name
        return path

    @staticmethod
    def _record_absence(snapshot: Path, file: str) -> None:
        """Leave the marker that the hub library leaves after a 404. A read-only cache costs a request per start."""
        marker = snapshot.parents[1] / ".no_exist" / snapshot.name / file
        with suppress(OSError):
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()

    @contextmanager
    def _explaining(self, action: str) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError as error:
            raise CheckpointError(
                f"{self.name} is gated. Ask for access on its hub page, then run `hf auth login` or set HF_TOKEN."
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise CheckpointError(
                f"{self.name} is neither a folder nor a model on the hub. "
                "Check the spelling; for a private model, run `hf auth login` or set HF_TOKEN."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise CheckpointError(
                f"{self.name} has no revision {self._revision!r}. Give one of its branches, tags or commits."
            ) from error
        except Exception as error:  # the library lets through the errors of whichever HTTP client it uses
            raise CheckpointError(
                f"Cannot {action} {self.name} on the hub: {one_line(error)}. "
                "Check the name, the connection, HF_HUB_OFFLINE and the free disk space, or give a local folder."
            ) from error
