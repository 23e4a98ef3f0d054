"""A model's config and weights. The config comes first, so that a model can be refused before its weights download."""

from collections import Counter
from functools import cached_property

import torch

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.files import ModelFiles
from surefoot.checkpoint.generation_config import read_eos_token_ids, read_sampling_defaults
from surefoot.checkpoint.locate import locate
from surefoot.checkpoint.safetensors_file import FLOAT_DTYPES, TensorHeader
from surefoot.checkpoint.shards import shard_names
from surefoot.checkpoint.weights import Weights
from surefoot.errors import CheckpointError


class Checkpoint:
    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self.name = files.name
        if not files.has("config.json"):
            raise files.missing("config.json", "Give a model in transformers' format, not an adapter or a GGUF file.")
        self.config = Config.read(files.fetch("config.json"))
        if "quantization_config" in self.config:
            method = self.config.section("quantization_config").text("quant_method", "an unnamed method")
            raise CheckpointError(
                f"{self.name} is quantized with {method} (quantization_config in config.json), which is not supported. "
                "Use a checkpoint in bfloat16, float16 or float32, which the option quantization can shrink at load."
            )
        generation = Config.read(files.find("generation_config.json"))
        self.eos_token_ids = read_eos_token_ids(self.config.text_model(), generation)
        self.sampling_defaults = read_sampling_defaults(generation)
        self.tensor_checksums: set[tuple[str, int, int, int]] = set()  # Of what has been read from `weights`.

    @classmethod
    def open(cls, model: str, revision: str | None = None) -> "Checkpoint":
        """`model` is a folder or a hub name."""
        return cls(locate(model, revision))

    def has_file(self, name: str) -> bool:
        return self._files.has(name)

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Only headers are read."""
        return {name: header.shape for name, header in self._headers.items()}

    def stored_dtype(self) -> torch.dtype:
        """The dtype of most of the weights' bytes. The one that config.json states is often stale."""
        sizes = Counter[str]()
        for header in self._headers.values():
            sizes[header.dtype] += header.numel * FLOAT_DTYPES.get(header.dtype, torch.int8).itemsize
        stored = max(sizes, key=sizes.__getitem__, default="empty files")
        if stored not in FLOAT_DTYPES:
            raise CheckpointError(
                f"The weights of {self.name} are stored as {stored}, which is not supported. "
                "Use a checkpoint in bfloat16, float16 or float32."
            )
        return FLOAT_DTYPES[stored]

    def weights(self) -> Weights:
        """Open the weights, downloading those that are not cached."""
        return Weights(self.name, [self._files.fetch(shard) for shard in self._shards], self.tensor_checksums)

    @cached_property
    def _shards(self) -> list[str]:
        return shard_names(self._files)

    @cached_property
    def _headers(self) -> dict[str, TensorHeader]:
        return {name: header for shard in self._shards for name, header in self._files.tensor_headers(shard).items()}
