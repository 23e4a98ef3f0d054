"""The routes with which a trainer pauses the server and updates its weights. They need VLLM_SERVER_DEV_MODE=1."""

import asyncio
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from surefoot.frontend.async_client import AsyncEngineClient
from surefoot.frontend.weights.updates import WeightUpdates
from surefoot.host.threads import off_the_loop
from surefoot.server.auth import RL_PATHS
from surefoot.server.http import error_response
from surefoot.server.limits import ConcurrencyLimit, read_fields
from surefoot.server.openapi import takes
from surefoot.server.options import ServerOptions
from surefoot.server.wire import Json, WireObject

MOST_WAITING = 64  # Calls at once. Each has a thread.

_Result = TypeVar("_Result")


class _PauseQuery(WireObject):
    mode: Literal["abort", "wait", "keep"] = "abort"
    clear_cache: bool = True


class _ResetQuery(WireObject):
    reset_running_requests: bool = False
    reset_external: bool = False  # There is no other cache.


class AbortRequests(WireObject):
    request_ids: list[str] = Field(default=[], fail_fast=True, description="None means all.")


class InitTransfer(WireObject):
    init_info: Json


class UpdateWeights(WireObject):
    update_info: Json


class FinishUpdate(WireObject):
    weight_version: str | None = None


class NewVersion(WireObject):
    new_version: str


class CollectiveRpc(WireObject):
    method: str
    args: list[Any] = Field(default=[])
    kwargs: Json = Field(default={})
    timeout: float | None = None  # An update is not broken off.


def add_disabled_routes(app: FastAPI) -> None:
    async def disabled(request: Request) -> Response:
        return error_response(404, f"{request.scope['path']} needs a server started with VLLM_SERVER_DEV_MODE=1.")

    for path in RL_PATHS:
        app.add_api_route(path, disabled, methods=["GET", "POST"], include_in_schema=False)


def add_rl_routes(
    app: FastAPI, engine: AsyncEngineClient, options: ServerOptions, body_bytes: ConcurrencyLimit
) -> None:
    """A call goes on to its end if its client leaves."""
    updates = WeightUpdates(engine, options.allowed_weights_path)
    engine.pool.on_close = updates.close
    waiting = ConcurrencyLimit(MOST_WAITING, "calls that control it at once", 1, lambda: None)

    async def run(work: Callable[..., _Result], *arguments: object) -> _Result:
        with waiting.holding(None, 1):
            return await off_the_loop(work, *arguments)

    @app.post("/pause")
    async def pause(request: Request) -> Response:
        """New requests wait. By `?mode=`, open ones end now (abort), run to their ends (wait), or wait too (keep)."""
        query = _PauseQuery.parse(dict(request.query_params))
        await run(engine.pause, query.mode, query.clear_cache)
        return JSONResponse({"status": "paused"})

    @app.post("/resume")
    async def resume() -> Response:
        engine.resume()
        return JSONResponse({"status": "resumed"})

    @app.get("/is_paused")
    async def is_paused() -> Response:
        return JSONResponse({"is_paused": engine.is_paused})

    @app.post("/abort_requests", **takes(AbortRequests))
    async def abort_requests(request: Request) -> Response:
        """Their replies end with the finish_reason abort."""
        ids = set((await read_fields(request, AbortRequests, body_bytes)).request_ids)
        return JSONResponse({"status": "aborted", "aborted": engine.abort(ids or None)})

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache(request: Request) -> Response:
        """It fails while requests run, unless `?reset_running_requests=true`."""
        query = _ResetQuery.parse(dict(request.query_params))
        return JSONResponse({"success": await run(engine.reset_prefix_cache, query.reset_running_requests)})

    @app.post("/init_weight_transfer_engine", **takes(InitTransfer))
    async def init_weight_transfer_engine(request: Request) -> Response:
        """Joins the trainer's group of torch.distributed, and answers once that is whole."""
        await run(updates.init_transfer, (await read_fields(request, InitTransfer, body_bytes)).init_info)
        return JSONResponse({"message": "Weight transfer initialized"})

    @app.post("/shutdown_weight_transfer_engine")
    async def shutdown_weight_transfer_engine() -> Response:
        await asyncio.to_thread(updates.shutdown_transfer)
        return JSONResponse({"message": "Weight transfer shut down"})

    @app.post("/start_weight_update")
    async def start_weight_update() -> Response:
        await run(updates.start)
        return JSONResponse({"message": "Weight update started"})

    @app.post("/update_weights", **takes(UpdateWeights))
    async def update_weights(request: Request) -> Response:
        """Receives the tensors that the trainer broadcasts. Without /start_weight_update they are a whole update."""
        await run(updates.update, {"update_info": (await read_fields(request, UpdateWeights, body_bytes)).update_info})
        return JSONResponse({"message": "Weights updated"})

    @app.post("/finish_weight_update", **takes(FinishUpdate))
    async def finish_weight_update(request: Request) -> Response:
        """Checks what was sent, and puts it in the place of the model's weights."""
        await run(updates.finish, (await read_fields(request, FinishUpdate, body_bytes)).weight_version)
        return JSONResponse({"message": "Weight update finished"})

    @app.post("/collective_rpc", **takes(CollectiveRpc))
    async def collective_rpc(request: Request) -> Response:
        """The only method is reload_weights."""
        call = await read_fields(request, CollectiveRpc, body_bytes)
        return JSONResponse({"results": await run(updates.collective_rpc, call.method, call.args, call.kwargs)})

    @app.post("/update_weight_version", **takes(NewVersion))
    async def update_weight_version(request: Request) -> Response:
        await run(updates.set_version, version := (await read_fields(request, NewVersion, body_bytes)).new_version)
        return JSONResponse({"success": True, "new_version": version})

    @app.get("/weight_info")
    async def weight_info() -> Response:
        label, fingerprint = engine.weights
        return JSONResponse({"weight_version": label, "fingerprint": fingerprint})

    @app.get("/get_world_size")
    async def get_world_size() -> Response:
        """The ranks that the server adds to the trainer's group. One receives for all its cores."""
        return JSONResponse({"world_size": 1})

    @app.get("/server_info")
    async def server_info() -> Response:
        """The settings that trainers look for."""
        own = engine.options
        model = {"model": own.model, "max_model_len": engine.info.max_model_len, "dtype": engine.info.dtype}
        config = {
            "model_config": model | {"logprobs_mode": own.logprobs_mode, "max_logprobs": own.max_logprobs},
            "parallel_config": {name: getattr(own, name) for name in ("tensor_parallel_size", "data_parallel_size")},
            "weight_transfer_config": {"backend": updates.backend},
        }
        return JSONResponse({"vllm_config": config})
