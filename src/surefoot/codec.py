"""Typed messages as bytes, for other processes: MessagePack with arrays. Nothing is ever pickled."""

import sys
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

Message = TypeVar("Message")


class Codec(Generic[Message]):
    """Decoding makes only what the annotations of `kind` name, and raises `msgspec.DecodeError` for anything else.

    They may name whatever msgspec takes, ranges, numpy arrays, and tensors on the host in a dtype that numpy has.
    """

    def __init__(self, kind: Any) -> None:
        self._encoder = msgspec.msgpack.Encoder(enc_hook=_encode_other)
        self._decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(kind, dec_hook=_decode_other)

    def encode(self, message: Message) -> bytes:
        return self._encoder.encode(message)

    def decode(self, data: bytes) -> Message:
        return self._decoder.decode(data)


def _encode_other(value: Any) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, range):
        return value.start, value.stop, value.step
    if not hasattr(value, "__array__") or (array := np.asarray(value)).dtype.hasobject:
        raise TypeError(f"A message cannot hold this {type(value).__name__}.")
    return array.dtype.str, array.shape, array.tobytes()


def _decode_other(kind: Any, encoded: Any) -> object:
    if kind is range:
        return range(*encoded)
    dtype, shape, data = encoded
    array = np.frombuffer(data, dtype).reshape(shape).copy()  # The copy is aligned and writable.
    # A process whose messages name tensors has imported torch; the others need not.
    torch = sys.modules.get("torch")
    return torch.from_numpy(array) if torch and kind is torch.Tensor else array
