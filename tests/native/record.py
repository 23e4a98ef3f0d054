"""Records calls of every op, with what the installed extension makes of them, for kernel_check to replay.

tests/ops holds the extension to the reference ops. kernel_check then holds every other build to these bits.

usage: PYTHONPATH=tests python tests/native/record.py RECORDING

A recording is words between spaces. A list is its length and then its items, and blobs count from 0.

    blob SIZE, a newline, and the bytes
    call OP DESCRIPTION [the blob in each storage] [OPERAND] [the blob in each storage afterwards]
    end
    OPERAND: none | scalar TEXT | tensor DTYPE STORAGE OFFSET [shape] [strides] | object [NAME OPERAND]
"""

import hashlib
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import torch
from native.edge_cases import edge_cases

from support.operands import valid_operands
from surefoot.backends.cpu import _native
from surefoot.backends.cpu.backend import CpuBackend
from surefoot.ops import OP_NAMES


def listed(items):
    items = [str(item) for item in items]
    return " ".join([str(len(items)), *items])


def encode(operand, storages):
    """Adds the bytes under each tensor to `storages`, by address."""
    if operand is None:
        return "none"
    if isinstance(operand, torch.Tensor):
        storage = operand.untyped_storage()
        storages.setdefault(storage.data_ptr(), torch.empty(0, dtype=torch.uint8).set_(storage).numpy())
        place = f"{list(storages).index(storage.data_ptr())} {operand.storage_offset() * operand.itemsize}"
        return f"tensor {operand.dtype} {place} {listed(operand.shape)} {listed(operand.stride())}"
    if isinstance(operand, int | float | str | torch.dtype):
        return "scalar " + str(int(operand) if isinstance(operand, int) else operand).replace(" ", "_")
    fields = operand._asdict() if isinstance(operand, tuple) else vars(operand)
    return "object " + listed(f"{name} {encode(field, storages)}" for name, field in fields.items())


class Recorder:
    def __init__(self, file):
        self._file, self._blobs, self._stream = file, {}, _native.Stream(1)
        self._kernels = _native.supported_kernel_sets()[0]

    def record(self, op, operands):
        """The operands are left as they were."""
        storages = {}
        encoded = listed(encode(operand, storages) for operand in operands)
        originals = [storage.copy() for storage in storages.values()]
        assert self._stream.wait(self._stream.submit(getattr(self._kernels, op)(*operands)), 600_000)
        after = listed(map(self._blob, storages.values()))
        for storage, original in zip(storages.values(), originals, strict=True):
            storage[:] = original
        shapes = ",".join("x".join(map(str, each.shape)) for each in operands if isinstance(each, torch.Tensor))
        before = listed(map(self._blob, originals))
        self._file.write(f"call {op} {shapes or '-'} {before} {encoded} {after}\n".encode())

    def close(self):
        self._file.write(b"end\n")
        self._stream.close()

    def _blob(self, data):
        digest = hashlib.sha256(data).digest()
        if digest not in self._blobs:
            self._blobs[digest] = len(self._blobs)
            self._file.write(b"blob %d\n%b" % (len(data), data.tobytes()))
        return self._blobs[digest]


def main(path):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with Path(path).open("wb") as file, closing(CpuBackend(threads=1)) as backend:
        # Each weight gets a storage of just its own size.
        backend._arena = SimpleNamespace(zeros=lambda shape, dtype: torch.zeros(shape, dtype=dtype))
        recorder = Recorder(file)
        for op in OP_NAMES:
            recorder.record(op, list(valid_operands(backend, op).values()))
        for op, *operands in edge_cases(backend):
            recorder.record(op, operands)
        recorder.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
