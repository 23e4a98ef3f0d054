"""What a safetensors file says of its tensors. Importing this does not import torch."""

import json
import math
from typing import NamedTuple

from surefoot.host.memory import collector_paused

LENGTH_BYTES = 8  # A file opens with the length of its header.
MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


class StoredDtype(NamedTuple):
    torch_name: str
    itemsize: int


STORED_DTYPES = {
    "BF16": StoredDtype("bfloat16", 2),
    "F16": StoredDtype("float16", 2),
    "F32": StoredDtype("float32", 4),
    "F8_E4M3": StoredDtype("float8_e4m3fn", 1),
    "F8_E8M0": StoredDtype("float8_e8m0fnu", 1),
    "I8": StoredDtype("int8", 1),
    "U8": StoredDtype("uint8", 1),
    "I32": StoredDtype("int32", 4),
    "I64": StoredDtype("int64", 8),
}


class TensorHeader(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    start: int  # In bytes, from the end of the header.

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@collector_paused()
def parse_header(text: bytes) -> dict[str, TensorHeader]:
    return {
        name: TensorHeader(entry["dtype"], tuple(entry["shape"]), entry["data_offsets"][0])
        for name, entry in json.loads(text).items()
        if name != "__metadata__"
    }
