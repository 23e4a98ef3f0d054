"""Finds the safetensors files that hold a model's weights."""

import re

from surefoot.checkpoint.config import Config
from surefoot.checkpoint.files import ModelFiles

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SHARD_NAME = re.compile(r"(\w[\w .+-]*/)*\w[\w .+-]*\.safetensors")


def shard_names(files: ModelFiles) -> list[str]:
    """The names are checked to exist; only the index is downloaded."""
    if files.has(_SINGLE):
        return [_SINGLE]
    if not files.has(_INDEX):
        raise files.missing(f"{_SINGLE} or {_INDEX}", _remedy(files.names()))
    index = Config.read(files.fetch(_INDEX))
    weight_map = index.section("weight_map")
    if not weight_map:
        raise index.error("weight_map", "so no shard is named. Download the file again.")
    examples = {weight_map.text(tensor): tensor for tensor in weight_map}
    for shard, tensor in examples.items():
        if not _SHARD_NAME.fullmatch(shard):
            raise weight_map.error(tensor, "which is not a safetensors file inside the model's folder. Fix the index.")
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
