"""Keeps a model's packed weights in the user's cache folder, under a hash of all that they were made from.

A file has the packed tensors end to end, an index in JSON, and the index's length and CRC. The index has the CRCs of
the rest. No other release reads a file, as the code is in the hash.
"""

import hashlib
import json
import logging
import os
import struct
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import torch
from zlib_ng.zlib_ng import crc32

from surefoot.backends.interface import WeightFiles
from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.checkpoint.packer import Packed, Packer, ReplayingPacker
from surefoot.checkpoint.reading import open_binary
from surefoot.checkpoint.weights import WeightsMapper
from surefoot.host.cache_folder import FOLDER_VARIABLE, LIMIT_VARIABLE, CacheFolder, limit_bytes
from surefoot.version import __version__

_log = logging.getLogger(__name__)

LEAST_BYTES = 64 << 20  # Less is packed in no time.
SETTLED_SECONDS = 2  # Two writes further apart than this give a file different times, on any file system.
_CHUNK_BYTES = 8 << 20  # Whole huge pages: written at once, they stay so in the page cache.
_ALIGNMENT = 64
_SAMPLES, _SAMPLE_BYTES = 64, 4096
_FOOTER = struct.Struct("<QI")


class WeightCache:
    """For one load of one checkpoint. No fault of the cache stops a start: it is logged, and the weights are packed."""

    def __init__(self, checkpoint: Checkpoint, files: WeightFiles | None, size: int, settings: Mapping[str, Any]):
        """`settings` are all that decides the packed bytes, besides the checkpoint's files and config and the code."""
        self._checkpoint, self._settings = checkpoint, settings
        self._name: str | None = None  # Of the file, if the cache is in use.
        self._digests: dict[str, str] = {}  # By stamp, in case the folder has no room for a note of them.
        if files is None or size < LEAST_BYTES or not (limit := limit_bytes()):
            return
        if size > limit:
            _log.info("weight cache: %s is not kept, as %s is over %s", checkpoint.name, _gib(size), LIMIT_VARIABLE)
            return
        self._files, self._paths = files, checkpoint.weight_paths()
        try:
            self._folder = CacheFolder("weights", limit)
            if os.access(self._folder.path, os.W_OK) or any(self._folder.path.glob("*.weights")):
                self._name = self._current_name()
            else:
                raise OSError(0, "It is read-only", str(self._folder.path))
        except OSError as error:
            self._go_without(error)

    def packer(self, mapper: WeightsMapper) -> Packer:
        """If the cache has the weights, the checkpoint's log gets the checksums of the tensors that they came from."""
        if self._name is None:
            return Packer()
        try:
            if (file := self._folder.open(self._name)) is None:
                return Packer()
            with file:
                index, packed = self._read(file)
        except (OSError, ValueError) as error:
            path = self._folder.path / self._name
            _log.warning("weight cache: %s is damaged (%s), so the weights are packed anew", path, error)
            with suppress(OSError):
                self._folder.remove(self._name)
            return Packer()
        self._checkpoint.read_log.pieces.update(map(tuple, index["pieces"]))
        _log.info("weight cache: took the packed weights of %s from %s", self._checkpoint.name, self._folder.path)
        return ReplayingPacker(self._checkpoint.shape_only_weights(mapper), packed, index["decisions"])

    def keep(self, packer: Packer) -> None:
        """Once the backend has finished packing."""
        if self._name is None or isinstance(packer, ReplayingPacker):
            return
        size = sum(_padded(each.data.nbytes) for each in packer.packed)
        try:
            if self._current_name() != self._name:
                _log.warning("weight cache: %s is not kept, as it changed while it loaded", self._checkpoint.name)
                return
            with self._folder.writing(self._name, size) as file:
                if file:
                    self._write(file, packer, size)
        except OSError as error:
            self._go_without(error)
        else:
            _log.info("weight cache: kept %s in %s for the next start", _gib(size), self._folder.path)

    def _go_without(self, error: OSError) -> None:
        _log.warning(
            "weight cache: %s is not kept, so each start packs it (%s: %s). Set %s to another folder, or %s to 0.",
            *(self._checkpoint.name, error.filename or self._folder.path, error.strerror),
            *(FOLDER_VARIABLE, LIMIT_VARIABLE),
        )

    def _current_name(self) -> str:
        facts = {
            "code": [__version__, str(torch.__version__), _code_checksums(self._files.library), self._files.layout],
            "files": list(map(self._content_digest, self._paths)),
            "config": self._checkpoint.config.fields,
            "quant_method": self._checkpoint.quant_method,
            "settings": self._settings,
        }
        return f"{_digest(facts)}.weights"

    def _content_digest(self, path: Path) -> str:
        """Of every byte. It is remembered for as long as the file is untouched, as reading it would take seconds."""
        with open_binary(path) as file:
            stamp, status = _stamp(file), os.fstat(file.fileno())
            if stamp in self._digests:
                return self._digests[stamp]
            if note := self._folder.open(f"{stamp}.digest"):
                with note:
                    if (known := note.read(1024).split()) and known[1:] == [_digest(known[0]).encode()]:
                        return known[0].decode()
                with suppress(OSError):
                    self._folder.remove(f"{stamp}.digest")
            has_settled = time.time() - status.st_ctime > SETTLED_SECONDS
            with ThreadPoolExecutor(self._files.threads) as pool:
                starts = range(0, status.st_size, _CHUNK_BYTES)
                digest = _digest([status.st_size, *pool.map(lambda start: _chunk_checksum(file, start), starts)])
            if has_settled and _stamp(file) == stamp:
                self._digests[stamp] = digest
                text = f"{digest} {_digest(digest.encode())}".encode()
                with suppress(OSError), self._folder.writing(f"{stamp}.digest", len(text), wait_seconds=1) as note:
                    if note:
                        note.write(text)
            return digest

    def _write(self, file: BinaryIO, packer: Packer, size: int) -> None:
        checksums = []
        for chunk in _in_chunks(each.data.view(-1).view(torch.uint8).numpy().data for each in packer.packed):
            checksums.append(crc32(chunk))
            file.write(chunk)
        index = {
            "name": self._name,
            "size": size,
            "checksums": checksums,
            "tensors": [(about, str(data.dtype).removeprefix("torch."), data.shape) for about, data in packer.packed],
            "decisions": packer.decisions,
            "pieces": sorted(self._checkpoint.read_log.pieces),
        }
        text = json.dumps(index).encode()
        file.write(text + _FOOTER.pack(len(text), crc32(text)))

    def _read(self, file: BinaryIO) -> tuple[dict[str, Any], list[Packed]]:
        end = os.fstat(file.fileno()).st_size - _FOOTER.size
        length, checksum = _FOOTER.unpack(os.pread(file.fileno(), _FOOTER.size, end)) if end > 0 else (0, 0)
        if not 0 < length < end or crc32(text := os.pread(file.fileno(), length, end - length)) != checksum:
            raise ValueError("its index is missing or has changed")
        index, size = json.loads(text), end - length
        if (index["name"], index["size"]) != (self._name, size):
            raise ValueError("its index is of other weights")
        data = self._files.load(file, size)
        with ThreadPoolExecutor(self._files.threads) as pool:
            chunks = (chunk.numpy().data for chunk in torch.split(data, _CHUNK_BYTES))
            if list(pool.map(crc32, chunks)) != index["checksums"]:
                raise ValueError("a checksum differs")
        packed, start = [], 0
        for description, dtype_name, shape in index["tensors"]:
            dtype = getattr(torch, dtype_name)
            count = torch.Size(shape).numel() * dtype.itemsize
            packed.append(Packed(description, data[start : start + count].view(dtype).view(shape)))
            start += _padded(count)
        return index, packed


def _digest(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, default=_plain).encode()).hexdigest()


def _plain(value: Any) -> object:
    """The same in every process, which the order of a set is not."""
    if is_dataclass(value):
        return vars(value)
    return sorted(value) if isinstance(value, Set) else repr(value)


@cache
def _code_checksums(library: Path) -> Sequence[int]:
    """In a checkout the code changes more often than the version."""
    return [crc32(path.read_bytes()) for path in (library, *sorted(Path(__file__).parents[1].rglob("*.py")))]


def _stamp(file: BinaryIO) -> str:
    """A write changes a file's ctime, which no program can set back. The samples are for images with fixed times."""
    status = os.fstat(file.fileno())
    samples = (os.pread(file.fileno(), _SAMPLE_BYTES, n * status.st_size // _SAMPLES) for n in range(_SAMPLES))
    place = status.st_dev, status.st_ino, status.st_size
    return _digest([*place, status.st_mtime_ns, status.st_ctime_ns, *map(crc32, samples)])


def _chunk_checksum(file: BinaryIO, start: int) -> int:
    """In parts that stay in the processor's cache."""
    checksum, part = 0, memoryview(bytearray(_CHUNK_BYTES // 16))
    for offset in range(start, start + _CHUNK_BYTES, len(part)):
        checksum = crc32(part[: os.preadv(file.fileno(), [part], offset)], checksum)
    return checksum


def _in_chunks(tensors: Iterable[memoryview]) -> Iterator[memoryview]:
    """The padded tensors, end to end. Each chunk is overwritten by the next."""
    chunk, filled = memoryview(bytearray(_CHUNK_BYTES)), 0
    for tensor in tensors:
        for rest in (tensor, memoryview(bytes(-len(tensor) % _ALIGNMENT))):
            while count := min(len(rest), _CHUNK_BYTES - filled):
                chunk[filled : filled + count], rest = rest[:count], rest[count:]
                if not (filled := (filled + count) % _CHUNK_BYTES):
                    yield chunk
    if filled:
        yield chunk[:filled]


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
