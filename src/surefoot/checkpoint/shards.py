"""Finds the safetensors files that hold a model's weights."""

import re

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.files import ModelFiles

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_OUTSIDE = "which is not a safetensors file inside the model's folder. Fix the file."
_SHARD_NAME = re.compile(r"(\w[\w .+-]*/)*\w[\w .+-]*\.safetensors")


def shard_names(files: ModelFiles, config: Config) -> list[str]:
    """The names are checked to exist; only the index is downloaded."""
    # A cache that holds the index was filled from it, and need not know that there is no single file.
    is_single = files.at_hand(_SINGLE) or (not files.at_hand(_INDEX) and files.has(_SINGLE))
    name = config.text("transformers_weights", _SINGLE if is_single else _INDEX)
    if not _SHARD_NAME.fullmatch(name.removesuffix(".index.json")):
        raise config.error("transformers_weights", _OUTSIDE)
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
        return "GGUF files are not supported. Use the model that they were made from."
    return "Download the model's weights in safetensors format."
