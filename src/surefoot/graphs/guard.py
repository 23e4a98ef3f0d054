"""Refuses what a graph would get wrong: host reads and unrecorded ops at capture, rebound buffers at replay."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from operator import getitem, is_
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from surefoot.backends.request_table import RequestRows
from surefoot.errors import CaptureError
from surefoot.ops.needs import Scratch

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
        if name in _METADATA or (name == "__getitem__" and all(map(_is_plain_index, parts))):
            return func(*args, **(kwargs or {}))  # Nearly every call of a capture ends here.
        if name in _HOST_READS or any(map(_is_read_on_host, parts)):
            raise _refusal(name, "reads a tensor on the host, and a replay would keep the value of the capture")
        if self._records_torch_ops:
            return func(*args, **(kwargs or {}))
        if name in _MAYBE_VIEWS and (result := func(*args, **(kwargs or {}))).data_ptr() == args[0].data_ptr():
            return result
        raise _refusal(name, "is not an op that this backend records, and a replay would skip it")


def _name_of(func: Callable[..., Any]) -> str:
    name: str = getattr(func, "__name__", None) or repr(func)
    return func.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]


def _is_read_on_host(index: object) -> bool:
    if isinstance(index, slice):
        return isinstance(index.start, Tensor) or isinstance(index.stop, Tensor) or isinstance(index.step, Tensor)
    return isinstance(index, torch.Tensor) and (index.dim() == 0 or index.dtype == torch.bool)


def _is_plain_index(index: object) -> bool:
    if type(index) is slice:
        return not _is_read_on_host(index)
    return index is None or index is Ellipsis or type(index) is int


def _refusal(name: str, fault: str) -> CaptureError:
    caller = next(
        frame
        for frame in reversed(traceback.extract_stack())
        if frame.filename != __file__ and not Path(frame.filename).is_relative_to(_TORCH_FOLDER)
    )
    return CaptureError(
        f"`{name}` at {caller.filename}:{caller.lineno} {fault}. Use the backend's ops, or make the layer a break."
    )


class _Place(NamedTuple):
    name: str
    holder: Any  # A dict or a tuple.
    key: object
    value: object


class AddressWatch:
    """Knows where each tensor under `root` was when the graphs were captured."""

    def __init__(self, root: object) -> None:
        self._places = list(_places_in(root, ""))
        _, self._holders, self._keys, self._values = zip(*self._places, strict=True)
        self.tensors = [(place.name, place.value) for place in self._places if isinstance(place.value, Tensor)]
        self._watched = [tensor for _, tensor in self.tensors]
        self._addresses = list(map(Tensor.data_ptr, self._watched))

    def moved(self) -> str | None:
        """The name of a tensor, or of a group of them, that has been replaced or has other memory."""
        # This runs before every replay, so its loops are left to `map`.
        if not all(kept := list(map(is_, map(getitem, self._holders, self._keys), self._values))):
            return self._places[kept.index(False)].name
        addresses = list(map(Tensor.data_ptr, self._watched))
        if addresses == self._addresses:
            return None
        return next(
            name for (name, _), now, then in zip(self.tensors, addresses, self._addresses, strict=True) if now != then
        )


def _places_in(group: object, name: str) -> Iterator[_Place]:
    holder: Any = vars(group) if is_dataclass(group) or isinstance(group, RequestRows) else group
    for key, value in enumerate(holder) if isinstance(holder, tuple) else holder.items():
        own_name = key.name if isinstance(key, Scratch) else key if isinstance(key, str) else f"{name}[{key}]"
        if isinstance(value, Tensor):
            yield _Place(own_name, holder, key, value)
        elif (is_dataclass(value) or isinstance(value, RequestRows | tuple | dict)) and (
            inner := list(_places_in(value, own_name))
        ):
            yield from (_Place(own_name, holder, key, value), *inner)
