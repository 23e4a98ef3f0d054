"""A model's config and weights. The config comes first, so that a model can be refused before its weights download."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from surefoot.checkpoint.checksums import Piece, ReadLog
from surefoot.checkpoint.config import Config
from surefoot.checkpoint.files import ModelFiles, locate
from surefoot.checkpoint.generation_config import GenerationDefaults, read_generation
from surefoot.checkpoint.mistral import CONSOLIDATED, PARAMS, ConsolidatedWeights, is_consolidated, read_params
from surefoot.checkpoint.overrides import Overrides, overridden
from surefoot.checkpoint.quant_methods import QuantMethod, read_quant_method, read_separate_method
from surefoot.checkpoint.quant_methods.block_scaled import scaled_name
from surefoot.checkpoint.reading import read_json
from surefoot.checkpoint.safetensors_file import CODE_DTYPES, FLOAT_DTYPES, SafetensorsFile, ShapeOnlyFile
from surefoot.checkpoint.safetensors_header import TensorHeader
from surefoot.checkpoint.weights import AS_STORED, USE_FLOATS, Weights, WeightsMapper
from surefoot.errors import CheckpointError
from surefoot.host.memory import collector_paused

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_OUTSIDE = "which is not a safetensors file inside the model's folder. Fix the file."
_SHARD_NAME = re.compile(r"(\w[\w .+-]*/)*\w[\w .+-]*\.safetensors")


class Checkpoint:
    def __init__(self, files: ModelFiles, only_drafts: bool = False, overrides: Overrides | None = None) -> None:
        self.overrides = overrides = overrides or Overrides()
        self._only_drafts = only_drafts
        self.files = files
        self.name = files.name
        fields, source = self._read_config()
        self.config = Config(fields, source)
        if overrides.config:
            self.config = Config(overridden(fields, overrides.config), f"{source} with hf_overrides")
        self.read_log = ReadLog()

    def _read_config(self) -> tuple[dict[str, Any], str]:
        """Its fields, and what errors call it."""
        files = self.files
        is_mistrals = not files.has("config.json")
        if is_mistrals and not files.has(PARAMS):
            raise files.missing("config.json", "Give a model in transformers' format or in GGUF, not an adapter.")
        path = files.fetch(PARAMS if is_mistrals else "config.json")
        return read_params(path) if is_mistrals else read_json(path), str(path)

    @classmethod
    def open(cls, model: str, revision: str | None = None, only_drafts: bool = False) -> "Checkpoint":
        """`model` is a folder or a hub name. A drafter's settings for generation play no part."""
        return cls(locate(model, revision), only_drafts)

    @cached_property
    def stated_quant_method(self) -> QuantMethod | None:
        """By config.json alone. Read on first use, so that a model of an unknown architecture is refused for that."""
        return read_quant_method(self.name, self.config)

    @cached_property
    def quant_method(self) -> QuantMethod | None:
        """The older files beside config.json count only with packed weights, as dequantized copies keep them."""
        if self.stated_quant_method or not any(name.endswith(".qweight") for name in self.headers):
            return self.stated_quant_method
        return read_separate_method(self.files, self.config)

    @cached_property
    def generation(self) -> tuple[frozenset[int], GenerationDefaults]:
        """The end tokens and the defaults, which are read on first use for the same reason as the method."""
        own = None if self._only_drafts else self.files.generation_config()
        return read_generation(self.config, own, self.overrides, self.files.access)

    @property
    def eos_token_ids(self) -> frozenset[int]:
        return self.generation[0]

    @property
    def generation_defaults(self) -> GenerationDefaults:
        return self.generation[1]

    @property
    def tensor_checksums(self) -> set[Piece]:
        """Of what has been read from `weights`, for the fingerprint."""
        return self.read_log.counted()

    def stored_dtype(self) -> torch.dtype:
        """The dtype of most of the weights' bytes. The one that config.json states is often stale.

        Quantized matrices and their scales do not count.
        """
        headers, sizes = self.headers, Counter[str]()
        for name, header in headers.items():
            if not self.quant_method or (header.dtype in FLOAT_DTYPES and not _scales_codes(name, headers)):
                sizes[header.dtype] += header.numel * FLOAT_DTYPES.get(header.dtype, torch.int8).itemsize
        stored = max(sizes, key=sizes.__getitem__, default="empty files")
        if stored not in FLOAT_DTYPES:
            raise CheckpointError(
                f"The weights of {self.name} are stored as {stored}, which is not supported. {USE_FLOATS}"
            )
        return FLOAT_DTYPES[stored]

    def weights_at_hand(self) -> bool:
        return all(map(self.files.at_hand, self._shards))

    def weight_paths(self) -> list[Path]:
        """Downloads the files that are not cached."""
        return [self.files.fetch(shard) for shard in self._shards]

    def weights(self, mapper: WeightsMapper = AS_STORED) -> Weights:
        """Open the weights, downloading those that are not cached."""
        paths = self.weight_paths()
        with ExitStack() as files:
            shards = [files.enter_context(closing(SafetensorsFile(path))) for path in paths]
            weights = self._weights_in(shards, self.read_log, mapper)
            files.pop_all()
        return weights

    def shape_only_weights(self, mapper: WeightsMapper = AS_STORED) -> Weights:
        """Checked as the real ones are, from the headers alone."""
        return self._weights_in(self._shape_only_shards, ReadLog(), mapper)

    def _weights_in(
        self, shards: Sequence[SafetensorsFile | ShapeOnlyFile], log: ReadLog, mapper: WeightsMapper
    ) -> Weights:
        if is_consolidated(shards):
            return ConsolidatedWeights(self.name, shards, self.quant_method, log, mapper, self.config.text_model())
        return Weights(self.name, shards, self.quant_method, log, mapper)

    @cached_property
    def _shards(self) -> list[str]:
        return _shard_names(self.files, self.config)

    @cached_property
    @collector_paused()
    def _shape_only_shards(self) -> list[ShapeOnlyFile]:
        shards = [ShapeOnlyFile(Path(self.name, shard), self.files.tensor_headers(shard)) for shard in self._shards]
        if not self.stated_quant_method:
            # Older ModelOpt says nothing in config.json. Its file alone proves nothing: dequantized copies keep it.
            codes = {header.dtype for shard in shards for header in shard.tensors.values()} & CODE_DTYPES.keys()
            if codes and self.files.has("hf_quant_config.json"):
                raise CheckpointError(
                    f"The weights of {self.name} are stored as {' and '.join(sorted(codes))} by ModelOpt "
                    f"(hf_quant_config.json), which is not supported. {USE_FLOATS}"
                )
        return shards

    @cached_property
    def headers(self) -> dict[str, TensorHeader]:
        return {name: header for shard in self._shape_only_shards for name, header in shard.tensors.items()}


def _shard_names(files: ModelFiles, config: Config) -> list[str]:
    """The names are checked to exist; only the index is downloaded."""
    # A cache that holds the index was filled from it, and need not know that there is no single file.
    is_single = files.at_hand(_SINGLE) or (not files.at_hand(_INDEX) and files.has(_SINGLE))
    name = config.text("transformers_weights", _SINGLE if is_single else _INDEX)
    if not _SHARD_NAME.fullmatch(name.removesuffix(".index.json")):
        raise config.error("transformers_weights", _OUTSIDE)
    if name == _INDEX and not files.has(name):
        name = next(filter(files.has, CONSOLIDATED), name)
    if not files.has(name):
        raise files.missing(f"{_SINGLE} or {_INDEX}" if name == _INDEX else name, _remedy(files.names()))
    if not name.endswith(".json"):
        return [name]
    index = Config.read(files.fetch(name))
    weight_map = index.section("weight_map")
    if not weight_map:
        raise index.error("weight_map", "so no shard is named. Download the file again.")
    examples = {str(shard): tensor for tensor, shard in weight_map.fields.items()}
    for shard, tensor in examples.items():
        if not _SHARD_NAME.fullmatch(shard):
            raise weight_map.error(tensor, _OUTSIDE)
    shards = sorted(examples)
    for shard in shards:
        if not files.has(shard):
            raise files.missing(shard, "Its index names that shard, so download the model again.")
    return shards


def _remedy(names: list[str]) -> str:
    if any(name.endswith(".safetensors") for name in names):
        return f"Add the index of its safetensors files, or rename a single one to {_SINGLE}."
    if any(name.endswith((".bin", ".pt", ".pth", ".ckpt")) for name in names):
        return "Its weights are pickles, which can run code and are never loaded. Convert them to safetensors."
    if any(name.endswith(".gguf") for name in names):
        return "For one of its GGUF files, put a tag such as :Q4_K_M after its name."
    return "Download the model's weights in safetensors format."


def _scales_codes(name: str, headers: Mapping[str, TensorHeader]) -> bool:
    matrix = headers.get(scaled_name(name))
    return name.endswith((".scales", ".weight_scale", "_proj_scale")) or (
        matrix is not None and matrix.dtype in CODE_DTYPES
    )
