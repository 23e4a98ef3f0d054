"""A step's plan as bytes, for the other ranks: JSON, and then its arrays. Only the types named here can be made."""

import json
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch

from surefoot.backends.request_table import RowContents
from surefoot.graphs.key import Batch
from surefoot.runner.io import (
    DraftOrder,
    EncoderInput,
    LoRALoad,
    NewBlocks,
    NewRequestData,
    PromptLogprobsSpan,
    SchedulerOutput,
    StateCopy,
)

_RECORDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(SchedulerOutput, Batch, NewRequestData, RowContents, NewBlocks),
        *(StateCopy, PromptLogprobsSpan, LoRALoad, EncoderInput, DraftOrder),
    )
}
_DTYPES = {name: np.dtype(name) for name in ("int32", "int64", "float32", "bool")}


def encode(value: object) -> bytes:
    arrays = bytearray()
    return json.dumps(_flatten(value, arrays)).encode() + b"\n" + arrays


def decode(message: bytes) -> Any:
    text, _, arrays = message.partition(b"\n")
    return _build(json.loads(text), arrays)


# Neither is a closure: one that calls itself is a cycle, which would keep megabytes of audio or adapters in memory.
def _flatten(item: Any, arrays: bytearray) -> Any:
    if isinstance(item, np.ndarray | torch.Tensor):
        array, offset = np.asarray(item), len(arrays)
        arrays.extend(array.tobytes())
        return ["tensor" if isinstance(item, torch.Tensor) else "array", array.dtype.name, array.shape, offset]
    if isinstance(item, np.generic):
        return item.item()
    if type(item).__name__ in _RECORDS:
        fields = vars(item).values() if is_dataclass(item) else item
        return [type(item).__name__, *(_flatten(each, arrays) for each in fields)]
    if isinstance(item, list | tuple):
        return ["list", *(_flatten(each, arrays) for each in item)]
    return {name: _flatten(each, arrays) for name, each in item.items()} if isinstance(item, dict) else item


def _build(item: Any, arrays: bytes) -> Any:
    match item:
        case ["array" | "tensor" as kind, dtype, shape, offset]:
            array = np.frombuffer(arrays, _DTYPES[dtype], int(np.prod(shape)), offset).reshape(shape).copy()
            return torch.from_numpy(array) if kind == "tensor" else array
        case ["list", *items]:
            return [_build(each, arrays) for each in items]
        case [record, *fields]:
            return _RECORDS[record](*(_build(each, arrays) for each in fields))
        case dict():
            return {name: _build(each, arrays) for name, each in item.items()}
    return item
