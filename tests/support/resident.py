"""How much of a lazily committed tensor is in memory."""

import ctypes
import mmap


def resident_bytes(tensor):
    storage = tensor.untyped_storage()
    pages = (ctypes.c_ubyte * -(-storage.nbytes() // mmap.PAGESIZE))()
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes()), pages) == 0
    return sum(page & 1 for page in pages) * mmap.PAGESIZE
