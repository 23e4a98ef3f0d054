"""Notices a step buffer that has been rebound. It is asked before every replay, so it keeps the places to look at."""

from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any, NamedTuple

from torch import Tensor

from surefoot.backends.request_table import RequestRows
from surefoot.ops.needs import Scratch


class _Place(NamedTuple):
    name: str
    holder: Any  # A dict or a tuple.
    key: object
    value: object


class AddressWatch:
    def __init__(self, root: object) -> None:
        self._places = list(_places_in(root, ""))
        self._holders = [(place.holder, place.key, place.value) for place in self._places]
        self.tensors = [(place.name, place.value) for place in self._places if isinstance(place.value, Tensor)]
        self._watched = [tensor for _, tensor in self.tensors]
        self._addresses = list(map(Tensor.data_ptr, self._watched))

    def moved(self) -> str | None:
        """The name of a tensor, or of a group of them, that has been replaced or has other memory."""
        for index, (holder, key, value) in enumerate(self._holders):
            if holder[key] is not value:
                return self._places[index].name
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
