"""The routes."""

import asyncio
import threading
import time
import uuid
from collections.abc import Callable, Coroutine
from functools import cache, partial
from http import HTTPMethod
from inspect import signature
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.routing import APIRoute
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from pydantic_core import to_json
from starlette.requests import ClientDisconnect

from surefoot import __version__
from surefoot.frontend.async_client import AsyncEngineClient
from surefoot.frontend.parsers import announce_parsers
from surefoot.frontend.replicas.replica import ReplicaStatus
from surefoot.multimodal.audio.decoding import require_extra
from surefoot.multimodal.parts import no_audio_encoder
from surefoot.server import schemas
from surefoot.server.answer import MAX_PROMPT_TOKENS, Answer, Caller, request_id_of
from surefoot.server.anthropic.answer import MessagesAnswer, count_tokens
from surefoot.server.anthropic.request import MessagesFields
from surefoot.server.anthropic.schemas import Message, TokenCount
from surefoot.server.auth import RefuseWebPages, RequireKey, key_of
from surefoot.server.fingerprint import SystemFingerprint
from surefoot.server.http import (
    MAX_BODY_BYTES,
    MAX_BYTES_OF_ALL_BODIES,
    MAX_MEDIA_BODY_BYTES,
    NotFoundError,
    add_error_handlers,
    error_response,
    parse_form,
    read_body,
)
from surefoot.server.limits import ConcurrencyLimit, Limits, Preparer
from surefoot.server.logs import RequestLog
from surefoot.server.lora import Served, ServedModels, add_lora_routes
from surefoot.server.metrics import CountRequests, Metrics, RequestMetrics
from surefoot.server.openai.chat import ChatAnswer
from surefoot.server.openai.completions import CompletionAnswer
from surefoot.server.openai.generate import GenerateAnswer, GenerateFields
from surefoot.server.openai.requests import ChatFields, CompletionFields
from surefoot.server.openai.transcriptions import TranscriptionAnswer, TranscriptionForm
from surefoot.server.openapi import describe, takes, takes_form
from surefoot.server.options import ServerOptions
from surefoot.server.page import add_page
from surefoot.server.responses.answer import ResponsesAnswer
from surefoot.server.responses.request import ResponsesFields
from surefoot.server.responses.schemas import ResponseObject
from surefoot.server.rl import add_disabled_routes, add_rl_routes
from surefoot.server.streaming import AnswerResponse, HeldResponse, watching
from surefoot.server.tokenize import Detokenize, TokenizeChat, TokenizeText, detokenize, tokenize, tokenizer_info
from surefoot.server.wire import Json

MAX_BYTES_OF_ALL_FEATURES = 1 << 30  # The features of the requests that wait or run.
MAX_BYTES_OF_ALL_GRAMMARS = 1 << 30


class _Route(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        """An endpoint that takes the request and returns a response need not wait for FastAPI to find its arguments."""
        return (
            self.endpoint if list(signature(self.endpoint).parameters) == ["request"] else super().get_route_handler()
        )


def _guarded_app(options: ServerOptions, on_loopback: bool) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False, generate_unique_id_function=lambda route: route.name)
    app.router.route_class = _Route
    add_error_handlers(app)
    if options.api_keys:
        app.add_middleware(RequireKey, options=options)
    else:
        app.add_middleware(RefuseWebPages, options=options, on_loopback=on_loopback)
    return app


def create_starting_app(options: ServerOptions, on_loopback: bool, failure: Callable[[], str | None]) -> FastAPI:
    """For as long as there is no engine. `failure` gives the reason if there never will be."""
    app = _guarded_app(options, on_loopback)
    add_page(app)

    async def unavailable(request: Request) -> Response:
        return _unavailable(request, failure(), "The model is loading.")

    app.add_api_route("/{path:path}", unavailable, methods=list(HTTPMethod))
    return app


def _unavailable(request: Request, failure: str | None, delay: str) -> Response:
    if failure is None:
        return error_response(503, delay, headers={"Retry-After": "1"})
    return error_response(503, "The engine has stopped." if key_of(request.scope) is None else failure)


def create_app(engine: AsyncEngineClient, models: ServedModels, options: ServerOptions, on_loopback: bool) -> FastAPI:
    """Call it on the event loop."""
    announce_parsers(engine.tokenizer, options.tool_call_parser, options.reasoning_parser)
    metrics = Metrics(engine, models)
    app = _guarded_app(options, on_loopback)
    app.add_middleware(CountRequests, metrics=metrics.http, routes=app.routes)
    engine.start(metrics.requests)
    limits = _limits(options, metrics.requests)
    if options.allow_lora_updates:
        add_lora_routes(app, models, limits.body_bytes)
    if options.dev_mode:
        add_rl_routes(app, engine, options, limits.body_bytes)
    _add_model_routes(app, engine, options, models, limits)
    _add_status_routes(app, engine, models, metrics)
    _add_tokenizer_info(app, engine, options)
    add_page(app)
    if not options.dev_mode:
        add_disabled_routes(app)
    if not options.disable_fastapi_docs:
        _add_description(app, options)
    return app


def _add_description(app: FastAPI, options: ServerOptions) -> None:
    servers = {"servers": [{"url": options.root_path}]} if options.root_path else {}

    @cache
    def content() -> asyncio.Task[bytes]:
        return asyncio.create_task(asyncio.to_thread(lambda: to_json(describe(app) | servers, inf_nan_mode="null")))

    @app.get("/openapi.json", include_in_schema=False)
    async def description() -> Response:
        return Response(await asyncio.shield(content()), media_type="application/json")


def _add_tokenizer_info(app: FastAPI, engine: AsyncEngineClient, options: ServerOptions) -> None:
    async def disabled() -> Response:
        flags = "with --enable-tokenizer-info-endpoint, and without --skip-tokenizer-init"
        return error_response(404, f"/tokenizer_info needs a server started {flags}.")

    if options.enable_tokenizer_info_endpoint and not engine.options.skip_tokenizer_init:
        about = "The tokenizer's config, with the named tokens and the chat template that are in use."
        content = to_json(tokenizer_info(engine.tokenizer), inf_nan_mode="null")

        async def info() -> Response:
            return Response(content, media_type="application/json")

        app.add_api_route("/tokenizer_info", info, name="tokenizer_info", description=about)
    else:
        app.add_api_route("/tokenizer_info", disabled, include_in_schema=False)


def _limits(options: ServerOptions, metrics: RequestMetrics) -> Limits:
    def limit(most: int, what: str, reason: str | None = None) -> ConcurrencyLimit:
        return ConcurrencyLimit(most, what, len(options.api_keys), partial(metrics.count_refusal, reason))

    return Limits(
        choices=limit(
            options.max_num_queued_reqs, "choices at once (see --max-num-queued-reqs)", "max_num_queued_reqs"
        ),
        body_bytes=limit(MAX_BYTES_OF_ALL_BODIES, "bytes of bodies at once"),
        prompt_tokens=limit(MAX_PROMPT_TOKENS, "prompt tokens at once", "max_num_queued_tokens"),
        feature_bytes=limit(MAX_BYTES_OF_ALL_FEATURES, "bytes of decoded images and audio at once"),
        grammar_bytes=limit(MAX_BYTES_OF_ALL_GRAMMARS, "bytes of compiled grammars at once"),
    )


def _add_model_routes(
    app: FastAPI, engine: AsyncEngineClient, options: ServerOptions, models: ServedModels, limits: Limits
) -> None:
    chat_limit = MAX_MEDIA_BODY_BYTES if engine.info.audio or engine.info.images else MAX_BODY_BYTES
    preparer, log = Preparer(), RequestLog(options, engine.tokenizer)
    fingerprint = SystemFingerprint(engine, options)

    async def prepare(
        request: Request,
        make: Callable[[Caller, Json], Answer | Json],
        limit: int = MAX_BODY_BYTES,
        read_form: Callable[[bytearray], Json] | None = None,
    ) -> Response:
        key, left = key_of(request.scope) if len(options.api_keys) > 1 else None, threading.Event()

        def in_its_turn(kept_bytes: int, given: Json) -> Response:
            if left.is_set():  # Or clients that give up and retry would keep a pool busy for nobody.
                raise ClientDisconnect
            scope, priority = request.scope, request.headers.get("x-vllm-priority")
            scope["request_id"] = request_id = request_id_of(scope.get("request_id"), given.get("request_id"))
            served = models.find(given.get("model"))
            made = make(Caller(served, key, left, options, fingerprint, request_id, priority), given)
            if isinstance(made, Answer):
                for state in made.prepared.states:
                    state.arrived_at = arrived_at  # Its client has also waited for the tokenizer.
                log.received(made)
                return AnswerResponse(engine, limits, log, made, kept_bytes - made.dropped_bytes)
            return HeldResponse(limits.body_bytes, key, to_json(made))

        with limits.choices.holding(key, 1), limits.body_bytes.holding(key, 0) as reserve:
            body = await read_body(request, reserve, limit)
            arrived_at = time.monotonic()
            with watching(request.receive, left):
                if read_form:
                    return await preparer.prepare_media(key, lambda: in_its_turn(0, read_form(body)))
                return await preparer.prepare(key, body, partial(in_its_turn, len(body)))

    @app.post("/v1/completions", response_model=schemas.Completion, **takes(CompletionFields))
    async def completions(request: Request) -> Response:
        """Continues one or more prompts."""
        return await prepare(request, partial(CompletionAnswer, engine))

    @app.post("/v1/chat/completions", response_model=schemas.ChatCompletion, **takes(ChatFields))
    async def chat_completions(request: Request) -> Response:
        """Replies to a conversation."""
        return await prepare(request, partial(ChatAnswer, engine), chat_limit)

    @app.post(
        "/invocations",
        response_model=schemas.ChatCompletion | schemas.Completion,
        **takes(ChatFields, CompletionFields),
    )
    async def invocations(request: Request) -> Response:
        """For SageMaker: a chat if the body has messages, and a completion if not."""

        def answer(caller: Caller, given: Json) -> Answer:
            return (CompletionAnswer if given.get("messages") is None else ChatAnswer)(engine, caller, given)

        return await prepare(request, answer, chat_limit)

    @app.post("/inference/v1/generate", response_model=schemas.Generation, **takes(GenerateFields))
    async def generate(request: Request) -> Response:
        """Continues a prompt of token ids, and gives token ids."""
        return await prepare(request, partial(GenerateAnswer, engine))

    @app.get("/load", response_model=schemas.Load)
    async def load() -> Response:
        """The requests to the model or its tokenizer that are open."""
        return JSONResponse({"server_load": limits.choices.holders})

    @app.post("/v1/responses", response_model=ResponseObject, **takes(ResponsesFields))
    async def responses(request: Request) -> Response:
        """OpenAI's Responses API, with no stored state."""
        return await prepare(request, partial(ResponsesAnswer, engine), chat_limit)

    @app.post("/v1/messages", response_model=Message, **takes(MessagesFields))
    async def messages(request: Request) -> Response:
        """Anthropic's Messages API."""
        return await prepare(request, partial(MessagesAnswer, engine), chat_limit)

    @app.post("/v1/messages/count_tokens", response_model=TokenCount, **takes(MessagesFields, streams=False))
    async def count_message_tokens(request: Request) -> Response:
        """The number of tokens in the prompt of a request to /v1/messages."""
        return await prepare(request, partial(count_tokens, engine), chat_limit)

    @app.post("/v1/audio/transcriptions", response_model=schemas.Transcription, **takes_form(TranscriptionForm))
    async def transcriptions(request: Request) -> Response:
        """Writes down the speech in an audio file."""

        def read_form(body: bytearray) -> Json:
            if not engine.info.audio:
                raise no_audio_encoder("file")
            require_extra()
            return parse_form(request.headers.get("content-type", ""), body)

        return await prepare(request, partial(TranscriptionAnswer, engine), MAX_MEDIA_BODY_BYTES, read_form)

    @app.post("/tokenize", name="tokenize", response_model=schemas.Tokens, **takes(TokenizeText, TokenizeChat))
    async def tokenize_route(request: Request) -> Response:
        """The token ids of a prompt or a conversation."""
        return await prepare(request, partial(tokenize, engine), chat_limit)

    @app.post("/detokenize", name="detokenize", response_model=schemas.Text, **takes(Detokenize))
    async def detokenize_route(request: Request) -> Response:
        """The text of token ids."""
        return await prepare(request, lambda _, given: detokenize(engine, given))


def _add_status_routes(app: FastAPI, engine: AsyncEngineClient, served: ServedModels, metrics: Metrics) -> None:
    started_at = int(time.time())
    this_run = {"X-Server-Run": uuid.uuid4().hex}  # The status page tells a restart by it, even without a key.

    modalities = ["text", *["image"] * bool(engine.info.images), *["audio"] * bool(engine.info.audio)]

    def not_ready(request: Request) -> Response:
        failure = None if engine.error is None else str(engine.error)
        return _unavailable(request, failure, "The engine's core is starting again. Requests wait for it.")

    def card(name: str, model: Served) -> Json:
        about = {"id": name, "object": "model", "created": started_at, "owned_by": "surefoot", "root": model.path}
        parent = served.find(None).name if model.lora else None
        return about | {"parent": parent, "max_model_len": engine.info.max_model_len, "input_modalities": modalities}

    @app.get("/v1/models", response_model=schemas.ModelList)
    async def models() -> Response:
        """The names that requests may use."""
        return JSONResponse({"object": "list", "data": [card(name, model) for name, model in served]})

    @app.get("/v1/models/{name:path}", response_model=schemas.ModelCard)
    async def model(name: str) -> Response:
        """One of them. A slash in the name may be written as it is."""
        if not name:
            raise NotFoundError("The model's name is missing. Add it, or list them all with /v1/models.", "model")
        return JSONResponse(card(name, served.find(name)))

    @app.get("/ping", name="ping", response_class=Response)
    @app.post("/ping", name="post_ping", response_class=Response)
    @app.get("/health", response_class=Response)
    async def health(request: Request) -> Response:
        """503 while no replica is ready."""
        return Response(headers=this_run) if engine.pool.is_ready else not_ready(request)

    @app.get("/version", response_model=schemas.Version)
    async def version() -> Response:
        return JSONResponse({"version": __version__})

    @app.get("/metrics", name="metrics", response_class=PlainTextResponse)
    async def metrics_route() -> Response:
        """In Prometheus's text format."""
        return Response(await asyncio.to_thread(metrics.text), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/graphs", response_model=schemas.GraphReport)
    async def graphs(request: Request) -> Response:
        """What each runner captured and why, and by which path its steps ran, and the state of each replica."""
        replicas = [_replica_report(status) for status in await asyncio.to_thread(engine.pool.statuses)]
        first = next((replica["report"] for replica in replicas if replica["report"]), None)
        return JSONResponse(first | {"replicas": replicas}) if first else not_ready(request)


def _replica_report(status: ReplicaStatus) -> Json:
    about = status._asdict()
    del about["core"]
    return about | {"report": status.core and status.core.graph_report}
