"""The log's lines on requests and on the engine's status. Users' text is escaped, and an API key in it is masked."""

import asyncio
import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from http.client import responses
from itertools import chain
from urllib.parse import quote

from starlette.types import Scope

from surefoot.engine.messages import Stats
from surefoot.frontend.async_client import AsyncEngineClient
from surefoot.frontend.output_processor import Update
from surefoot.outputs import append_delta
from surefoot.sampling_params import SamplingParams
from surefoot.server.answer import Answer
from surefoot.server.options import ServerOptions
from surefoot.tokenizer.tokenizer import Tokenizer

_log = logging.getLogger(__name__)

MAX_LOGGED_CHARACTERS = 256  # Of a path, an address or a parameter.
STATUS_SECONDS = 10  # Between two status lines.

_SECONDS_TO_GATHER = 0.1
_POLLED = ("/health", "/metrics", "/graphs", "/v1/models")
_DEFAULTS = SamplingParams()


class _Masking:
    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        longest_first = sorted(options.api_keys, key=len, reverse=True)
        self._keys = re.compile("|".join(map(re.escape, longest_first))) if longest_first else None

    def _masked(self, text: str, most: int | None = MAX_LOGGED_CHARACTERS) -> str:
        """Cut only afterwards, or the start of a key would stay."""
        text = self._keys.sub("***", text) if self._keys else text
        return text if most is None or len(text) <= most else f"{text[:most]}..."


class AccessLog(_Masking):
    """A line begins as uvicorn's does, but has no query, which may hold a key or a user's text."""

    def __init__(self, options: ServerOptions) -> None:
        super().__init__(options)
        self._ended: list[tuple[Scope, int, float]] = []

    def add(self, scope: Scope, status: int, seconds: float) -> None:
        """Lines are written together a little later. One at a time, each costs the event loop several times more."""
        if not self._options.logs_access:
            return
        if not self._ended:
            asyncio.get_running_loop().call_later(_SECONDS_TO_GATHER, self.flush)
        self._ended.append((scope, status, seconds))

    def flush(self) -> None:
        ended, self._ended = self._ended, []
        for request in ended:
            self._write(*request)

    def _write(self, scope: Scope, status: int, seconds: float) -> None:
        path = scope["path"]
        # The status page asks several times a second, and browsers name the page that asks.
        is_poll = (
            path in _POLLED and scope["method"] == "GET" and any(name == b"referer" for name, _ in scope["headers"])
        )
        level = logging.DEBUG if is_poll and status == 200 else logging.INFO
        if path in self._options.disable_access_log_for_endpoints or not _log.isEnabledFor(level):
            return
        client = ":".join(map(str, scope["client"] or ["local"]))  # A local proxy's X-Forwarded-For may be any text.
        _log.log(
            level,
            '%s - "%s %s HTTP/%s" %d %s, %.0f ms%s',
            *(quote(self._masked(text), "/:*") for text in (client, scope["method"], path)),
            scope["http_version"],
            status,
            responses.get(status, "Client Closed Request"),
            seconds * 1000,
            f", id {self._masked(scope['request_id'])!r}" if "request_id" in scope else "",
        )


class RequestLog(_Masking):
    """As in vLLM, prompts and token ids are logged only at the level DEBUG."""

    def __init__(self, options: ServerOptions, tokenizer: Tokenizer) -> None:
        super().__init__(options)
        self._tokenizer = tokenizer

    def received(self, answer: Answer) -> None:
        """Not on the event loop, as a prompt may be long."""
        if not self._options.enable_log_requests:
            return
        name, most = self._masked(answer.id, None), self._options.max_log_len
        params = self._params(answer.prepared.states[0].request.params)  # The prompts of a request share them.
        for state in answer.prepared.states:
            request, ids = state.request, state.request.prompt_token_ids
            _log.info(
                "Received request %r: model=%r, prompt_tokens=%d, max_tokens=%d, drawn_seed=%s, priority=%d%s",
                *(name, answer.caller.served.name, len(ids)),
                *(request.max_tokens, state.drawn_seed, request.priority, params),
            )
            if _log.isEnabledFor(logging.DEBUG):
                text = self._masked(self._tokenizer.decode(ids, skip_special_tokens=False), most)
                _log.debug("Request %r: prompt %r, token ids %s", name, text, ids[:most])

    @contextmanager
    def replies(self, answer: Answer) -> Iterator[Callable[[Iterable[Update]], None]]:
        """Gives a function for the updates as they are sent. Each choice is logged once, at the end of the block."""
        if not self._options.enable_log_outputs:
            yield lambda _: None
            return
        replies = {state: state.empty_replies() for state in answer.prepared.states}

        def note(updates: Iterable[Update]) -> None:
            for update in updates:
                append_delta(replies[update.state][update.delta.index], replace(update.delta, logprobs=None))

        try:
            yield note
        finally:
            name, most = self._masked(answer.id, None), self._options.max_log_len
            for index, reply in enumerate(chain.from_iterable(replies.values())):
                text, reason = self._masked(reply.text, most), reply.finish_reason
                _log.info("Generated response %r, choice %d: output %r, finish_reason %s", name, index, text, reason)
                _log.debug("Response %r, choice %d: token ids %s", name, index, reply.token_ids[:most])

    def _params(self, params: SamplingParams) -> str:
        given = ((field.name, getattr(params, field.name)) for field in fields(params))
        return "".join(
            f", {name}={self._masked(repr(value))}"
            for name, value in given
            if name != "max_tokens" and value not in (getattr(_DEFAULTS, name), [])
        )


async def log_status(engine: AsyncEngineClient) -> None:
    """Runs until it is cancelled. An idle replica logs nothing."""
    earlier: dict[tuple[int, int], tuple[Stats, float]] = {}  # By core, with the time when its counts last moved.
    while True:
        statuses, now = await asyncio.to_thread(engine.pool.statuses), time.monotonic()
        cores = {(each.engine, each.restarts): each.core.stats for each in statuses if each.core}
        latest = {core: (stats, now - stats.current_step_seconds) for core, stats in cores.items()}
        for core in sorted(latest.keys() & earlier.keys()):
            (before, began), (after, ended) = earlier[core], latest[core]
            if after.running or after.waiting or after.counters != before.counters:
                line = status_line(before, after, ended - began or STATUS_SECONDS, engine.options.block_size)
                _log.info("%s%s", f"engine {core[0]}: " * (len(statuses) > 1), line)
        earlier = latest
        await asyncio.sleep(STATUS_SECONDS)


def status_line(before: Stats, after: Stats, seconds: float, block_size: int) -> str:
    """Rates and means are those of the interval."""
    old, new = before.counters, after.counters
    if after.current_step_seconds >= STATUS_SECONDS:
        parts = [f"one step has run for {after.current_step_seconds:.0f} s"]
    else:
        parts = [
            f"prompt {(new.computed_prompt_tokens - old.computed_prompt_tokens) / seconds:.1f} tokens/s",
            f"generation {(new.generation_tokens - old.generation_tokens) / seconds:.1f} tokens/s",
        ]
    parts += [
        f"{after.running} running",
        f"{after.waiting} waiting",
        f"cache {after.used_blocks / after.total_blocks:.1%} used ({after.used_blocks * block_size:,} tokens)",
    ]
    if window := after.window:
        parts.append(f"sliding windows {window.used_blocks / window.total_blocks:.1%} used")
    if queries := new.prefix_cache_queries - old.prefix_cache_queries:
        parts.append(f"prefix hit rate {(new.prefix_cache_hits - old.prefix_cache_hits) / queries:.1%}")
    sections = [", ".join(parts)]
    if before.drafting and after.drafting:
        sections += [each.summary(before.drafting.drafters[kind]) for kind, each in after.drafting.drafters.items()]
    return f"status: {'; '.join(sections)}"
