"""The routes."""

import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic_core import to_json
from starlette.requests import ClientDisconnect

from surefoot import __version__
from surefoot.audio.extra import require_extra
from surefoot.checkpoint.text.audio_parts import no_audio_encoder
from surefoot.engine.background import BackgroundEngine
from surefoot.server import reply_forms, tokenizing
from surefoot.server.adapters import Served, ServedModels, add_adapter_routes
from surefoot.server.auth import RequireKey
from surefoot.server.body import MAX_AUDIO_BODY_BYTES, MAX_BODY_BYTES, MAX_BYTES_OF_ALL_BODIES, read_body
from surefoot.server.chat import ChatAnswer
from surefoot.server.chat_plan import check_reasoning_parser
from surefoot.server.completions import CompletionAnswer
from surefoot.server.dispatch import Dispatcher
from surefoot.server.engine_metrics import EngineMetrics
from surefoot.server.errors import add_error_handlers, error_response
from surefoot.server.fields import ChatFields, CompletionFields
from surefoot.server.form import parse_form
from surefoot.server.openapi import describe, takes, takes_form
from surefoot.server.options import ServerOptions
from surefoot.server.page import add_page
from surefoot.server.places import Places
from surefoot.server.preparing import Preparer
from surefoot.server.presence import watching
from surefoot.server.request_metrics import RequestMetrics
from surefoot.server.responding import AnswerResponse
from surefoot.server.transcriptions import TranscriptionAnswer, TranscriptionForm
from surefoot.server.wire import Json

MAX_BYTES_OF_ALL_AUDIO = 1 << 30  # The features of the requests that wait or run.

_Prepared = TypeVar("_Prepared")


def create_app(background: BackgroundEngine, options: ServerOptions) -> FastAPI:
    """Call it on the event loop."""
    check_reasoning_parser(background.engine.tokenizer, options)
    registry = CollectorRegistry()
    registry.register(EngineMetrics(background.engine, options.model_names[0]))
    app = FastAPI(openapi_url=None, redirect_slashes=False, generate_unique_id_function=lambda route: route.name)
    add_error_handlers(app)
    if options.api_keys:
        app.add_middleware(RequireKey, keys=options.api_keys)
    models = ServedModels(background.engine, options)
    if options.allow_adapter_updates:
        add_adapter_routes(app, models)
    _add_model_routes(app, background, options, models, RequestMetrics(registry, options.model_names[0]))
    _add_status_routes(app, background, models, registry)
    add_page(app)
    description = to_json(describe(app))

    @app.get("/openapi.json")
    async def openapi() -> Response:
        return _json(description)

    return app


def _add_model_routes(
    app: FastAPI, background: BackgroundEngine, options: ServerOptions, models: ServedModels, metrics: RequestMetrics
) -> None:
    engine = background.engine
    dispatcher = Dispatcher(background, metrics)
    places = Places(options.max_num_queued_reqs, "choices at once (see --max-num-queued-reqs)", metrics.count_refusal)
    body_bytes = Places(MAX_BYTES_OF_ALL_BODIES, "bytes of bodies at once", metrics.count_refusal)
    audio_bytes = Places(MAX_BYTES_OF_ALL_AUDIO, "bytes of audio features at once", metrics.count_refusal)
    chat_limit = MAX_AUDIO_BODY_BYTES if engine.intake.hearing else MAX_BODY_BYTES
    respond = partial(AnswerResponse, dispatcher, places, audio_bytes)
    preparer = Preparer()

    async def prepare(
        request: Request,
        make: Callable[[Served, Json], _Prepared],
        limit: int = MAX_BODY_BYTES,
        read_form: Callable[[bytearray], Json] | None = None,
    ) -> _Prepared:
        def in_its_turn(given: Json) -> _Prepared:
            if gone.done():  # Or clients that give up and retry would keep a lane busy for nobody.
                raise ClientDisconnect
            return make(models.find(given.get("model")), given)

        with places.holding(1), body_bytes.holding(0) as reserve:
            body = await read_body(request, reserve, limit)
            with watching(request.receive) as gone:
                if read_form:
                    return await preparer.prepare_audio(lambda: in_its_turn(read_form(body)))
                return await preparer.prepare(body, in_its_turn)

    @app.post("/v1/completions", response_model=reply_forms.Completion, **takes(CompletionFields))
    async def completions(request: Request) -> Response:
        """Continues one or more prompts."""
        return respond(await prepare(request, partial(CompletionAnswer, engine)))

    @app.post("/v1/chat/completions", response_model=reply_forms.ChatCompletion, **takes(ChatFields))
    async def chat_completions(request: Request) -> Response:
        """Replies to a conversation."""
        return respond(await prepare(request, partial(ChatAnswer, engine, options), chat_limit))

    @app.post("/v1/audio/transcriptions", response_model=reply_forms.Transcription, **takes_form(TranscriptionForm))
    async def transcriptions(request: Request) -> Response:
        """Writes down the speech in an audio file."""

        def read_form(body: bytearray) -> Json:
            if not engine.intake.hearing:
                raise no_audio_encoder("file")
            require_extra()
            return parse_form(request.headers.get("content-type", ""), body)

        return respond(await prepare(request, partial(TranscriptionAnswer, engine), MAX_AUDIO_BODY_BYTES, read_form))

    @app.post("/tokenize", response_model=reply_forms.Tokens, **takes(tokenizing.TokenizeText, tokenizing.TokenizeChat))
    async def tokenize(request: Request) -> Response:
        """The token ids of a prompt or a conversation."""
        return _json(await prepare(request, lambda _, given: to_json(tokenizing.tokenize(engine, given)), chat_limit))

    @app.post("/detokenize", response_model=reply_forms.Text, **takes(tokenizing.Detokenize))
    async def detokenize(request: Request) -> Response:
        """The text of token ids."""
        return _json(await prepare(request, lambda _, given: to_json(tokenizing.detokenize(engine, given))))


def _add_status_routes(
    app: FastAPI, background: BackgroundEngine, served: ServedModels, registry: CollectorRegistry
) -> None:
    engine, started_at = background.engine, int(time.time())

    @app.get("/v1/models", response_model=reply_forms.ModelList)
    async def models() -> Response:
        """The names that requests may use."""
        card = {"object": "model", "created": started_at, "owned_by": "surefoot", "max_model_len": engine.max_model_len}
        cards = [
            {"id": name, **card, "root": model.path, "parent": served.find(None).name if model.adapter else None}
            for name, model in served
        ]
        return JSONResponse({"object": "list", "data": cards})

    @app.get("/health", response_class=Response)
    async def health() -> Response:
        """503 once the engine has stopped."""
        return error_response(503, str(background.error)) if background.error else Response()

    @app.get("/version", response_model=reply_forms.Version)
    async def version() -> Response:
        return JSONResponse({"version": __version__})

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """In Prometheus's text format."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/graphs", response_model=reply_forms.GraphReport)
    async def graphs() -> Response:
        """What each runner captured and why, and by which path its steps ran."""
        return JSONResponse(engine.graph_report())


def _json(body: bytes) -> Response:
    return Response(body, media_type="application/json")
