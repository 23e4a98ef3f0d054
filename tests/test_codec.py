import gc
import subprocess
import sys
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
import pytest
import torch
from numpy.typing import NDArray

from surefoot.codec import Codec


class Row(NamedTuple):
    index: int
    values: NDArray[np.float32]


@dataclass(frozen=True)
class Message:
    rows: list[Row]
    flags: NDArray[np.bool_] | None
    weights: dict[str, torch.Tensor]


CODEC = Codec(Message)
VALUES = np.array([[np.nan, -0.0, 1e-45], [np.inf, 1, 2]], np.float32)
MESSAGE = Message(
    [Row(np.int32(7), VALUES.T), Row(8, np.zeros((0, 3), np.float32))], np.array([True, False]), {"a": torch.eye(2)}
)


def test_a_message_comes_back_with_its_types_and_bits():
    back = CODEC.decode(CODEC.encode(MESSAGE))
    first, empty = back.rows
    assert first.index == 7 and first.values.shape == (3, 2) and first.values.tobytes() == VALUES.T.tobytes()
    assert first.values.flags.writeable and (empty.values.shape, empty.values.dtype) == ((0, 3), np.float32)
    assert back.flags.tolist() == [True, False] and torch.equal(back.weights["a"], torch.eye(2))
    assert CODEC.decode(CODEC.encode(Message([], None, {}))) == Message([], None, {})


@pytest.mark.parametrize("flags", [("|O", [1], bytes(8)), ("|b1", [3], bytes(2)), ("none", [1], bytes(1)), 5])
def test_what_is_no_array_of_numbers_is_refused(flags):
    with pytest.raises(msgspec.DecodeError):
        CODEC.decode(msgspec.msgpack.encode({"rows": [], "flags": flags, "weights": {}}))


@pytest.mark.parametrize("flags", [object(), np.array([object()])])
def test_an_object_cannot_be_sent(flags):
    with pytest.raises(TypeError, match="A message cannot hold"):
        CODEC.encode(Message([], flags, {}))


def test_a_message_leaves_no_cycle_to_hold_its_arrays():
    CODEC.decode(CODEC.encode(MESSAGE))
    while gc.collect():  # A finalizer of an earlier test's garbage may leave more.
        pass
    CODEC.decode(CODEC.encode(MESSAGE))
    assert gc.collect() == 0


def test_it_loads_no_torch():
    program = "import sys, surefoot.codec; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
