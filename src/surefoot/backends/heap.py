"""How glibc's allocator treats the large, short-lived tensors of loading."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # The parameters of mallopt.
_LOADING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: 1 << 30}
# The default, and the thresholds to which glibc moves by itself once large blocks have been freed.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Each tensor would get fresh pages, whose faults cost more than reading it. At the end all is given back."""
    if platform.system() != "Linux" or not hasattr(library := ctypes.CDLL(None), "gnu_get_libc_version"):
        yield
        return
    for setting in _LOADING.items():
        library.mallopt(*setting)
    try:
        yield
    finally:
        for setting in _USUAL.items():
            library.mallopt(*setting)
        library.malloc_trim(0)
