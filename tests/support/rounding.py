"""Makes a thread round towards zero, so that it computes as a faulty processor would."""

import contextlib
import ctypes
import platform

from surefoot.engine import known_answer

_LIBM = ctypes.CDLL("libm.so.6")
_TO_NEAREST, _TOWARD_ZERO = 0, 0xC00000 if platform.machine() == "aarch64" else 0xC00


@contextlib.contextmanager
def rounding_wrongly():
    assert _LIBM.fesetround(_TOWARD_ZERO) == 0
    try:
        yield
    finally:
        _LIBM.fesetround(_TO_NEAREST)


def spoil_kernels(monkeypatch, isa):
    """In every backend that is opened for `isa` from now on."""
    from surefoot.backends.cpu.backend import CpuBackend

    def spoilt(backend, *args, **keywords):
        sound(backend, *args, **keywords)
        if backend.description.startswith(f"{isa},"):
            backend.run_eagerly(lambda: _LIBM.fesetround(_TOWARD_ZERO))

    sound = CpuBackend.__init__
    monkeypatch.setattr(CpuBackend, "__init__", spoilt)
    monkeypatch.setattr(known_answer, "_checked", {})
