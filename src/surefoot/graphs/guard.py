"""Stops a capture at the first thing that a replay would not repeat."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from surefoot.errors import CaptureError

_HOST_READS = {
    *("item", "tolist", "numpy", "cpu", "nonzero", "equal", "allclose", "is_nonzero", "data_ptr", "untyped_storage"),
    *("__bool__", "__int__", "__float__", "__complex__", "__index__", "__contains__"),
    *("__array__", "__dlpack__", "__repr__", "__format__"),
}
# These compute nothing, so there is nothing to record.
_METADATA = {
    *("shape", "dtype", "device", "ndim", "size", "dim", "numel", "stride", "element_size", "__len__", "__hash__"),
    *("is_contiguous", "is_floating_point", "view", "unflatten", "narrow", "select", "split", "chunk", "unbind"),
    *("squeeze", "unsqueeze", "transpose", "permute", "expand", "T", "split_with_sizes"),
}
# These are views if the strides allow, and copies otherwise.
_MAYBE_VIEWS = {"reshape", "flatten", "contiguous"}
_TORCH_FOLDER = Path(torch.__file__).parent


class CaptureGuard(TorchFunctionMode):
    """A function mode, as a dispatch mode does not see `tolist` or `numpy`."""

    def __init__(self, records_torch_ops: bool) -> None:
        super().__init__()
        self._records_torch_ops = records_torch_ops

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name = _name_of(func)
        indexes = args[1] if name == "__getitem__" else ()
        parts = indexes if isinstance(indexes, tuple) else (indexes,)
        if name in _HOST_READS or any(map(_is_read_on_host, parts)):
            raise _refusal(name, "reads a tensor on the host, and a replay would keep the value of the capture")
        is_view = name in _METADATA or (name == "__getitem__" and all(map(_is_plain_index, parts)))
        if is_view or self._records_torch_ops:
            return func(*args, **(kwargs or {}))
        if name in _MAYBE_VIEWS and (result := func(*args, **(kwargs or {}))).data_ptr() == args[0].data_ptr():
            return result
        raise _refusal(name, "is not an op that this backend records, and a replay would skip it")


def _name_of(func: Callable[..., Any]) -> str:
    name: str = getattr(func, "__name__", repr(func))
    return func.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]


def _is_read_on_host(index: object) -> bool:
    if isinstance(index, slice):
        return any(isinstance(bound, torch.Tensor) for bound in (index.start, index.stop, index.step))
    return isinstance(index, torch.Tensor) and (index.dim() == 0 or index.dtype == torch.bool)


def _is_plain_index(index: object) -> bool:
    return index is None or index is Ellipsis or type(index) in (int, slice)


def _refusal(name: str, fault: str) -> CaptureError:
    caller = next(
        frame
        for frame in reversed(traceback.extract_stack())
        if frame.filename != __file__ and not Path(frame.filename).is_relative_to(_TORCH_FOLDER)
    )
    return CaptureError(
        f"`{name}` at {caller.filename}:{caller.lineno} {fault}. Use the backend's ops, or make the layer a break."
    )
