"""The adapters that requests may name as their `model`, and the routes that change them."""

import asyncio
import logging
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, NamedTuple

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from surefoot.checkpoint.adapter import Adapter
from surefoot.engine.core import Engine
from surefoot.errors import RequestError
from surefoot.server.body import parse_object, read_body
from surefoot.server.errors import UnknownModelError
from surefoot.server.openapi import takes
from surefoot.server.options import ServerOptions
from surefoot.server.wire import WireObject

_log = logging.getLogger(__name__)

MOST_ADAPTERS = 1024  # Each is held in the host's memory.


class Served(NamedTuple):
    """What a request's `model` means."""

    name: str
    path: str
    adapter: Adapter | None


class UnloadAdapter(WireObject):
    lora_name: Annotated[str, Field(min_length=1, max_length=256)]
    lora_int_id: int | None = None


class LoadAdapter(WireObject):
    lora_name: Annotated[str, Field(min_length=1, max_length=256)]
    lora_path: Annotated[str, Field(min_length=1, max_length=4096)]
    load_inplace: bool = False


class ServedModels:
    """Any thread may look a name up. A request keeps its adapter, so unloading one ends no request."""

    def __init__(self, engine: Engine, options: ServerOptions) -> None:
        self._engine = engine
        self._base = {name: Served(options.model_names[0], engine.options.model, None) for name in options.model_names}
        self._models: Mapping[str, Served] = self._base  # Replaced whole, never changed.
        for name, path in options.lora_modules:
            self.load(name, path, replace=False)

    def __iter__(self) -> Iterator[tuple[str, Served]]:
        return iter(self._models.items())

    def find(self, name: object) -> Served:
        """Without a name it is the base. A name of another type is refused when the fields are checked."""
        models = self._models
        if not isinstance(name, str):
            return next(iter(self._base.values()))
        if name not in models:
            raise UnknownModelError(
                f"The model {reprlib.repr(name)} does not exist. Served: {', '.join(models)}.", "model"
            )
        return models[name]

    def load(self, name: str, path: str, replace: bool) -> None:
        if name in self._base or (name in self._models and not replace):
            raise RequestError(
                f"The name {name!r} is taken. Choose another, or set load_inplace for an adapter.", "lora_name"
            )
        if name not in self._models and len(self._models) - len(self._base) >= MOST_ADAPTERS:
            raise RequestError(f"{MOST_ADAPTERS:,} adapters are loaded, which is the limit. Unload one.", "lora_name")
        self._models = {**self._models, name: Served(name, path, self._engine.adapters.read(path, "lora_path"))}
        _log.info("Loaded the adapter %r from %r.", name, path)

    def unload(self, name: str) -> None:
        if name in self._base or name not in self._models:
            raise UnknownModelError(f"No adapter is called {name!r}. See /v1/models.", "lora_name")
        self._models = {other: served for other, served in self._models.items() if other != name}
        _log.info("Unloaded the adapter %r.", name)


def add_adapter_routes(app: FastAPI, models: ServedModels) -> None:
    one_at_a_time = asyncio.Lock()

    async def change(request: Request, act: Callable[[dict[str, object]], str]) -> Response:
        async with one_at_a_time:
            body = await read_body(request, lambda _: None)
            return PlainTextResponse(await asyncio.to_thread(lambda: act(parse_object(body))))

    def load(given: dict[str, object]) -> str:
        fields = LoadAdapter.parse(given)
        models.load(fields.lora_name, fields.lora_path, fields.load_inplace)
        return f"Loaded the adapter {fields.lora_name!r}."

    def unload(given: dict[str, object]) -> str:
        models.unload(name := UnloadAdapter.parse(given).lora_name)
        return f"Unloaded the adapter {name!r}."

    @app.post("/v1/load_lora_adapter", response_class=PlainTextResponse, **takes(LoadAdapter))
    async def load_lora_adapter(request: Request) -> Response:
        """Reads an adapter from a folder of the server's, or from the hub."""
        return await change(request, load)

    @app.post("/v1/unload_lora_adapter", response_class=PlainTextResponse, **takes(UnloadAdapter))
    async def unload_lora_adapter(request: Request) -> Response:
        """Its requests run to their ends."""
        return await change(request, unload)
