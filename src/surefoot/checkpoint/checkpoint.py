"""A model's config and weights. The config comes first, so that a model can be refused before its weights download."""

from collections import Counter
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path

import torch

from surefoot.checkpoint.checksums import Piece, ReadLog
from surefoot.checkpoint.config import Config
from surefoot.checkpoint.files import ModelFiles
from surefoot.checkpoint.generation_config import read_eos_token_ids, read_sampling_defaults
from surefoot.checkpoint.locate import locate
from surefoot.checkpoint.names.renaming import AS_STORED, Renaming
from surefoot.checkpoint.reading import collector_paused
from surefoot.checkpoint.safetensors_file import CODE_DTYPES, FLOAT_DTYPES, HollowFile, SafetensorsFile, TensorHeader
from surefoot.checkpoint.scaling import read_scaling
from surefoot.checkpoint.shards import shard_names
from surefoot.checkpoint.weights import Weights, scale_names
from surefoot.errors import CheckpointError


class Checkpoint:
    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self.name = files.name
        if not files.has("config.json"):
            raise files.missing("config.json", "Give a model in transformers' format, not an adapter or a GGUF file.")
        self.config = Config.read(files.fetch("config.json"))
        self.scaling = read_scaling(self.name, self.config)
        generation = Config.read(files.find("generation_config.json"))
        self.eos_token_ids = read_eos_token_ids(self.config, generation)
        self.sampling_defaults = read_sampling_defaults(generation)
        self.read_log = ReadLog()

    @classmethod
    def open(cls, model: str, revision: str | None = None) -> "Checkpoint":
        """`model` is a folder or a hub name."""
        return cls(locate(model, revision))

    @property
    def tensor_checksums(self) -> set[Piece]:
        """Of what has been read from `weights`, for the fingerprint."""
        return self.read_log.counted()

    def has_file(self, name: str) -> bool:
        return self._files.has(name)

    def stored_dtype(self) -> torch.dtype:
        """The dtype of most of the weights' bytes. The one that config.json states is often stale.

        FP8 and MXFP4 matrices and their scales do not count.
        """
        coded = [name for name, header in self._headers.items() if self.scaling and header.dtype in CODE_DTYPES]
        scales = {each for name in coded for each in scale_names(name)}
        sizes = Counter[str]()
        for name, header in self._headers.items():
            if name not in scales and (header.dtype in FLOAT_DTYPES or not self.scaling):
                sizes[header.dtype] += header.numel * FLOAT_DTYPES.get(header.dtype, torch.int8).itemsize
        stored = max(sizes, key=sizes.__getitem__, default="empty files")
        if stored not in FLOAT_DTYPES:
            raise CheckpointError(
                f"The weights of {self.name} are stored as {stored}, which is not supported. "
                "Use a checkpoint in bfloat16, float16 or float32."
            )
        return FLOAT_DTYPES[stored]

    def weights(self, names: Renaming = AS_STORED) -> Weights:
        """Open the weights, downloading those that are not cached."""
        paths = [self._files.fetch(shard) for shard in self._shards]
        with ExitStack() as files:
            shards = [files.enter_context(closing(SafetensorsFile(path))) for path in paths]
            weights = Weights(self.name, shards, self.scaling, self.read_log, names)
            files.pop_all()
        return weights

    def hollow_weights(self, names: Renaming = AS_STORED) -> Weights:
        """Checked as the real ones are, from the headers alone."""
        return Weights(self.name, self._hollow_shards, self.scaling, ReadLog(), names)

    @cached_property
    def _shards(self) -> list[str]:
        return shard_names(self._files)

    @cached_property
    @collector_paused()
    def _hollow_shards(self) -> list[HollowFile]:
        return [HollowFile(Path(self.name, shard), self._files.tensor_headers(shard)) for shard in self._shards]

    @cached_property
    def _headers(self) -> dict[str, TensorHeader]:
        return {name: header for shard in self._hollow_shards for name, header in shard.tensors.items()}
