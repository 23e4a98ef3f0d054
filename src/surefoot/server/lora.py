"""The adapters that requests may name as their `model`, and the routes that change them."""

import logging
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from surefoot.errors import RequestError
from surefoot.frontend.client import EngineClient
from surefoot.frontend.lora import LoadedLoRA
from surefoot.host.threads import off_the_loop
from surefoot.server.http import NotFoundError
from surefoot.server.limits import ConcurrencyLimit, read_fields, server_full
from surefoot.server.openapi import takes
from surefoot.server.options import ServerOptions
from surefoot.server.wire import WireObject

_log = logging.getLogger(__name__)

MOST_LORAS = 1024  # Each is held in the host's memory.
MOST_LOADS = 16  # At once.

_MAX_BODY_BYTES = 1 << 20


class Served(NamedTuple):
    """What a request's `model` means."""

    name: str
    path: str
    lora: LoadedLoRA | None


class UnloadLoRA(WireObject):
    lora_name: Annotated[str, Field(min_length=1, max_length=256)]
    lora_int_id: int | None = None


class LoadLoRA(WireObject):
    lora_name: Annotated[str, Field(min_length=1, max_length=256)]
    lora_path: Annotated[str, Field(min_length=1, max_length=4096)]
    load_inplace: bool = False


class ServedModels:
    """Any thread may look a name up. A request keeps its adapter, so unloading one ends no request."""

    def __init__(self, engine: EngineClient, options: ServerOptions) -> None:
        self._engine = engine
        self._base = {name: Served(options.model_names[0], engine.options.model, None) for name in options.model_names}
        self._models: Mapping[str, Served] = self._base  # Replaced whole, never changed.
        for name, path in options.lora_modules:
            self.add(self.read(name, path), replace=False)

    def __iter__(self) -> Iterator[tuple[str, Served]]:
        return iter(self._models.items())

    def find(self, name: object) -> Served:
        """Without a name it is the base. A name of another type is refused when the fields are checked."""
        models = self._models
        if not name or not isinstance(name, str):
            return next(iter(self._base.values()))
        if name not in models:
            raise NotFoundError(f"The model {reprlib.repr(name)} does not exist. Served: {', '.join(models)}.", "model")
        return models[name]

    def check_name(self, name: str, replace: bool) -> None:
        if name in self._base or (name in self._models and not replace):
            raise RequestError(
                f"The name {name!r} is taken. Choose another, or set load_inplace for an adapter.", "lora_name"
            )
        if name not in self._models and len(self._models) - len(self._base) >= MOST_LORAS:
            raise RequestError(f"{MOST_LORAS:,} adapters are loaded, which is the limit. Unload one.", "lora_name")

    def read(self, name: str, path: str) -> Served:
        return Served(name, path, self._engine.load_lora(path, "lora_path"))

    def add(self, served: Served, replace: bool) -> None:
        self.check_name(served.name, replace)
        self._models = {**self._models, served.name: served}
        _log.info("Loaded the adapter %r from %r.", served.name, served.path)

    def unload(self, name: str) -> None:
        if name in self._base or name not in self._models:
            raise NotFoundError(f"No adapter is called {name!r}. See /v1/models.", "lora_name")
        self._models = {other: served for other, served in self._models.items() if other != name}
        _log.info("Unloaded the adapter %r.", name)


@dataclass(eq=False)
class _Load:
    name: str
    is_overtaken: bool = False  # By a later change of the same name, which it must not undo.


def add_lora_routes(app: FastAPI, models: ServedModels, body_bytes: ConcurrencyLimit) -> None:
    """Only the event loop changes `models`. No request waits for another."""
    loads: list[_Load] = []  # Under way, the oldest first.

    def overtake(earlier: list[_Load], name: str) -> None:
        for load in earlier:
            load.is_overtaken |= load.name == name

    @app.post("/v1/load_lora_adapter", response_class=PlainTextResponse, **takes(LoadLoRA))
    async def load_lora_adapter(request: Request) -> Response:
        """Reads an adapter from a folder of the server's, or from the hub."""
        fields = await read_fields(request, LoadLoRA, body_bytes, _MAX_BODY_BYTES)
        models.check_name(name := fields.lora_name, fields.load_inplace)
        if len(loads) >= MOST_LOADS:
            raise server_full(f"{MOST_LOADS} loads of adapters at once")
        loads.append(load := _Load(name))
        try:
            served = await off_the_loop(models.read, name, fields.lora_path)
            if load.is_overtaken:
                raise HTTPException(409, f"A later request changed {name!r} while this one read its files.")
            models.add(served, fields.load_inplace)
            overtake(loads[: loads.index(load)], name)
        finally:
            loads.remove(load)
        return PlainTextResponse(f"Loaded the adapter {name!r}.")

    @app.post("/v1/unload_lora_adapter", response_class=PlainTextResponse, **takes(UnloadLoRA))
    async def unload_lora_adapter(request: Request) -> Response:
        """Its requests run to their ends."""
        fields = await read_fields(request, UnloadLoRA, body_bytes, _MAX_BODY_BYTES)
        models.unload(name := fields.lora_name)
        overtake(loads, name)
        return PlainTextResponse(f"Unloaded the adapter {name!r}.")
