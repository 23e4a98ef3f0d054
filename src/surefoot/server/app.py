"""The routes."""

import asyncio
import reprlib
import time
from collections.abc import Sequence

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from surefoot import __version__
from surefoot.engine.background import BackgroundEngine
from surefoot.server.answer import Answer
from surefoot.server.body import parse_object, read_body
from surefoot.server.chat import ChatAnswer
from surefoot.server.completions import CompletionAnswer
from surefoot.server.dispatch import Dispatcher
from surefoot.server.engine_metrics import EngineMetrics
from surefoot.server.errors import UnknownModelError, add_error_handlers, error_response
from surefoot.server.request_metrics import RequestMetrics
from surefoot.server.responding import AnswerResponse


def create_app(background: BackgroundEngine, model_names: Sequence[str]) -> FastAPI:
    """Call it on the event loop. A request may use any of the names; replies and metrics give the first."""
    engine, started_at = background.engine, int(time.time())
    registry = CollectorRegistry()
    registry.register(EngineMetrics(engine, model_names[0]))
    dispatcher = Dispatcher(background, RequestMetrics(registry, model_names[0]))
    app = FastAPI(openapi_url=None)
    add_error_handlers(app)

    def prepare(kind: type[ChatAnswer | CompletionAnswer], body: bytearray) -> Answer:
        given = parse_object(body)
        if isinstance(model := given.get("model"), str) and model not in model_names:
            served = ", ".join(model_names)
            raise UnknownModelError(f"The model {reprlib.repr(model)} does not exist. Served: {served}.", "model")
        return kind(engine, model_names[0], given)

    async def answer(kind: type[ChatAnswer | CompletionAnswer], request: Request) -> Response:
        # Off the loop, or a long prompt would hold up every stream.
        return AnswerResponse(dispatcher, await asyncio.to_thread(prepare, kind, await read_body(request)))

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await answer(CompletionAnswer, request)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await answer(ChatAnswer, request)

    @app.get("/v1/models")
    async def models() -> Response:
        card = {"object": "model", "created": started_at, "owned_by": "surefoot", "root": engine.options.model}
        cards = [{"id": name, **card, "max_model_len": engine.max_model_len} for name in model_names]
        return JSONResponse({"object": "list", "data": cards})

    @app.get("/health")
    async def health() -> Response:
        return error_response(503, str(background.error)) if background.error else Response()

    @app.get("/version")
    async def version() -> Response:
        return JSONResponse({"version": __version__})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/graphs")
    async def graphs() -> Response:
        return JSONResponse(engine.graph_report())

    return app
